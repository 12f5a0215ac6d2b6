"""`jl.linprog` and `jl.quadprog`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.constrained import interior, sensitivity
from jaxopt_lab.constrained.faces import Face
from jaxopt_lab.constrained.integer import read_integrality, solve_integer
from jaxopt_lab.constrained.interior import InteriorState, interior_controls
from jaxopt_lab.constrained.kkt import floor_tol
from jaxopt_lab.constrained.path import Stack
from jaxopt_lab.constrained.reading import Data
from jaxopt_lab.constrained.scaling import Scales
from jaxopt_lab.core.arrays import epsilon, pick, pytree
from jaxopt_lab.core.compiling import jit_by_size
from jaxopt_lab.core.implicit import Linear, Optimality, constant, with_derivatives
from jaxopt_lab.core.inputs import restored
from jaxopt_lab.core.loop import Controls, is_solved
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import run_tiled
from jaxopt_lab.discrete.tree import Limits


class Multipliers(NamedTuple):
    """They satisfy `Px + q + A_ub' ub + A_eq' eq - lower + upper = 0`. All but `eq` are zero or more."""

    ub: Array
    eq: Array
    lower: Array
    upper: Array


class Certificate(NamedTuple):
    """Zero, unless it proves the status.

    Attributes:
        ub, eq: For `INFEASIBLE`: `ub'(A_ub x - b_ub) + eq'(A_eq x - b_eq) > 0` for every x within the bounds.
        ray: For `UNBOUNDED`: every `x + t ray` is feasible, and the objective falls in proportion to t.
    """

    ub: Array
    eq: Array
    ray: Array


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class ProgramResult(Result):
    """A `Result` with `multipliers` and a `certificate`."""

    multipliers: Any = None
    certificate: Any = None


def linprog(
    c: Any,
    *,
    A_ub: Any = None,
    b_ub: Any = None,
    A_eq: Any = None,
    b_eq: Any = None,
    bounds: Any = (0, np.inf),
    **options: Any,
) -> Result:
    """Minimize `c'x` subject to `A_ub x <= b_ub`, `A_eq x = b_eq` and `bounds`, which by default say `x >= 0`.

    The options and the result are those of `quadprog`.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.linprog([-3, -5], A_ub=[[1, 0], [0, 2], [3, 2]], b_ub=[4, 12, 18])
        >>> print(result.x.round(4), result.multipliers.ub.round(4))
        [2. 6.] [0.  1.5 1. ]
    """
    return _optimize(Data.of("c", None, c, A_ub, b_ub, A_eq, b_eq, bounds), **options)


def quadprog(
    P: Any,
    q: Any,
    *,
    A_ub: Any = None,
    b_ub: Any = None,
    A_eq: Any = None,
    b_eq: Any = None,
    bounds: Any = None,
    **options: Any,
) -> Result:
    """Minimize `x'Px / 2 + q'x` subject to `A_ub x <= b_ub`, `A_eq x = b_eq` and `bounds`.

    Args:
        P: A matrix whose symmetric part is positive semidefinite. Any matrix may be sparse, but is held dense.
        q: A vector.
        A_ub, b_ub: The inequalities. From 1e20 up, a limit is infinite.
        A_eq, b_eq: The equalities, which may repeat each other.
        bounds: A tuple `(lower, upper)` of scalars or vectors. None means no limit.
        **options: Those below, and `history`, `progress` and `state`.

    Keyword Args:
        tol: The bound on `error`, the relative change in the data that would make `x` exact. By default 1e-6 in
            float32 and 1e-13 in float64, or what rounding allows.
        max_steps: By default 200.
        integrality: 1 for each variable that must be an integer, or once for all. The host then drives
            `jl.branch_and_bound`, whose `tol`, `max_steps`, `time_limit` and result apply.

    Returns:
        A result with `multipliers` and, if the program is `INFEASIBLE` or `UNBOUNDED`, a `certificate`.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.quadprog([[2, 0], [0, 2]], [-2, -4], A_ub=[[1, 1]], b_ub=[1])
        >>> print(f"{result.x[1]:.3f} {result.value:.3f} {result.multipliers.ub[0]:.3f}")
        1.000 -3.000 2.000
    """
    if P is None:
        raise TypeError("P must be a matrix. For a linear objective, use linprog.")
    return _optimize(Data.of("q", P, q, A_ub, b_ub, A_eq, b_eq, bounds), **options)


def _optimize(
    data: Data,
    *,
    integrality: Any = None,
    time_limit: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: Any = None,
) -> Result:
    whole = read_integrality(integrality, len(data.q))
    if whole.any():
        return solve_integer(data, whole, Limits.of(tol, max_steps, time_limit, history, progress), state)
    if time_limit is not None:
        raise ValueError("time_limit applies only to a program with integer variables. Use max_steps.")
    controls = interior_controls(data.q.dtype, tol, max_steps, history, progress)
    work = len(data.q) ** 2 * (len(data.q) + sum(data.counts))
    return _solve(data, state, controls, tiny=controls.schedule.is_tiny(work))


@jit_by_size
def _solve(data: Data, state: InteriorState | None, controls: Controls) -> Result:
    (p, m), n, schedule = data.counts, len(data.q), controls.schedule
    if state is not None:
        stack = Stack.of(data.program())
        state = restored(state, InteriorState(*stack.start(), stack.equality))
    tile = sensitivity.program_tile(data, n + p + m, schedule)
    (result, y, ray, scales), face, reduced_costs = run_tiled(_run, constant((data, state, controls)), tile, schedule)

    infeasible = result.status == Status.INFEASIBLE
    proof, y = pick(infeasible, y, 0), pick(infeasible, 0, y)
    solved = is_solved(result, floor_tol(epsilon(y.dtype)))
    face = jax.tree.map(lambda mask: mask & solved, face)
    rule = Optimality(_conditions, functools.partial(_solve_conditions, schedule))
    outputs = jnp.concatenate([result.x, y]), result.value, (result.x, reduced_costs)
    unknowns, value, (x, reduced_costs) = with_derivatives(rule, outputs, solved, (data, face, scales))
    y = unknowns[n:]
    return ProgramResult(
        **vars(result) | {"x": x, "value": value},
        multipliers=Multipliers(y[p : p + m], y[:p], *sensitivity.bound_multipliers(face, reduced_costs)),
        certificate=Certificate(proof[p : p + m], proof[:p], ray),
    )


def _run(operands: tuple[Data, InteriorState | None, Controls]) -> tuple[interior.Solution, Face, Array]:
    data, state, controls = operands
    program = data.program()
    solution = interior.solve(program, state, controls)
    reduced_costs = program.reduced_costs(solution.result.x, solution.y)
    return solution, sensitivity.face_of(program, solution.result.x, solution.y, reduced_costs), reduced_costs


def _conditions(unknowns: Array, problem: tuple[Data, Face, Scales]) -> tuple[Array, Array, Any]:
    data, face, _ = problem
    program, n = data.program(), len(data.q)
    x, y = face.pinned(unknowns[:n], *program.limits), pick(face.rows, unknowns[n:], 0)
    excess, reduced_costs = pick(face.rows, matmul(program.A, x) - program.b, 0), program.reduced_costs(x, y)
    lagrangian = program.value(x) + matmul(y, excess)
    return sensitivity.conditions(face, unknowns, excess, reduced_costs), lagrangian, (x, reduced_costs)


def _solve_conditions(schedule: Schedule, _: Linear, rhs: Array, unknowns: Array, problem: Any) -> tuple[Array, Array]:
    data, face, scales = problem
    return sensitivity.solve_on_face(Data.program, data, face, scales, rhs, schedule)
