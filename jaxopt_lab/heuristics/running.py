"""A heuristic's whole run, under the one driver."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick, select, zeros_like
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.implicit import constant
from jaxopt_lab.core.inputs import as_real, is_traced, restored
from jaxopt_lab.core.kernel import as_one_kernel
from jaxopt_lab.core.loop import Controls, Loop, Report, advancing, as_limit, first_failure, non_negative, repeat
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.core.staging import byte_size
from jaxopt_lab.core.tiles import run_tiled, tile_size, tiled
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.cost import Cost, without_derivatives
from jaxopt_lab.heuristics.heuristic import Heuristic, SearchState
from jaxopt_lab.heuristics.pool import rows
from jaxopt_lab.heuristics.revaluing import num_revalued, revalued
from jaxopt_lab.heuristics.space import Space
from jaxopt_lab.linear.dense import row_sums


class _Goal(NamedTuple):
    """What ends a run before its budget does."""

    target: Array  # of the function that is minimized, or minus infinity
    spread: Array


def explore(
    solver: Heuristic,
    space: Space,
    cost: Cost,
    x0: PyTree,
    *,
    key: Any,
    max_evals: Any,
    target: Any,
    tol: Any,
    max_steps: Any,
    history: bool | str,
    progress: bool,
    state: Any,
    default_evals: int | None = None,
) -> Result:
    """Check the options of a search, and run it."""
    if key is None and state is None:
        raise TypeError(f"{type(solver).__name__} needs a key, such as key=jax.random.key(0).")
    count = solver.count(space)
    opening = count if state is None else num_revalued(solver.num_members(space), count)
    if max_evals is None and max_steps is None:
        max_evals = max(default_evals or space.default_evals, 100 * count)
    if max_evals is not None:
        max_evals = as_limit("max_evals", max_evals)
        if not is_traced(max_evals) and max_evals < opening:
            raise ValueError(f"max_evals is {max_evals}, but the start takes {opening}. Lower population_size.")
        allowed = (max_evals - opening) // count * (max_evals >= opening)
        max_steps = allowed if max_steps is None else as_limit("max_steps", max_steps)
        max_steps = (jnp if is_traced(allowed) or is_traced(max_steps) else np).minimum(allowed, max_steps)
    defaults: dict[str, Any] = {"dtype": np.float32, "default_tol": 0, "floor_tol": 0, "default_steps": 0}
    controls = Controls.of(None, max_steps, history, progress, **defaults)
    goal = _Goal(as_target(target, cost), non_negative("tol", 0 if tol is None else tol).astype(np.float32))
    words = np.zeros(2, np.uint32) if key is None else draws.words_of(key)
    return _solve(solver, space, cost, x0, words, _without_space(state), goal, controls)


def as_target(target: Any, cost: Cost) -> Any:
    if target is None:
        return np.array(-np.inf, cost.dtype)
    target = as_real("target", target)
    if target.shape or (not is_traced(target) and np.isnan(target)):
        raise ValueError(f"target must be one number, but got {target}.")
    return cost.sign * target.astype(cost.dtype)


def _without_space(state: Any) -> Any:
    if isinstance(state, dict):
        return state | {"space": None}
    return state._replace(space=None) if isinstance(state, SearchState) else state


def judged(status: Array, value: Array, target: Array) -> Array:
    """`status`, unless it is a success that fell short of a target."""
    missed = (status <= int(Status.COMPLETED)) & (target > -np.inf) & (value > target)
    return pick(missed, np.int32(Status.MAX_STEPS), status)


class _Problem(NamedTuple):
    solver: Heuristic
    space: Space
    goal: _Goal
    controls: Controls


class _Carry(NamedTuple):
    state: SearchState  # without its space
    aux: PyTree
    settled: PyTree
    points: PyTree


@jit_by_type
def _solve(
    solver: Heuristic, space: Space, cost: Cost, x0: PyTree, words: Array, state: Any, goal: _Goal, controls: Controls
) -> Result:
    given = (space, cost)
    solver, space, cost, x0, state, goal = constant((solver, space, cost, x0, state, goal))
    start, aux, opening = solver.first_state(space, x0, words, cost.dtype), zeros_like(cost.aux), 0
    if state is not None:
        start = restored(state, start._replace(space=None))._replace(space=space)
        start, aux, opening = revalued(cost, solver.view(space), solver.count(space), start)
    carry = _Carry(_without_space(start), aux, *solver.population(start))
    result = _scheduled(_Problem(solver, space, goal, controls), cost, carry, opening)

    failure = first_failure(
        (~space.is_proper, Status.INFEASIBLE),
        (result.value == -np.inf, Status.UNBOUNDED),
        (~jnp.isfinite(result.value), Status.NONFINITE),
    )
    status = pick(failure >= 0, failure, judged(result.status, result.value, goal.target))

    x, value, aux = without_derivatives((result.state.x, cost.sign * result.value, result.aux), given)
    history = result.history and dataclasses.replace(result.history, value=cost.sign * result.history.value)
    state = result.state._replace(space=space)
    return dataclasses.replace(result, x=x, value=value, status=status, aux=aux, history=history, state=state)


def _scheduled(problem: _Problem, cost: Cost, first: _Carry, opening: int) -> Result:
    """The run as one kernel if the user's function suits one, and otherwise with a kernel for the rest of each step."""
    schedule = problem.controls.schedule
    temporaries = problem.solver.count(problem.space) * cost.function.program.temporary_bytes
    tile, learn = tile_size(4 * byte_size(first) + temporaries, schedule), functools.partial(_learn, bool(opening))

    def evaluate(cost: Cost, points: PyTree) -> tuple[Array, PyTree]:
        return cost.for_kernel(schedule, points)

    # A population already shares what the function reads, so a batch gains nothing from tiles.
    in_kernel = functools.partial(run_tiled, tile=tile, schedule=schedule, sharing_pays=False)
    # A history would be copied in and out of a kernel at each step.
    if problem.controls.watched:
        return tiled(functools.partial(_run, Cost.__call__, learn, opening), tile)((problem, cost, first))
    if as_one_kernel(lambda operands: evaluate(*operands), (cost, first.points), schedule):
        return in_kernel(functools.partial(_run, evaluate, learn, opening), (problem, cost, first))
    learn = functools.partial(in_kernel, learn)
    return tiled(functools.partial(_run, Cost.__call__, learn, opening), tile)((problem, cost, first))


def _run(evaluate: Any, learn: Any, opening: int, operands: tuple[_Problem, Cost, _Carry]) -> Result:
    """`opening` counts the evaluations of a resumed state. Without any, the first population is step 0."""
    problem, cost, first = operands
    controls = problem.controls

    def trip(loop: Loop) -> Loop:
        return learn((problem, loop, *evaluate(cost, loop.carry.points)))

    loop = Loop.of(first, controls, first.state.x, first.state.value)
    if opening:
        loop = advancing(lambda *_: (first, _report(problem, first, np.int32(0), opening)), controls)(loop)
    loop = repeat(trip, Loop.running, loop, controls.schedule.trips_per_test)
    return dataclasses.replace(loop.result(), state=loop.carry.state, aux=loop.carry.aux)


def _learn(resumed: bool, operands: tuple[_Problem, Loop, Array, PyTree]) -> Loop:
    """All of a step but the user's function."""
    problem, loop, values, auxes = operands

    def trip(carry: _Carry, _: Array) -> tuple[_Carry, Report]:
        run = carry.state.run
        state, is_new, leader = problem.solver.told(carry.state._replace(space=problem.space), carry.settled, values)
        told = carry._replace(state=_without_space(state), aux=select(is_new, rows(auxes, leader), carry.aux))
        report = _report(problem, told, (resumed | (run.age > 0) | (run.restarts > 0)).astype(np.int32), len(values))
        return _Carry(told.state, told.aux, *problem.solver.population(state)), report

    return advancing(trip, problem.controls)(loop)


def _report(problem: _Problem, carry: _Carry, steps: Any, evaluations: int) -> Report:
    view, goal, (x, value) = problem.solver.view(problem.space), problem.goal, carry.state[:2]
    spread = row_sums(jax.vmap(view.distance, (0, None))(carry.settled, view.encode(x))) / problem.solver.count(view)
    done = (value <= goal.target) | ((goal.spread > 0) & (spread <= goal.spread) & (steps > 0))
    ending, never = first_failure((done, Status.COMPLETED)), jnp.array(False)
    return Report(x, value, spread, steps, ~never, never, never, ending, evaluations)
