"""The dual of a two-class support vector machine, solved by decomposition.

In `beta = y * alpha`: maximize `y'beta - beta'K beta / 2` with `sum(beta) = 0` and `lower <= beta <= upper`. A step
takes the samples that violate optimality most, and improves them two at a time on their small block of K.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.constrained.kernels import Gram
from jaxopt_lab.core.arrays import UNCHECKED, epsilon, is_finite, pick, ratio
from jaxopt_lab.core.loop import Controls, Report, drive, first_failure
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.core.tiles import run_tiled, when
from jaxopt_lab.linear.dense import diagonal_of

_BLOCK = 512
# A block is tested after each round of pairs, and left once its violation has fallen to a share of what it was.
_ROUND, _SHARE = 16, 0.2
# The most rounds on one block. It grows with the steps, since a run that needs many is badly conditioned.
_FIRST_ROUNDS, _MORE_ROUNDS = 64, 4
_PATIENCE = 3


def default_tol(eps: float) -> float:
    return max(1e-7, 1000 * eps)


def floor_tol(eps: float) -> float:
    return eps**0.3


class Dual(NamedTuple):
    """A sample whose sign is zero takes no part."""

    signs: Array
    limits: Array  # of alpha

    @property
    def box(self) -> tuple[Array, Array]:
        return jnp.minimum(self.signs * self.limits, 0), jnp.maximum(self.signs * self.limits, 0)

    def feasible(self, alpha: Array) -> Array:
        """The `beta` of a start that may come from another problem."""
        beta = jnp.clip(self.signs * alpha, *self.box)
        up, down = jnp.sum(jnp.maximum(beta, 0)), jnp.sum(jnp.maximum(-beta, 0))
        balanced = jnp.abs(up - down) <= 100 * epsilon(beta.dtype) * up
        return pick(balanced, beta, beta * ratio(jnp.minimum(up, down), pick(beta > 0, up, down)))


class _Run(NamedTuple):
    beta: Array
    slopes: Array  # y - K beta
    chosen: Array
    least_error: Array  # of those that were verified
    idle: Array
    started: Array


def solve(gram: Gram, dual: Dual, start: Array | None, controls: Controls) -> tuple[Result, Array]:
    """A result whose points are alpha, and the slopes at its end."""
    (lower, upper), schedule, eps = dual.box, controls.schedule, epsilon(dual.limits.dtype)
    size = min(_BLOCK, len(lower))

    def improved(run: _Run, steps: Array) -> tuple[_Run, Array, Array]:
        centre = sum(_extremes(run.beta, run.slopes, lower, upper)) / 2
        chosen = _working_set(run.slopes - centre, run.beta < upper, run.beta > lower, run.chosen)
        beta, slopes, low, high = (v.at[chosen].get(**UNCHECKED) for v in (run.beta, run.slopes, lower, upper))
        block = gram.block(chosen)
        operands = block, beta, slopes - centre, low, high, _FIRST_ROUNDS + _MORE_ROUNDS * jnp.minimum(steps, 1000)
        new, bent = run_tiled(_optimize_pairs, operands, schedule.max_tile, schedule)
        slopes = run.slopes - gram.columns_times(chosen, new - beta, schedule)
        moved = run._replace(beta=run.beta.at[chosen].set(new, **UNCHECKED), slopes=slopes, chosen=chosen)
        return moved, jnp.any(jnp.abs(new - beta) > 4 * eps * jnp.abs(beta)), bent

    def error_of(beta: Array, slopes: Array) -> Array:
        least, greatest = _extremes(beta, slopes, lower, upper)
        return jnp.maximum(least - greatest, 0)

    def trip(run: _Run, steps: Array) -> tuple[_Run, Report]:
        started = run.started
        run, moved, bent = when(
            started & (run.idle < _PATIENCE), lambda: improved(run, steps), (run, ~started, jnp.array(False))
        )
        # The slopes drift as they are updated, so a verdict rests on fresh ones.
        fresh = (error_of(run.beta, run.slopes) <= jnp.maximum(controls.tol, 4 * eps)) | ~moved
        fresh |= ~started & (start is not None)
        slopes = when(fresh, lambda: dual.signs - gram.times(run.beta, schedule), run.slopes)
        error, value = error_of(run.beta, slopes), matmul(run.beta, dual.signs + slopes) / 2
        idle = pick(fresh, pick(error < run.least_error / 2, 0, run.idle + 1), run.idle)
        failure = first_failure(
            (~(is_finite(slopes) & jnp.all((dual.limits >= 0) & (dual.limits < jnp.inf))), Status.NONFINITE),
            (bent, Status.INDEFINITE),
            (~(jnp.any(upper > 0) & jnp.any(lower < 0)), Status.DEGENERATE),
        )
        report = Report(
            jnp.abs(run.beta),
            value,
            error,
            started.astype(np.int32),
            jnp.array(True),
            fresh,
            idle >= _PATIENCE,
            failure,
        )
        least = pick(fresh, jnp.minimum(error, run.least_error), run.least_error)
        return run._replace(slopes=slopes, least_error=least, idle=idle, started=jnp.array(True)), report

    beta, infinite = jnp.zeros_like(lower) if start is None else dual.feasible(start), jnp.array(np.inf, lower.dtype)
    first = _Run(beta, dual.signs, jnp.arange(size, dtype=np.int32), infinite, jnp.int32(0), jnp.array(False))
    run, result = drive(trip, first, controls, beta, infinite)
    return dataclasses.replace(result, x=jnp.abs(run.beta)), run.slopes


def _working_set(slopes: Array, can_rise: Array, can_fall: Array, last: Array) -> Array:
    """Those that most want to rise and to fall, and then the latest to join the `last` set, which stops a zigzag."""
    if len(last) == len(slopes):
        return last
    slopes, least, count = slopes.astype(np.float32), np.finfo(np.float32).min, len(last) // 4
    chosen = last[: len(last) - 2 * count]
    for wishes in (pick(can_rise, slopes, least), pick(can_fall, -slopes, least)):
        chosen = jnp.concatenate([lax.top_k(wishes.at[chosen].set(-jnp.inf, **UNCHECKED), count)[1], chosen])
    return chosen


def _optimize_pairs(operands: tuple[Array, ...]) -> tuple[Array, Array]:
    """Sequential minimal optimization on one block, and whether the block shows that the kernel is indefinite."""
    block, beta, slopes, lower, upper, max_rounds = operands
    index, diagonal, eps = jnp.arange(len(beta), dtype=np.int32), diagonal_of(block), epsilon(beta.dtype)
    size = jnp.max(jnp.abs(diagonal)) + jnp.finfo(beta.dtype).tiny / eps

    def at(vector: Array, i: Array) -> Array:
        return lax.dynamic_index_in_dim(vector, i, keepdims=False, allow_negative_indices=False)

    def improve(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        beta, slopes, least_bend = carry
        i = _roughly_argmax(pick(beta < upper, slopes, -1e30), index)
        row, rises = at(block, i), at(slopes, i) - slopes
        bends = jnp.maximum((at(diagonal, i) + diagonal - 2 * row) * (1 / size), 4 * eps)
        j = _roughly_argmax(pick((beta > lower) & (rises > 0), rises * rises / bends, 0), index)
        rise, bend = at(slopes, i) - at(slopes, j), at(diagonal, i) + at(diagonal, j) - 2 * at(row, j)
        above, below = at(upper, i) - at(beta, i), at(beta, j) - at(lower, j)
        step = jnp.minimum(jnp.maximum(rise, 0) / jnp.maximum(bend, 4 * eps * size), jnp.minimum(above, below))
        # A sample that reaches its limit lands on it exactly.
        raised = pick(step >= above, at(upper, i), at(beta, i) + step)
        lowered = pick(step >= below, at(lower, j), at(beta, j) - step)
        beta = pick(index == i, raised, pick(index == j, lowered, beta))
        return beta, slopes - step * (row - at(block, j)), jnp.minimum(least_bend, bend)

    def violation(beta: Array, slopes: Array) -> Array:
        return jnp.subtract(*_extremes(beta, slopes, lower, upper))

    enough = _SHARE * jnp.maximum(violation(beta, slopes), eps)
    (beta, _, least_bend), _ = lax.while_loop(
        lambda carry: (violation(*carry[0][:2]) > enough) & (carry[1] < max_rounds),
        lambda carry: (lax.fori_loop(0, _ROUND, improve, carry[0]), carry[1] + 1),
        ((beta, slopes, jnp.min(diagonal)), 0 * max_rounds),
    )
    # Kernel matrices are often made in single precision.
    return beta, least_bend < -1e-3 * size


def _extremes(beta: Array, slopes: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The least and the greatest intercept that the samples allow. At a solution they are in that order."""
    return jnp.max(pick(beta < upper, slopes, -jnp.inf)), jnp.min(pick(beta > lower, slopes, jnp.inf))


def _roughly_argmax(scores: Array, index: Array) -> Array:
    """One vectorized maximum, over floats whose last bits are traded for their index."""
    bits, mask = lax.bitcast_convert_type(scores.astype(np.float32), np.int32), np.int32(_BLOCK - 1)
    ordered = pick(bits < 0, bits ^ np.int32(2**31 - 1), bits)
    return jnp.max((ordered & ~mask) | index) & mask
