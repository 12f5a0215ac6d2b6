"""The measure of optimality for a program: how far a point and its multipliers are from the KKT conditions."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.constrained.program import Program
from jaxopt_lab.core.arrays import epsilon, largest, pick, ratio
from jaxopt_lab.core.precision import matmul

# A scaled point beyond this size is too far out to excuse rounding in the duality gap.
_NEAR = 100.0


def default_tol(eps: float) -> float:
    return max(1e-13, 8 * eps)


def floor_tol(eps: float) -> float:
    return max(1e-10, 400 * eps)


def violations(program: Program, x: Array, y: Array, excess: Array, reduced_costs: Array) -> tuple[Array, Array]:
    """By how much each row and each variable fails. `x` is within the bounds, and `y` has the right signs."""
    lower, upper = program.limits
    primal = pick(program.is_equality | (y > 0), jnp.abs(excess), jnp.maximum(excess, 0))
    down, up = pick(x > lower, reduced_costs, 0), pick(x < upper, -reduced_costs, 0)
    return primal, jnp.maximum(jnp.maximum(down, up), 0)


def backward_error(program: Program, x: Array, y: Array, far: Any = False) -> Array:
    """The relative change in the data of a scaled program that would make (x, y) its solution.

    Each equation is judged against its own terms. Where these all vanish, the rounding of typical ones is allowed.
    """
    eps, sizes = epsilon(x.dtype), program.absolute()
    primal, dual = violations(program, x, y, matmul(program.A, x) - program.b, program.reduced_costs(x, y))
    b, x, y = pick(jnp.isfinite(sizes.b), sizes.b, 0), jnp.abs(x), jnp.abs(y)
    curvatures = sizes.curvature(x)
    slopes = sizes.q + curvatures
    # Huge multipliers that cancel each other excuse nothing, and once their rounding nears the slopes it may hide all.
    credit = pick(far, 1, jnp.minimum(ratio(_NEAR * jnp.sum(slopes), jnp.sum(y), 1), 1))
    pulls = matmul(y, sizes.A)
    hidden, pulls = eps * (1 - credit) * pulls, slopes + credit * pulls
    dual += hidden * jnp.minimum(ratio(hidden, pulls), 1)
    allowance = 4 * eps / default_tol(eps)
    primal_floor, dual_floor = (allowance * pick(far, 1, jnp.clip(jnp.sum(v), eps, 1)) for v in (x, slopes))
    worst = largest(jnp.concatenate([primal / (matmul(sizes.A, x) + b + primal_floor), dual / (pulls + dual_floor)]))
    # Far out on a ray every equation seems to hold, but the duality gap does not close.
    nearness = jnp.minimum(_NEAR / jnp.sum(x), 1)
    terms = matmul(x, sizes.q + curvatures * nearness**2) + credit * matmul(y, b)
    gap = (matmul(y, primal) + matmul(x, dual)) / (terms + primal_floor * dual_floor)
    # With no objective there is no gap to tell.
    worst = pick(far | (terms > 0), worst, worst / nearness)
    gap = pick(far, 0, gap * (1e-3 + 10 * gap))
    return pick(jnp.isfinite(gap + terms), jnp.maximum(worst, gap), jnp.inf)
