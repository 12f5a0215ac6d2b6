"""Starting points: greedy k-means++ and a few rounds of k-means, on standardized columns."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import pick, ratio
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.em.rows import Frame, Rows, map_chunks, rows_at, sum_chunks

_ROUNDS = 4


class Clusters(NamedTuple):
    centres: Array  # (k, d)
    counts: Array  # (k,)
    spread: Array  # (d,): the variance within clusters


class Draw(NamedTuple):
    """All the randomness of one start."""

    quantiles: Array  # (k, candidates), in float32 so that a key means the same in either precision
    by_distance: Array  # k-means++, or else centres drawn as the data fall


def draws(key: Array | None, restarts: int, k: int) -> Draw:
    shape = (restarts, k, 2 + int(math.log(k)))
    if key is None:
        # The legacy generator's stream is fixed for good, and a constant needs no compiling.
        quantiles = jnp.asarray(np.random.RandomState(0).uniform(size=shape), np.float32)
    else:
        quantiles = jax.random.uniform(key, shape, np.float32)
    # k-means++ always seeks out outliers, and components collapse onto them. Every fourth start ignores them.
    return Draw(quantiles, jnp.asarray(np.arange(restarts) % 4 != 3))


def find_clusters(rows: Rows, frame: Frame, draw: Draw) -> Clusters:
    centres = _kmeans_plus_plus(rows, frame, draw)
    blank = Clusters(centres, jnp.zeros_like(centres[:, 0]), frame.scale)
    return lax.fori_loop(0, _ROUNDS, lambda _, clusters: assign(rows, frame, clusters.centres), blank)


def assign(rows: Rows, frame: Frame, centres: Array) -> Clusters:
    """Give each row to the nearest of `centres`, and move each centre to the mean of its rows."""

    def tally(x: Array, weights: Array) -> tuple[Array, Array, Array]:
        distances = _distances(x, centres, frame)
        nearest = (distances == jnp.min(distances, axis=0)).astype(x.dtype)
        nearest /= jnp.sum(nearest, axis=0)
        offsets = x - einsum("kd,kn->dn", centres, nearest)
        mass = nearest * weights
        return (
            jnp.sum(mass, axis=1),
            einsum("kn,dn->kd", mass, offsets),
            jnp.sum(offsets**2 * weights, axis=1),
        )

    counts, sums, squares = sum_chunks(tally, rows)
    return Clusters(centres + ratio(sums, counts[:, None]), counts, squares / jnp.sum(counts))


def _kmeans_plus_plus(rows: Rows, frame: Frame, draw: Draw) -> Array:
    """Each centre is the best of a few rows, drawn in proportion to squared distance from the earlier centres."""

    def choose(nearest: Array, quantiles: Array) -> tuple[Array, Array]:
        mass = rows.weights * pick((nearest < jnp.inf) & draw.by_distance, nearest, nearest > 0)
        candidates = rows_at(rows, pick(jnp.max(mass) > 0, mass, rows.weights), quantiles).T

        def cost(x: Array, weights: Array, nearest: Array) -> Array:
            return jnp.sum(jnp.minimum(_distances(x, candidates, frame), nearest) * weights, axis=1)

        costs = jnp.sum(map_chunks(cost, *rows, nearest), axis=0)
        # The first centre is a plain draw, which keeps restarts apart.
        centre = candidates[pick((nearest[0, 0] < jnp.inf) & draw.by_distance, jnp.argmin(costs), 0)]
        return jnp.minimum(nearest, map_chunks(lambda x: _distances(x, centre[None], frame)[0], rows.x)), centre

    return lax.scan(choose, jnp.full_like(rows.weights, jnp.inf), draw.quantiles.astype(rows.x.dtype))[1]


def _distances(x: Array, centres: Array, frame: Frame) -> Array:
    return jnp.sum(((x - centres[:, :, None]) / frame.scale[:, None]) ** 2, axis=1)
