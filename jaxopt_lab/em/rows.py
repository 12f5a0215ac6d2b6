"""Data cut into chunks, so that no array ever has an entry for each row and each component."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import PyTree, pick, zeros_like
from jaxopt_lab.core.dataset import add_trees, num_rows, rows_from
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.sharding import in_parts, map_parts, num_parts, of_owners, sum_parts
from jaxopt_lab.core.tiles import even_split

_MIN_CHUNK_ROWS = 256
# A plain sum of this many chunks loses about a digit.
_MAX_PLAIN_SUM = 64


class Rows(NamedTuple):
    """Rows lie along the last axis, where arithmetic vectorizes best. Padding has zero weight.

    On a mesh, each part of the data is padded to whole chunks, so that no chunk spans two devices.
    """

    x: Array  # (chunks, columns, rows)
    weights: Array  # (chunks, rows)


class Picks(NamedTuple):
    """The row of highest priority in each of some buckets. An empty bucket has a priority of minus infinity."""

    priority: Array
    rows: Array  # (buckets, columns)


def chunk_rows(size: int, row_bytes: int, schedule: Schedule, most: int | None = None) -> int:
    limit = max(_MIN_CHUNK_ROWS, min(most or schedule.max_chunk_rows, schedule.chunk_bytes // row_bytes))
    count, length = even_split(size, limit)
    return length if count == 1 else -(-length // 16) * 16


def filled(x: Array, weights: Array | None, multiple: int, parts: int = 1) -> tuple[Array, Array]:
    """Pad each part to a `multiple` of rows. A row of zero weight becomes a copy of the heaviest, whatever it held."""
    filler = rows_from(x, 0 if weights is None else jnp.argmax(weights), 1)
    if weights is None:
        weights = jnp.ones_like(x[:, 0])
    else:
        x = pick((weights == 0)[:, None], filler, x)
        weights = pick(weights < 0, jnp.nan, weights)

    def pad(x: Array, weights: Array) -> tuple[Array, Array]:
        padding = -len(x) % multiple
        return jnp.concatenate([x, jnp.broadcast_to(filler, (padding, x.shape[1]))]), jnp.pad(weights, (0, padding))

    return map_parts(pad, parts, x, weights)


def cut(x: Array, weights: Array | None, length: int, parts: int = 1) -> Rows:
    """Chunks of `length` rows."""
    x, weights = filled(x, weights, length, parts)
    return Rows(x.reshape(-1, length, x.shape[1]).mT, weights.reshape(-1, length))


def as_chunks(x: Array, weights: Array | None, k: int, row_bytes: int, schedule: Schedule) -> Rows:
    parts, most = num_parts(x, len(x)), min(schedule.max_chunk_rows, schedule.max_chunk_entries // (k * x.shape[1]))
    return cut(x, weights, chunk_rows(len(x) // parts, row_bytes, schedule, max(most, 1)), parts)


def uncut(chunks: Array, x: Array) -> Array:
    """The results for the rows `x`, from chunks that have them on their first axis."""
    parts = num_parts(x, len(x))
    return map_parts(lambda chunks: chunks.reshape(-1, *chunks.shape[2:])[: len(x) // parts], parts, chunks)


def map_chunks(function: Callable[..., PyTree], *chunked: PyTree) -> PyTree:
    return map_parts(functools.partial(_map_chunks, function), num_parts(chunked, num_rows(chunked)), *chunked)


def _map_chunks(function: Callable[..., PyTree], *chunked: PyTree) -> PyTree:
    if num_rows(chunked) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*_first(chunked)))
    return lax.map(lambda chunk: jax.checkpoint(function)(*chunk), chunked)


def sum_chunks(function: Callable[..., PyTree], *chunked: PyTree) -> PyTree:
    """The sum of `function(*chunk)` over the chunks. Derivatives recompute each chunk and store none."""
    return sum_parts(functools.partial(_sum_chunks, function), num_parts(chunked, num_rows(chunked)), *chunked)


def _sum_chunks(function: Callable[..., PyTree], *chunked: PyTree) -> PyTree:
    count = num_rows(chunked)
    if count == 1:
        return function(*_first(chunked))
    function = jax.checkpoint(function, prevent_cse=False)
    zeros = zeros_like(jax.eval_shape(function, *_first(chunked)))
    if count <= _MAX_PLAIN_SUM:
        return lax.scan(lambda total, chunk: (add_trees(total, function(*chunk)), None), zeros, chunked)[0]

    def add_compensated(carry: tuple[PyTree, PyTree], chunk: tuple[PyTree, ...]) -> tuple[Any, None]:
        total, lost = carry
        term = add_trees(function(*chunk), lost)
        new = add_trees(total, term)
        return (new, jax.tree.map(_rounding, term, new, total)), None

    return lax.scan(add_compensated, (zeros, zeros), chunked)[0][0]


def _rounding(term: Array, new: Array, old: Array) -> Array:
    return pick(jnp.isfinite(new), term - (new - old), 0)


def _first(chunked: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0], chunked)


def no_picks(count: int, columns: int, dtype: Any) -> Picks:
    return Picks(jnp.full(count, -jnp.inf, dtype), jnp.zeros((count, columns), dtype))


def better(a: Picks, b: Picks) -> Picks:
    wins = b.priority > a.priority
    return Picks(pick(wins, b.priority, a.priority), pick(wins[..., None], b.rows, a.rows))


def best_in_buckets(x: Array, priority: Array, bucket: Array, count: int) -> Picks:
    """Of the rows `x` (n, d)."""
    best = jax.ops.segment_max(priority, bucket, count)
    index = jax.ops.segment_min(pick(priority == best[bucket], jnp.arange(len(x)), len(x) - 1), bucket, count)
    return Picks(best, x[jnp.minimum(index, len(x) - 1)])


def rows_at(rows: Rows, mass: Array, quantiles: Array) -> Array:
    """The rows, as columns, at `quantiles` of the cumulative `mass`. Rows without mass never affect the choice."""

    def locate(mass: Array, target: Array) -> tuple[Array, Array]:
        ends = jnp.cumsum(mass)
        index = jnp.argmax((mass > 0) & (ends >= jnp.minimum(target, jnp.max(pick(mass > 0, ends, 0)))))
        return index, target - (ends - mass)[index]

    def find(x: Array, mass: Array, targets: Array) -> Array:
        def row(target: Array) -> Array:
            if len(mass) == 1:
                return x[0, :, locate(mass[0], target)[0]]
            chunk, rest = locate(jnp.sum(mass, axis=1), target)
            return x[chunk, :, locate(mass[chunk], rest)[0]]

        return jax.vmap(row)(targets)

    parts = num_parts(rows, len(mass))
    totals = jnp.sum(jnp.sum(mass, axis=1).reshape(parts, -1), axis=1)
    targets = quantiles * jnp.sum(totals)
    if parts == 1:
        return find(rows.x, mass, targets).T
    owners, targets = jax.vmap(locate, (None, 0))(totals, targets)
    return of_owners(jax.vmap(find, (0, 0, None))(in_parts(rows.x, parts), in_parts(mass, parts), targets), owners).T
