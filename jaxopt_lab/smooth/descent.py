"""A whole line-search run as one flat loop.

Each trip makes one evaluation, whether it starts the run, continues a line search or probes a candidate.
So the program holds one copy of the function, and problems in a batch never wait in an inner loop.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import largest, norm, pick, ratio, select
from jaxopt_lab.core.loop import Controls, Report, drive, first_failure
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.smooth import line_search, optimality, probes
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.solver import SmoothSolver, SmoothState, learn_from, resolution

_START, _SEARCH, _AUDIT, _SWEEP = np.arange(4, dtype=np.int32)
# Steps that lower neither the value nor its predicted decrease, before rounding is taken to be the limit.
_PATIENCE = 12
# A predicted decrease within this factor of the rounding in f cannot be had.
_NOISE_MARGIN = 16


class _Watch(NamedTuple):
    """The records that tell slow progress from none."""

    value: Array
    decrease: Array
    idle: Array
    audited_value: Array  # at the last audit that ended in a restart


class _Carry(NamedTuple):
    mode: Array
    point: Point
    memory: Any
    direction: Array  # of the line search or the next probe
    search: line_search.Search
    distance: Array  # from the audit
    reach: Array
    in_x: Array  # the solver's own estimate of the relative step that remains
    decrease: Array  # and of the decrease
    noise: Array  # in f, as the last failed search saw it
    stuck: Array
    rounds: Array
    watch: _Watch


def descend(solver: SmoothSolver, objective: Objective, start: SmoothState, controls: Controls, by_gradient: bool) -> Result:
    """Minimize from a flat `start`. With `by_gradient`, the error is the norm of the gradient."""
    eps, x0 = objective.eps, start.x
    huge = float(jnp.finfo(x0.dtype).max) ** 0.47
    testing = controls.tol != 0

    def trip(c: _Carry, num_steps: Array) -> tuple[_Carry, Report]:
        starting, searching, auditing, sweeping = (c.mode == mode for mode in (_START, _SEARCH, _AUDIT, _SWEEP))
        old = c.point
        trial = objective.at(old.x + c.search.length * c.direction)
        finite = jnp.isfinite(trial.value) & jnp.isfinite(largest(trial.gradient))
        slope = jnp.sum(trial.gradient * c.direction)

        # The line search.
        search, accepted, failed = line_search.advance(c.search, trial.value, slope, resolution(old.x, c.direction, eps), eps)
        runs_away = finite & (trial.value < old.value) & ((largest(trial.x) > huge) | (trial.value < -huge * huge))
        runs_away &= searching & (slope < 0)
        accepted = searching & (accepted | runs_away)
        ended = accepted | (searching & failed)
        point = select(accepted | starting, trial, old)
        memory = learn_from(solver, c.memory, old, trial, accepted, eps)
        reach = jnp.maximum(c.reach, jnp.minimum(jnp.abs(point.x), 1))
        taken = optimality.relative_step(point.x, point.x - old.x, reach, eps)

        # The probes.
        rounds = c.rounds + 1
        audit = probes.continue_audit(probes.Audit(c.direction, c.distance), old.gradient, trial.gradient)
        distance = pick(auditing & finite, audit.distance, c.distance)
        measured = auditing & finite & (largest(audit.offset) == 0)
        lower = (auditing | sweeping) & finite & (trial.value < old.value - _NOISE_MARGIN * line_search.rounding(old.value, eps))
        audited = auditing & (measured | lower | ~finite | (rounds >= probes.AUDIT_ROUNDS))
        swept = sweeping & ~lower & (rounds >= probes.SWEEP_ROUNDS)
        steepness = jnp.abs(old.gradient)
        in_x = jnp.maximum(c.in_x, optimality.relative_step(old.x, distance, reach, eps))
        decrease = jnp.maximum(c.decrease, jnp.sum(steepness * distance))
        in_f = optimality.relative_decrease(decrease, old.value)
        strict = optimality.combined(in_x, in_f, eps)
        # What f would change by if x changed by its own size, coordinate by coordinate.
        energy = jnp.sum(ratio(steepness * jnp.abs(old.x), distance) * jnp.abs(old.x))
        noise = jnp.maximum(c.noise, line_search.rounding(old.value, eps)) + eps * eps * energy
        at_floor = c.stuck & (decrease <= _NOISE_MARGIN * noise)
        lenient = jnp.minimum(in_x, optimality.relative_decrease(decrease, jnp.abs(old.value) + energy))
        futile = c.stuck & (old.value >= c.watch.audited_value - _NOISE_MARGIN * noise)
        sound = (measured | sweeping) & ~lower
        if by_gradient:
            passes, exhausted = norm(old.gradient) <= controls.tol, futile & ~lower
            probed_error = norm(old.gradient)
        else:
            exhausted = ((sound & at_floor) | futile) & ~lower
            probed_error = pick(sound & at_floor, lenient, strict)
            passes = sound & (probed_error <= pick(exhausted, controls.floor_tol, controls.tol))
        # A start, or a coordinate that the gradient never touched, may sit on a saddle.
        suspect = (num_steps == 0) | jnp.any(old.gradient == 0)
        to_sweep = audited & passes & suspect & ~lower
        decided = (audited & (passes | exhausted) & ~to_sweep & ~lower) | swept
        restarting = audited & ~decided & ~to_sweep
        diagonal = ratio(distance, steepness)
        diagonal = pick(diagonal > 0, diagonal, largest(diagonal))
        memory = solver.restart(memory, pick(jnp.isfinite(largest(diagonal)), diagonal, 0), restarting)

        # The next step, and whether the solver claims that it is small enough.
        arrived = starting | ended
        step = solver.direction(memory, objective, point, arrived, controls.schedule)
        gain = -jnp.sum(point.gradient * step)
        step_in_x = optimality.relative_step(point.x, step, reach, eps)
        claim = optimality.combined(step_in_x, optimality.relative_decrease(gain, point.value), eps)
        last = optimality.combined(taken, optimality.relative_decrease(c.search.origin.slope * c.search.length, point.value), eps)
        progressed = (point.value < c.watch.value - line_search.rounding(point.value, eps)) | (gain < c.watch.decrease / 2)
        idle = pick(ended, pick(progressed, 0, c.watch.idle + 1), c.watch.idle)
        flat = largest(point.gradient) == 0
        stuck = (ended & (~accepted | (taken == 0) | (idle >= _PATIENCE))) | (arrived & ~(gain >= 0)) | (arrived & (largest(step) == 0))
        if by_gradient:
            claim = norm(point.gradient)
            claims = claim <= controls.tol
        else:
            claims = (claim <= controls.tol) & ~starting & (last <= LAST * controls.tol**LASTP)
            stuck |= ended & (step_in_x <= eps) & (taken <= 4 * eps)
        outright = arrived & claims & ~flat & (num_steps + ended > 0) if by_gradient else np.False_
        to_audit = arrived & (claims | stuck) & testing & ~outright
        # With no test to end it, a stuck run starts afresh and goes on.
        memory = solver.restart(memory, jnp.zeros_like(step), arrived & stuck & ~testing)

        radius = probes.sweep_radius(old.x, eps)
        turned = probes.continue_sweep(c.direction / radius, pick(finite, trial.gradient - old.gradient, 0) * radius, rounds)
        direction = c.direction
        for due, choice in (
            (arrived, pick(jnp.isfinite(gain) & (gain >= 0), step, 0)),
            (to_audit, probes.begin_audit(point.x, point.gradient, step, eps).offset),
            (auditing & ~lower, pick(restarting, -jnp.sign(old.gradient) * distance, audit.offset)),
            (to_sweep | (sweeping & ~lower), radius * pick(to_sweep, probes.first_sweep(len(x0), x0.dtype), turned)),
        ):
            direction = pick(due, choice, direction)
        to_search = (arrived & ~to_audit) | restarting | lower
        mode = pick(to_search, _SEARCH, pick(to_audit, _AUDIT, pick(to_sweep, _SWEEP, c.mode)))
        begun = line_search.begin(point.value, jnp.sum(point.gradient * direction))

        stepped = ended & (accepted | ~testing)
        fresh = starting | restarting | lower
        watch = _Watch(
            value=pick(fresh | (ended & progressed), point.value, c.watch.value),
            decrease=pick(fresh, jnp.inf, pick(ended & progressed, gain, c.watch.decrease)),
            idle=pick(fresh, 0, idle),
            audited_value=pick(restarting & c.stuck, old.value, c.watch.audited_value),
        )
        carry = _Carry(
            mode,
            point,
            memory,
            direction,
            select(searching & ~ended, search, begun),
            pick(to_audit, 0, distance),
            reach,
            pick(arrived, step_in_x, c.in_x),
            pick(arrived, jnp.abs(gain), c.decrease),
            pick(arrived, pick(ended & failed, jnp.abs(search.bound.value - old.value), 0), c.noise),
            pick(arrived, stuck, c.stuck),
            pick(to_audit | to_sweep, 0, rounds),
            watch,
        )
        report = Report(
            x=point.x,
            value=point.value,
            error=pick(arrived, claim, probed_error),
            steps=stepped,
            at_rest=(arrived & ~to_audit) | (restarting & ~lower) | (lower & (num_steps >= controls.max_steps)),
            verified=(decided & passes) | outright,
            exhausted=decided & exhausted,
            failure=first_failure((starting & ~finite, Status.NONFINITE), (runs_away, Status.UNBOUNDED)),
        )
        return carry, report

    zero, zeros, count = jnp.zeros((), x0.dtype), jnp.zeros_like(x0), np.int32(0)
    watch = _Watch(zero, zero, count, zero + jnp.inf)
    search = line_search.begin(zero, zero)
    carry = _Carry(_START, objective.blank(x0), start.memory, zeros, search, zeros, zeros, zero, zero, zero, zero > 0, count, watch)
    carry, result = drive(trip, carry, controls, x0, zero)
    point = carry.point
    return dataclasses.replace(result, x=point.x, aux=point.aux, state=SmoothState(point.x, carry.memory))
import os
LAST=float(os.environ.get('LAST',1)); LASTP=float(os.environ.get('LASTP',.5))
