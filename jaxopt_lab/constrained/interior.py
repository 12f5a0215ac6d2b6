"""The interior-point method: follow the central path, polish when a face stands out, and watch for certificates."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.constrained import certificates, path
from jaxopt_lab.constrained.kkt import default_tol, floor_tol
from jaxopt_lab.constrained.newton import FIRST_CAUTION
from jaxopt_lab.constrained.path import Iterate, Stack, Stride, stacked
from jaxopt_lab.constrained.polish import Candidate, Guess, polish
from jaxopt_lab.constrained.program import Program
from jaxopt_lab.constrained.scaling import Scales
from jaxopt_lab.core.arrays import epsilon, is_finite, largest, pick, select
from jaxopt_lab.core.loop import RUNNING, Controls, Report, drive, first_failure
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.result import Result, Status, mapped_iterates
from jaxopt_lab.core.tiles import when

# A face is polished once `Stride.doubt` is below `_CLEAR`. A round that fails tries a neighbouring face.
_CLEAR, _ROUNDS, _LATE_ROUNDS = 0.6, 2, 4
_LAST_CAUTION = 1e7
_PATIENCE = 6


class InteriorState(NamedTuple):
    """The iterate in the program's own units, and the constraints that look tight."""

    x: Array
    slacks: Array
    multipliers: Array
    kappa: Array
    tight: Array


class Solution(NamedTuple):
    """A result whose `x` and `value` have no derivatives yet."""

    result: Result
    y: Array  # for an infeasible program, the certificate
    ray: Array
    scales: Scales


class _Findings(NamedTuple):
    """The best of each kind so far."""

    point: Candidate
    value: Array
    farkas: Candidate  # in `y`
    ray: Candidate  # in `x`. Its error is zero once it is accepted.


class _Run(NamedTuple):
    stride: Stride
    found: _Findings
    remaining: Array  # the share of the embedding's first residuals
    caution: Array
    idle: Any  # steps that brought nothing
    started: Any


def interior_controls(
    dtype: Any, tol: Any = None, max_steps: Any = None, history: bool | str = False, progress: bool = False
) -> Controls:
    eps = epsilon(dtype)
    return Controls.of(
        tol,
        max_steps,
        history,
        progress,
        dtype=dtype,
        default_tol=default_tol(eps),
        floor_tol=floor_tol(eps),
        default_steps=200,
    ).testing_each_trip()


def solve(
    original: Program, state: InteriorState | None, controls: Controls, convex: bool = False, size: Array | None = None
) -> Solution:
    """`convex` vouches for `P`, and `size` is as for `Scales.of`."""
    scales = Scales.of(original, size)
    program = scales.apply(original)
    stack, dtype, eps = Stack.of(program), program.q.dtype, epsilon(program.q.dtype)
    refusal, one = _refusal(original, program, convex, controls), jnp.ones((), dtype)
    cold = stack.start()
    nothing = Candidate(cold.x, jnp.zeros_like(program.b), one * jnp.inf)
    stride = Stride(cold, jnp.zeros_like(stack.equality), one, one, nothing.error)
    first = _Run(
        stride, _Findings(nothing, one * jnp.nan, nothing, nothing), one, FIRST_CAUTION * one, np.int32(0), np.False_
    )

    def trip(run: _Run, steps: Array) -> tuple[_Run, Report]:
        # A ray proves nothing until some point is feasible, so the objective is dropped to look for one.
        probing, before, alive = run.found.ray.error == 0, run, run.idle < _PATIENCE
        current = stack._replace(program=program.weighted((~probing).astype(dtype)))
        run = when(run.started & alive, lambda: _advanced(current, run, controls), run)
        clear = ((run.stride.doubt < _CLEAR) | (run.remaining < eps**0.4)) & alive
        far = clear & (run.stride.iterate.kappa > before.stride.iterate.kappa)
        last = (refusal != RUNNING) | (steps + run.started >= controls.max_steps) | (run.idle == _PATIENCE - 1)
        found = when(
            clear | last | controls.watched, lambda: _examined(current, program, run, clear, far, controls), run.found
        )

        new, old = ([f.point.error, f.farkas.error, pick(probing, jnp.inf, f.ray.error)] for f in (found, run.found))
        gained = (new[0] < old[0] / 2) | (new[1] < old[1] / 2) | (new[2] < old[2] / 2)
        close = jnp.minimum(jnp.minimum(new[0], new[1]), new[2]) < floor_tol(eps)
        lost = run.started & ((run.stride.contraction > 0.99) | (run.remaining < eps**1.5) | close)
        idle = pick(gained, 0, run.idle + lost)
        exhausted = idle >= _PATIENCE
        # A certificate that rounding keeps from being exact counts at the end, unless a solution does.
        enough = pick(exhausted & (probing | (new[0] > floor_tol(eps))), floor_tol(eps), certificates.proof_tol(eps))
        feasible = new[0] <= pick(exhausted, floor_tol(eps), default_tol(eps))
        failure = first_failure((new[1] <= enough, Status.INFEASIBLE), (probing & feasible, Status.UNBOUNDED))
        turning = (new[2] <= enough) & (failure == RUNNING)
        report = Report(
            found.point.x,
            found.value / scales.objective,
            pick(probing, jnp.inf, new[0]),
            run.started.astype(np.int32),
            jnp.array(True),
            ~probing,
            exhausted & ~turning,
            pick(refusal == RUNNING, failure, refusal),
        )
        run = run._replace(found=found, idle=idle, started=np.True_)
        cleared = found._replace(point=found.point._replace(error=nothing.error), ray=found.ray._replace(error=0 * one))
        return when(turning, lambda: first._replace(found=cleared, started=np.True_), run), report

    # With no inequalities the face is known, and a stored one is worth a try.
    units = stacked(program, scales.rows, 1 / scales.columns, 1 / scales.columns)
    opening = stride._replace(doubt=jnp.any(stack.inequality).astype(dtype))
    if state is not None:
        prices = state.multipliers * scales.objective / units, state.kappa * scales.objective
        warm = _recentred(stack, Iterate(state.x / scales.columns, state.slacks * units, *prices), cold)
        opening = stride._replace(iterate=warm, tight=state.tight, doubt=0 * one)
    run, result = drive(trip, first._replace(stride=opening), controls, program.q, one)

    (x, s, z, kappa), (point, _, farkas, ray) = run.stride.iterate, run.found
    state = InteriorState(
        x * scales.columns, s / units, z * units / scales.objective, kappa / scales.objective, run.stride.tight
    )
    history = mapped_iterates(result.history, lambda x: x * scales.columns)
    x, never_polished = point.x * scales.columns, jnp.isnan(run.found.value)
    value = pick(never_polished, original.value(x), result.value)
    result = dataclasses.replace(result, x=x, value=value, history=history, state=state)
    y = pick(result.status == Status.INFEASIBLE, farkas.y, point.y / scales.objective) * scales.rows
    return Solution(result, y, pick(result.status == Status.UNBOUNDED, ray.x * scales.columns, 0), scales)


def _refusal(original: Program, scaled: Program, convex: bool, controls: Controls) -> Array:
    """The status that the data alone settle, or RUNNING."""
    (lower, upper), b = original.limits, original.b
    # A NaN or an infinity in a matrix survives its product with zero.
    finite = is_finite(original.reduced_costs(0 * original.q, jnp.zeros_like(b))) & ~jnp.any(jnp.isnan(b))
    finite &= ~jnp.any(jnp.isnan(lower) | jnp.isnan(upper))
    empty = jnp.any((lower > upper) | (lower == np.inf) | (upper == -np.inf))
    empty |= jnp.any((b == -np.inf) | (original.is_equality & (b == np.inf)))
    convex_enough = (
        jnp.array(True) if convex or scaled.P is None else certificates.is_convex(scaled.P, controls.schedule)
    )
    return first_failure((~finite, Status.NONFINITE), (empty, Status.INFEASIBLE), (~convex_enough, Status.INDEFINITE))


def _advanced(stack: Stack, run: _Run, controls: Controls) -> _Run:
    """After a step. If its factorization failed, the next one is more cautious."""
    stride = path.step(stack, run.stride, run.caution, controls.schedule)
    new = stride.iterate
    sound = jnp.isfinite(matmul(new.s, new.z) + stride.length + new.kappa)
    stride = select(sound, stride, run.stride._replace(contraction=jnp.ones_like(new.kappa)))
    caution = pick(sound, run.caution, jnp.minimum(30 * run.caution, _LAST_CAUTION))
    return run._replace(stride=stride, remaining=run.remaining * stride.contraction, caution=caution)


def _examined(stack: Stack, program: Program, run: _Run, clear: Array, far: Array, controls: Controls) -> _Findings:
    """With what the iterate's face holds: a solution or, if the iterate is heading `far` away, a certificate."""
    at, found, eps = run.stride.iterate, run.found, epsilon(run.caution.dtype)
    shrink = when(far, lambda: 1 / (largest(at.x) + largest(at.z)), jnp.ones_like(at.kappa))
    target = stack._replace(program=stack.program.at_infinity(far), d=pick(far, 0, stack.d))
    rounds = pick(clear, pick(run.remaining < eps**0.5, _LATE_ROUNDS, _ROUNDS), 0)
    tol = pick(far, certificates.proof_tol(eps) / 8, controls.tol)
    new = polish(
        target, Guess(at.x * shrink, at.z * shrink, run.stride.tight), rounds, far, tol, run.caution, controls.schedule
    )

    def certified() -> _Findings:
        y, x = certificates.cleaned(new.y), certificates.cleaned(new.x)
        farkas = Candidate(x, y, certificates.infeasibility(program, y, controls.tol))
        # An error of zero is kept for a ray that has been accepted.
        ray = Candidate(x, y, certificates.unboundedness(program, x) + eps**2)
        return found._replace(farkas=farkas.or_better(found.farkas), ray=ray.or_better(found.ray))

    point = new.or_better(found.point)
    return when(far, certified, select(far, found, found._replace(point=point, value=program.value(point.x))))


def _recentred(stack: Stack, warm: Iterate, cold: Iterate) -> Iterate:
    """A stored iterate or, if the program has changed under it, one drawn a little towards the cold start."""

    def lag(at: Iterate) -> Array:
        primal, dual = stack.residuals(at)
        return (jnp.sum(jnp.abs(primal)) + jnp.sum(jnp.abs(dual))) / stack.mean_gap(at)

    warm = warm._replace(s=pick(stack.inequality, warm.s, 0), z=pick(stack.present, warm.z, 0))
    usable = jnp.all(~stack.inequality | ((warm.s > 0) & (warm.z > 0))) & (warm.kappa <= 10 * cold.kappa)
    blended = Iterate(*(0.99 * a + 0.01 * b for a, b in zip(warm, cold)))
    return select(usable, select(lag(warm) <= 100 * lag(cold), warm, blended), cold)
