"""Iterating an update that never lowers an objective, as EM's does, with safeguarded acceleration.

Near its limit such an update shrinks the distance by some rate r, so a step of size s leaves s / (1 - r) to
go. Two successive steps give an estimate of 1 / (1 - r), the *slowness*. It serves both the stopping test and
the squared extrapolation of Varadhan and Roland (2008).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, epsilon, largest, pick, ratio, select, zeros_like
from jaxopt_lab.core.loop import Controls, Report, drive, first_failure
from jaxopt_lab.core.result import Result, Status

_START, _PLAIN, _LEAP, _LANDING = np.arange(4, dtype=np.int32)
# While fast directions fill the step, a slow one can hide behind them. This much slowness is always assumed.
_HIDDEN_SLOWNESS = 100
_FORGETTING = 0.9
# The estimate assumes a steady rate, which holds only this near the limit. Further off it may be on a plateau.
_LINEAR_RANGE = 0.02
# Steps that neither shrink nor keep their heading, before rounding is taken to be the limit.
_MAX_JITTERS = 3


class Update(NamedTuple):
    """One application of the update to a point."""

    value: Array  # of the objective at the point
    following: PyTree
    notes: PyTree  # returned as `aux`
    standardize: Callable[[PyTree], Array]  # a change of the point, as a vector free of units


class FixedPointState(NamedTuple):
    """A point, and what was known on reaching it."""

    x: PyTree
    step: PyTree  # the plain step that led to x, or zeros
    slowness: Array
    leap_limit: Array
    least_step: Array
    jitters: Array


class _Carry(NamedTuple):
    phase: Any
    trial: PyTree
    state: FixedPointState
    plain: FixedPointState  # one plain step on from `state`
    value: Array
    error: Array
    notes: PyTree


def first_state(x: PyTree) -> FixedPointState:
    zero = jnp.zeros((), jax.tree.leaves(x)[0].dtype)
    return FixedPointState(x, zeros_like(x), zero, zero + 4, zero + 1, jnp.int32(0))


def default_tol(dtype: Any) -> float:
    return 1e-3 if dtype == np.float32 else 1e-6


def floor_tol(dtype: Any) -> float:
    return epsilon(dtype) ** 0.25


def iterate(
    update: Callable[[PyTree, Array], Update],
    start: FixedPointState,
    notes: PyTree,
    controls: Controls,
    accelerate: bool,
) -> Result:
    """Run `update(x, slack)` to its limit. `slack` is the relative error that would do no harm in this step.

    An accelerated step leaps, applies the update to land on a valid point, and is kept only if the
    objective there is no lower. `notes` gives the shapes of the update's notes.
    """
    eps = epsilon(start.slowness.dtype)

    def trip(c: _Carry, _: Array) -> tuple[_Carry, Report]:
        starting, leaping, landing = (c.phase == phase for phase in (_START, _LEAP, _LANDING))
        slack = pick(controls.tol == 0, 1, jnp.maximum(c.plain.least_step, controls.tol / 10) / _HIDDEN_SLOWNESS)
        value, following, notes, standardize = update(c.trial, slack)
        step = jax.tree.map(jnp.subtract, following, c.trial)
        now = standardize(step)
        size = largest(now)
        finite = jnp.isfinite(value) & jnp.isfinite(size)
        landed = landing & finite & (value >= c.value - 4 * eps * jnp.abs(c.value))
        accepted = starting | (c.phase == _PLAIN) & finite | landed
        state = c.plain._replace(x=c.trial, step=select(landed, zeros_like(step), c.plain.step))

        before = standardize(state.step)
        chained = largest(before) > 0
        slowness = jnp.sqrt(ratio(jnp.sum(before**2), jnp.sum((now - before) ** 2), 1))
        known_slowness = jnp.maximum(slowness, _FORGETTING * state.slowness)
        aimless = (
            chained & (jnp.sum(now * before) < 0.5 * jnp.sum(now**2)) & (jnp.sum(now**2) > 0.5 * jnp.sum(before**2))
        )
        record = size < state.least_step / 2
        jitters = pick(record, 0, state.jitters + (aimless & (size < eps ** (1 / 3))))
        exhausted = accepted & (jitters >= _MAX_JITTERS)
        error = size * jnp.maximum(known_slowness, pick(exhausted, 1, _HIDDEN_SLOWNESS))

        leap = jnp.minimum(slowness, state.leap_limit)
        leaps = accepted & chained & (leap > 1.5) & accelerate
        limit = pick(leaps & (leap == state.leap_limit), 4 * leap, state.leap_limit)
        plain = FixedPointState(following, step, known_slowness, limit, pick(record, size, state.least_step), jitters)
        lands = leaping & finite
        retreat = c.plain._replace(leap_limit=pick(lands, c.plain.leap_limit, _shorter(c.plain)))
        plain = select(accepted, plain, retreat)
        trial = plain.x
        if accelerate:
            target = jax.tree.map(lambda x, a, b: x + (2 * leap - 1) * a + leap**2 * (b - a), c.trial, state.step, step)
            trial = select(leaps, target, select(lands, following, trial))
        kept = select(accepted, (state, value, error, notes), (c.state, c.value, c.error, c.notes))
        state, value, error, notes = kept
        report = Report(
            x=state.x,
            value=value,
            error=error,
            steps=accepted & ~starting,
            at_rest=accepted,
            verified=accepted & (error <= _LINEAR_RANGE),
            exhausted=exhausted,
            failure=first_failure((~finite & ~leaping & ~landing, Status.NONFINITE)),
        )
        phase = pick(leaps, _LEAP, pick(lands, _LANDING, _PLAIN))
        return _Carry(phase, trial, state, plain, value, error, notes), report

    zero = jnp.zeros_like(start.slowness)
    carry, result = drive(trip, _Carry(_START, start.x, start, start, zero, zero, notes), controls, start.x, zero)
    return dataclasses.replace(result, x=carry.state.x, aux=carry.notes, state=carry.state)


def _shorter(state: FixedPointState) -> Array:
    """The limit after a leap has failed."""
    return jnp.maximum(jnp.minimum(state.leap_limit / 4, state.slowness) / 2, 2)
