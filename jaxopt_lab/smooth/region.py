"""Steps from truncated CG on a quadratic model, and the radius within which the model is trusted."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import is_finite, largest, norm, pick, ratio, select
from jaxopt_lab.core.implicit import Linear
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.linear.truncated import truncated_cg
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.searching import Move, Proposal, first_scale


class Region(NamedTuple):
    scale: Array  # the unit of each variable
    radius: Array  # in those units, or zero for no limit
    gradient_norm: Array  # before the latest step, in those units, or zero


def first_region(x: Array, radius: Any = None) -> Region:
    zero = jnp.zeros((), x.dtype)
    return Region(jnp.ones_like(x), zero if radius is None else jnp.asarray(radius, x.dtype), zero)


def restart_region(region: Region, diagonal: Array, due: Array) -> Region:
    fresh = first_region(diagonal)._replace(scale=jnp.sqrt(pick(diagonal > 0, diagonal, 1)))
    return select(due, fresh, region)


def step_within(
    region: Region, product: Linear, objective: Objective, point: Point, tol: Any, limit: int, schedule: Schedule
) -> Proposal:
    """Steihaug's step on the model whose Hessian is `product`. Its note is the model's curvature along it."""
    scale = objective.masked(region.scale)
    radius = pick(region.radius > 0, region.radius, jnp.inf)

    def scaled(vector: Array) -> Array:
        # A variable that is held may have infinite curvature.
        return scale * objective.masked(product(scale * vector))

    found = truncated_cg(scaled, -scale * point.gradient, radius, tol, limit, schedule.trips_per_test)
    # With no radius and no curvature, CG has nothing to go by.
    empty = (largest(found.x) == 0) | ~is_finite(found.x)
    step = pick(empty, -first_scale(point) * point.gradient, scale * found.x)
    return Proposal(step, found.whole, pick(empty, 0, found.curvature), found.num_products)


def resized(region: Region, move: Move) -> Region:
    """Grow the radius after a step that the model foretold, and shrink it after one that it did not."""
    size = norm(move.step / region.scale)
    foretold = -jnp.sum(move.gradient * move.step) - move.length**2 * move.note / 2
    agreement = ratio(move.fall, foretold, 1)
    radius = pick(region.radius > 0, region.radius, 8 * size)
    radius = pick(agreement > 0.75, jnp.maximum(radius, 3 * size), pick(agreement < 0.1, size / 2, radius))
    radius = pick(move.length < 1, size, radius)
    return region._replace(radius=pick(move.accepted, radius, region.radius))
