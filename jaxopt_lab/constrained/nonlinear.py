"""`jl.minimize` and `jl.maximize` under nonlinear constraints."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.constrained import kkt, sensitivity, sqp
from jaxopt_lab.constrained.constraints import Problem
from jaxopt_lab.constrained.faces import Face
from jaxopt_lab.constrained.program import Program
from jaxopt_lab.constrained.reading import MAX_ENTRIES
from jaxopt_lab.constrained.scaling import Scales
from jaxopt_lab.constrained.sqp import SQPState
from jaxopt_lab.core.arrays import PyTree, pick, pytree
from jaxopt_lab.core.compiling import jit_by_size
from jaxopt_lab.core.implicit import Linear, Optimality, constant, with_derivatives
from jaxopt_lab.core.inputs import as_float_tree, restored
from jaxopt_lab.core.loop import Controls, is_solved
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.result import Result, Status, unflattened
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import tiled
from jaxopt_lab.smooth.bounds import Box, judged_within
from jaxopt_lab.smooth.objective import Objective

MAX_VARIABLES = 3_000


class ConstraintMultipliers(NamedTuple):
    """They make `f + sum(y * constraint) - lower * x + upper * x` stationary, with `-f` in a maximization.

    Attributes:
        constraints: One entry for each constraint, shaped like its function's output. An inequality's is zero or more.
        lower, upper: Shaped like x, and zero or more.
    """

    constraints: tuple[PyTree, ...]
    lower: PyTree
    upper: PyTree


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class ConstrainedResult(Result):
    """A `Result` with `multipliers`, and `violation`: the most by which any constraint fails at `x`."""

    multipliers: Any = None
    violation: Any = None

    @property
    def message(self) -> str:
        message = super().message
        local = " Here that means that no step from x lowers the violation, so another start may succeed."
        return message + local * bool(np.any(self.status == Status.INFEASIBLE))


def optimize(
    sign: int,
    f: Callable[..., Any],
    x0: PyTree,
    constraints: Any,
    *,
    args: Any,
    bounds: Any,
    has_aux: bool,
    state: SQPState | None,
    **stopping: Any,
) -> Result:
    x0 = as_float_tree("x0", x0)
    problem = Problem.of(dataclasses.replace(Objective.of(f, x0, args, has_aux), sign=sign), constraints, x0, args)
    layout, eps = problem.objective.layout, problem.eps
    if layout.size > MAX_VARIABLES or layout.size * problem.count > MAX_ENTRIES // 8:
        raise ValueError(
            f"With constraints, x0 may have up to {MAX_VARIABLES} entries and the Jacobian up to {MAX_ENTRIES // 8}, "
            f"but there are {layout.size} variables and {problem.count} constraints."
        )
    tols: dict[str, Any] = {"default_tol": kkt.default_tol(eps), "floor_tol": sqp.floor_tol(eps)}
    controls = Controls.of(**stopping, dtype=layout.dtype, default_steps=1000, **tols).testing_each_trip()
    work = layout.size * sum(f.program.work for f in (problem.objective.function, *problem.functions))
    tiny = controls.schedule.is_tiny(work + layout.size**2 * (layout.size + problem.count))
    return _solve(problem, Box.of(bounds, x0), x0, state, controls, tiny=tiny)


@jit_by_size
def _solve(problem: Problem, box: Box | None, x0: PyTree, state: SQPState | None, controls: Controls) -> Result:
    problem = dataclasses.replace(problem, objective=problem.objective.within(box))
    objective, schedule = problem.objective, controls.schedule
    layout, n = objective.layout, objective.layout.size
    start = SQPState.at(x0, layout.flatten(x0), problem.count)
    if state is not None:
        start = restored(state, start)
    start = start._replace(x=layout.flatten(box.enter(start.x) if box else start.x))
    jacobians = jax.ShapeDtypeStruct((n + 3 * problem.count, n), layout.dtype)
    tile = sensitivity.program_tile(jacobians, n + 1, schedule)
    result, at = tiled(lambda operands: sqp.solve(*operands), tile)(constant((problem, start, controls)))
    result = judged_within(objective.box, result)

    solved, program = is_solved(result, sqp.floor_tol(problem.eps)), constant(problem.linearized(at))
    y = pick(result.state.restoring, 0, at.y)
    costs = at._replace(y=y).reduced_costs
    face = jax.tree.map(lambda mask: mask & solved, sensitivity.face_of(program, jnp.zeros_like(at.x), y, costs))
    rule = Optimality(_conditions, functools.partial(_solve_conditions, schedule))
    outputs = jnp.concatenate([at.x, y]), result.value, (at.x, costs, result.aux)
    unknowns, value, (x, costs, aux) = with_derivatives(rule, outputs, solved, (problem, face))
    sides = map(layout.unflatten, sensitivity.bound_multipliers(face, costs))
    history = unflattened(result.history, layout)
    changed = {
        "x": layout.unflatten(x),
        "value": objective.sign * value,
        "aux": aux,
        "history": history and dataclasses.replace(history, value=objective.sign * history.value),
        "state": result.state._replace(x=layout.unflatten(result.state.x)),
    }
    return ConstrainedResult(
        **vars(result) | changed,
        multipliers=ConstraintMultipliers(problem.by_constraint(unknowns[n:]), *sides),
        violation=jnp.max(problem.misses(at.rows)),
    )


def _on_face(unknowns: Array, problem: Problem, face: Face) -> tuple[Array, Array]:
    n = len(face.held)
    return face.pinned(unknowns[:n], *problem.limits), pick(face.rows, unknowns[n:], 0)


def _conditions(unknowns: Array, operands: tuple[Problem, Face]) -> tuple[Array, Array, Any]:
    problem, face = operands
    x, y = _on_face(unknowns, problem, face)
    point = problem.objective.at(x)
    rows, pull = jax.vjp(problem.rows, x)
    costs = point.gradient + pull(y)[0]
    return sensitivity.conditions(face, unknowns, rows, costs), point.value + matmul(y, rows), (x, costs, point.aux)


def _solve_conditions(schedule: Schedule, _: Linear, rhs: Array, unknowns: Array, operands: Any) -> tuple[Array, Array]:
    problem, face = constant(operands)
    at = problem.local(*_on_face(constant(unknowns), problem, face), 1, schedule)
    # Every active row is made stiff, since the Hessian need be positive only along their tangents.
    program = Program(at.hessian, at.gradient, at.jacobian, pick(face.rows, 0 * at.rows, jnp.inf), None, None)
    return sensitivity.solve_on_face(_itself, program, face, Scales.of(program), rhs, schedule)


def _itself(program: Program) -> Program:
    return program
