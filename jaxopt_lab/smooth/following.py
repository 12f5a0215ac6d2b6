"""Driving a method that cannot tell how far it is from a minimum, such as Adam.

The method goes its own way. When a cheap estimate says that it has arrived, a quasi-Newton run sets out from
its best point, and the error is the distance that this run covers. The run's own point is thrown away.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import is_finite, largest, norm, pick, ratio, select
from jaxopt_lab.core.loop import RUNNING, Controls, Report, drive, first_failure, repeat
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.core.staging import Staged
from jaxopt_lab.core.tiles import when
from jaxopt_lab.smooth import line_search, optimality
from jaxopt_lab.smooth.inspection import Finding, Past, inspect_point
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.solver import SmoothState, Stride
from jaxopt_lab.smooth.stopping import may_be_saddle

# Steps that set no record for the value or the gradient, before a run counts as resting.
_PATIENCE = 50
# Steps at rest that leave x alone, before a method that wanders is given up. A schedule may yet wake it.
_LONG_PATIENCE = 1000


class _Walk(NamedTuple):
    point: Point
    memory: Any
    remainder: Array
    best: Point
    reach: Array
    estimate: Array  # of the error at `best`
    record_value: Array
    record_slope: Array
    idle: Array
    still: Array
    failure: Array
    num_steps: Array
    num_evals: Array


class _Carry(NamedTuple):
    starting: Any
    walk: _Walk
    trigger: Array  # an estimate below this calls for an inspection
    estimated: Array  # at the latest inspection,
    measured: Array  # and what that found


def follow(
    stride: Staged, objective: Objective, start: SmoothState, controls: Controls, by_gradient: bool, wanders: bool
) -> Result:
    """Repeat `stride((point, memory, remainder))` from a flat `start`."""
    eps, tol, trips = objective.eps, controls.tol, controls.schedule.trips_per_test
    first = objective.at(start.x)

    def estimate(point: Point, inverse_curvature: Any, reach: Array) -> Array:
        gradient = objective.on_face(point).masked(point.gradient)
        if by_gradient:
            return norm(gradient)
        step = inverse_curvature * gradient
        in_x = optimality.relative_step(point.x, step, reach, eps)
        error = optimality.combined(in_x, optimality.relative_decrease(jnp.sum(step * gradient), point.value), eps)
        return pick((inverse_curvature > 0) | (largest(gradient) == 0), error, 1)

    def step(walk: _Walk) -> _Walk:
        old = walk.point
        taken: Stride = stride((old, walk.memory, walk.remainder))
        new = taken.point
        face = objective.on_face(new)
        better = _is_better(face, new, walk.best, first.value, walk.reach)
        best = select(better, new, walk.best)
        reach = optimality.extended(walk.reach, best.x)
        moved = new.x - old.x
        unit = ratio(moved, largest(moved))
        secant = ratio(jnp.sum(unit * moved), jnp.sum(unit * face.masked(new.gradient - old.gradient)))
        slope = largest(face.masked(new.gradient))
        # A secant says little about a best point that has been left behind.
        informed = ((secant > 0) | (slope == 0) | by_gradient) & (better | (walk.num_steps == 0))
        lower = new.value < walk.record_value - line_search.rounding(new.value, eps)
        progressed = lower | (slope < 0.9 * walk.record_slope)
        stirred = optimality.relative_step(new.x, moved, reach, eps) > 4 * eps
        astray = optimality.is_huge(new.x, -jnp.abs(new.value))
        return _Walk(
            new,
            taken.memory,
            taken.remainder,
            best,
            reach,
            pick(informed, estimate(best, secant, reach), walk.estimate),
            pick(lower, new.value, walk.record_value),
            pick(progressed, slope, walk.record_slope),
            pick(progressed, 0, walk.idle + pick(taken.length > 0, 1, np.int32(_PATIENCE // 2))),
            pick(progressed | stirred, 0, walk.still + 1),
            first_failure(
                (astray & lower, Status.UNBOUNDED), (astray | wanders & (taken.length == 0), Status.NONFINITE)
            ),
            walk.num_steps + 1,
            walk.num_evals + taken.num_evals,
        )

    def gave_up(walk: _Walk) -> Array:
        return walk.still >= _LONG_PATIENCE if wanders else walk.idle >= _PATIENCE

    def trip(carry: _Carry, num_steps: Array) -> tuple[_Carry, Report]:
        before = carry.walk
        limit = controls.max_steps
        if controls.watched:
            limit = jnp.minimum(limit, num_steps + ~carry.starting)

        def is_due(walk: _Walk) -> Array:
            settled = (walk.idle == _PATIENCE) & (walk.num_steps > num_steps)
            return (tol != 0) & ((walk.estimate <= carry.trigger) | settled | gave_up(walk))

        def going(walk: _Walk) -> Array:
            return (walk.num_steps < limit) & (walk.failure == RUNNING) & ~is_due(walk)

        walk = repeat(step if trips == 1 else lambda walk: select(going(walk), step(walk), walk), going, before, trips)
        best = walk.best
        past = Past(
            walk.reach, first.value - best.value, walk.num_steps, walk.idle >= _PATIENCE, gave_up(walk) & (not wanders)
        )
        due = is_due(walk) | ((walk.num_steps >= controls.max_steps) & (walk.estimate <= optimality.floor_tol(eps)))
        wanted = due & (walk.failure == RUNNING)
        if by_gradient:
            wanted &= (walk.estimate <= tol) & may_be_saddle(objective.on_face(best), best, walk.num_steps)
        finding = when(
            wanted,
            lambda: inspect_point(objective, best, past, controls, by_gradient),
            Finding(walk.estimate, jnp.array(True), jnp.array(False), jnp.int32(0)),
        )
        estimated, measured = select(wanted, (walk.estimate, finding.error), (carry.estimated, carry.measured))
        guess = jnp.minimum(measured * ratio(walk.estimate, estimated, 1), 1)
        report = Report(
            x=walk.point.x,
            value=walk.point.value,
            error=walk.estimate if by_gradient else pick(wanted, measured, guess),
            steps=walk.num_steps - num_steps,
            at_rest=jnp.array(True),
            verified=due & finding.sound,
            exhausted=gave_up(walk) | finding.at_floor,
            failure=walk.failure,
            evaluations=walk.num_evals - before.num_evals + finding.num_evals + carry.starting,
        )
        # Only at the floor of rounding may a method that has given up pass the laxer tolerance.
        report = report._replace(verified=report.verified & (finding.at_floor | (report.error <= tol)))
        lowered = walk.estimate * jnp.clip(ratio(tol, finding.error), 1 / 64, 1 / 2) - jnp.finfo(tol.dtype).tiny
        trigger = pick(due, jnp.minimum(carry.trigger, lowered), carry.trigger)
        return _Carry(np.False_, walk, trigger, estimated, measured), report

    zeros, count, one = jnp.zeros_like(start.x), jnp.int32(0), jnp.ones_like(first.value)
    gradient = objective.on_face(first).masked(first.gradient)
    failure = first_failure((~(jnp.isfinite(first.value) & is_finite(gradient)), Status.NONFINITE))
    reach = optimality.extended(zeros, start.x)
    records = (estimate(first, 0 * one, reach), first.value, largest(gradient), count, count)
    walk = _Walk(first, start.memory, zeros, first, reach, *records, failure, count, count)
    carry, result = drive(trip, _Carry(np.True_, walk, tol, one, one), controls.testing_each_trip(), start.x, one)
    best, last = carry.walk.best, SmoothState(carry.walk.point.x, carry.walk.memory)
    return dataclasses.replace(result, x=best.x, value=best.value, aux=best.aux, state=last)


def _is_better(face: Objective, new: Point, best: Point, first_value: Array, reach: Array) -> Array:
    """Between close points whose values differ by no more than rounding might explain, the slopes decide."""
    eps, apart, rise = face.eps, new.x - best.x, new.value - best.value
    close = largest(apart) <= eps**0.25 * largest(jnp.abs(new.x) + reach)
    noise = line_search.rounding(new.value, eps)
    blurred = jnp.abs(rise) <= noise + pick(close, 16 * line_search.rounding(first_value, eps), 0)
    return pick(blurred, jnp.sum(face.masked(new.gradient + best.gradient) * apart) <= 0, rise < 0)
