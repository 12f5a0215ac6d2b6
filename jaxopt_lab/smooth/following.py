"""Driving a method that cannot tell how far it is from a minimum, such as Adam.

The method goes its own way. When a cheap estimate says that it has arrived, a quasi-Newton run sets out from
its best point, and the error is the distance that this run covers. The run's own point is thrown away.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import pick, ratio, select
from jaxopt_lab.core.loop import RUNNING, Controls, Report, drive, repeat
from jaxopt_lab.core.result import Result
from jaxopt_lab.core.staging import Staged
from jaxopt_lab.core.tiles import when
from jaxopt_lab.smooth import optimality
from jaxopt_lab.smooth.inspection import Finding, Past, inspect_point
from jaxopt_lab.smooth.objective import Objective
from jaxopt_lab.smooth.solver import SmoothState
from jaxopt_lab.smooth.stopping import may_be_saddle
from jaxopt_lab.smooth.walking import PATIENCE, Review, Walk, Walker


class _Carry(NamedTuple):
    starting: Any
    walk: Walk
    review: Review
    trigger: Array  # an estimate below this calls for an inspection
    estimated: Array  # at the latest inspection,
    measured: Array  # and what that found


def follow(
    stride: Staged, objective: Objective, start: SmoothState, controls: Controls, by_gradient: bool, wanders: bool
) -> Result:
    """Repeat `stride((point, memory, remainder))` from a flat `start`."""
    tol, end = controls.tol, controls.max_steps
    walker = Walker(stride, objective, tol if by_gradient else None, wanders)

    def trip(carry: _Carry, num_steps: Array) -> tuple[_Carry, Report]:
        pause = jnp.minimum(end, num_steps + ~carry.starting) if controls.watched else end

        def advance(loop: tuple[Walk, Review, Array]) -> tuple[Walk, Review, Array]:
            walk, review = walker.advance(loop[0], loop[1], pause, end, controls.schedule.trips_per_test)
            return walk, review, (loop[1].idle < PATIENCE) & (review.idle >= PATIENCE)

        def is_due(review: Review, came_to_rest: Array) -> Array:
            return (tol != 0) & ((review.estimate <= carry.trigger) | came_to_rest | walker.gave_up(review))

        def going(loop: tuple[Walk, Review, Array]) -> Array:
            return (loop[0].num_steps < pause) & (loop[1].failure == RUNNING) & ~is_due(*loop[1:])

        walk, review, came_to_rest = repeat(advance, going, (carry.walk, carry.review, jnp.array(False)), 1)
        best, estimate, gave_up = walk.best, review.estimate, walker.gave_up(review)
        last_chance = (walk.num_steps >= end) & (estimate <= optimality.floor_tol(objective.eps))
        due = is_due(review, came_to_rest) | last_chance
        wanted = due & (review.failure == RUNNING)
        if by_gradient:
            wanted &= (estimate <= tol) & may_be_saddle(objective.on_face(best), best, walk.num_steps)
        fall, resting = review.first_value - best.value, review.idle >= PATIENCE
        past = Past(review.reach, fall, walk.num_steps, resting, gave_up & (not wanders))
        finding = when(
            wanted,
            lambda: inspect_point(objective, best, past, controls, by_gradient),
            Finding(estimate, jnp.array(True), jnp.array(False), jnp.int32(0)),
        )

        estimated, measured = select(wanted, (estimate, finding.error), (carry.estimated, carry.measured))
        guess = jnp.minimum(measured * ratio(estimate, estimated, 1), 1)
        error = estimate if by_gradient else pick(wanted, measured, guess)
        report = Report(
            x=walk.point.x,
            value=walk.point.value,
            error=error,
            steps=walk.num_steps - num_steps,
            at_rest=jnp.array(True),
            # Only at the floor of rounding may a method that has given up pass the laxer tolerance.
            verified=due & finding.sound & (finding.at_floor | (error <= tol)),
            exhausted=gave_up | finding.at_floor,
            failure=review.failure,
            evaluations=walk.num_evals - carry.walk.num_evals + finding.num_evals + carry.starting,
        )
        lowered = estimate * jnp.clip(ratio(tol, finding.error), 1 / 64, 1 / 2) - jnp.finfo(tol.dtype).tiny
        trigger = pick(due, jnp.minimum(carry.trigger, lowered), carry.trigger)
        return _Carry(np.False_, walk, review, trigger, estimated, measured), report

    one = jnp.ones_like(tol)
    carry = _Carry(np.True_, *walker.begin(*start), tol, one, one)
    carry, result = drive(trip, carry, controls.testing_each_trip(), start.x, one)
    best, last = carry.walk.best, SmoothState(carry.walk.point.x, carry.walk.memory)
    return dataclasses.replace(result, x=best.x, value=best.value, aux=best.aux, state=last)
