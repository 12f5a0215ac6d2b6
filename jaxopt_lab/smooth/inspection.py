"""Measuring how far a point is from a minimum, by a quasi-Newton run that starts there."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import largest, pick
from jaxopt_lab.core.loop import Controls
from jaxopt_lab.core.result import Status
from jaxopt_lab.smooth import line_search, optimality
from jaxopt_lab.smooth.bfgs import BFGS
from jaxopt_lab.smooth.descent import descend
from jaxopt_lab.smooth.lbfgs import LBFGS
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.searching import SMALL, LineSearchSolver, slope_along
from jaxopt_lab.smooth.solver import SmoothState

# Within this many roundings of the minimum, a method at rest has done what its dtype allows.
_FLOOR = 512


class Past(NamedTuple):
    """How a method came to its point."""

    reach: Array
    fall: Array  # of the value
    num_steps: Array
    resting: Array
    stuck: Array  # its line searches find nothing lower


class Finding(NamedTuple):
    error: Array
    sound: Array  # the run ended at a minimum nearby
    at_floor: Array
    num_evals: Array


def default_solver(size: int) -> LineSearchSolver:
    return BFGS() if size <= SMALL else LBFGS()


def inspect_point(objective: Objective, point: Point, past: Past, given: Controls, by_gradient: bool) -> Finding:
    """With `by_gradient`, the gradient is known to be small, and the question is only whether this is a saddle.

    The run may take about as many steps as the method has. It is cut off once it has gone too far for a pass.
    """
    eps, dtype, reach = objective.eps, point.x.dtype, past.reach
    leash = jnp.maximum(given.tol, optimality.floor_tol(eps))

    def falls(x: Array, value: Array) -> tuple[Array, Array]:
        """What the gradient at `point` promises on the way to `x`, and what the values show beyond rounding."""
        seen = point.value - value - 16 * line_search.rounding(point.value, eps)
        return jnp.abs(slope_along(objective, point, x - point.x)), seen

    def strays(other: Point) -> Array:
        promised, seen = falls(other.x, other.value)
        if by_gradient:
            # A convex function never falls by more than its gradient promises.
            return seen > 2 * promised
        far = largest(other.x - point.x) > leash * largest(jnp.abs(point.x) + reach)
        return far & (seen > leash**2 * jnp.abs(point.value))

    defaults = jnp.array([optimality.default_tol(eps), optimality.floor_tol(eps)], dtype)
    tol, floor_tol = (given.tol, given.tol) if by_gradient else defaults
    controls = Controls(tol, floor_tol, 200 + past.num_steps, given.schedule)
    solver = default_solver(len(point.x))
    start = SmoothState(point.x, solver.blank_memory(point.x))
    run = descend(solver, objective, start, controls, by_gradient, reach, strays)

    sound, step = run.status == Status.CONVERGED, run.x - point.x
    decrease = jnp.maximum(*falls(run.x, run.value))
    in_x = optimality.relative_step(point.x, step, reach, eps)
    in_f = optimality.relative_decrease(decrease, point.value)
    error = optimality.combined(in_x, in_f, eps)
    # In an exact fit, a variable that ends at zero is blurred by the others' rounding. Only the run gives it a scale.
    in_run = jnp.maximum(
        optimality.relative_step(point.x, step, reach, 1), optimality.relative_decrease(decrease, past.fall)
    )
    coarse = jnp.minimum(jnp.minimum(in_x, in_run), 16 * in_f)
    # A line search that is stuck can do no better, so its distance has only to pass the laxer tolerance.
    blurred = coarse <= pick(past.stuck, 8 * _FLOOR * eps, jnp.asarray(_FLOOR * eps, dtype))
    at_floor = sound & ((past.resting & blurred) | past.stuck) & (not by_gradient)
    error = pick(at_floor & blurred, jnp.minimum(error, coarse), pick(sound, error, jnp.maximum(error, 2 * leash)))
    return Finding(error, sound, at_floor, run.num_evals)
