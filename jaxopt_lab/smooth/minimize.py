"""`jl.minimize`: smooth functions of pytrees."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.compiling import jit_by_size
from jaxopt_lab.core.implicit import Linear, Optimality, constant, with_derivatives
from jaxopt_lab.core.inputs import as_float_tree, restored
from jaxopt_lab.core.loop import Controls, is_solved
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.result import Result, unflattened
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.staging import byte_size
from jaxopt_lab.core.tiles import run_tiled, tile_size
from jaxopt_lab.linear.dense import equilibrate, inverse_cholesky
from jaxopt_lab.linear.recurrence import cg_controls, conjugate_gradient
from jaxopt_lab.smooth import optimality
from jaxopt_lab.smooth.bfgs import BFGS
from jaxopt_lab.smooth.descent import descend
from jaxopt_lab.smooth.lbfgs import LBFGS
from jaxopt_lab.smooth.objective import Objective
from jaxopt_lab.smooth.solver import SmoothSolver, SmoothState

# Up to this many variables, a dense matrix is cheap and makes up for bad conditioning.
_SMALL = 100


def minimize(
    f: Callable[..., Any],
    x0: PyTree,
    solver: SmoothSolver | None = None,
    *,
    args: Any = (),
    gtol: Any = None,
    has_aux: bool = False,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: SmoothState | None = None,
) -> Result:
    """Find a local minimum of `f(x, *args)`.

    Args:
        f: A differentiable JAX function that returns one real number.
        x0: The start: an array or any pytree, real or complex.
        solver: `BFGS()`, `LBFGS()` or `Newton()`. By default BFGS up to 100 variables and L-BFGS beyond.
        args: Further arguments of `f`. New values of them compile nothing.
        gtol: Stop at `|gradient|_2 <= gtol`, in place of `tol`.
        has_aux: `f` returns `(value, aux)`, and the result holds `aux` at the solution.
        tol: The bound on `error`, the estimated relative distance to the minimum. By default 3e-6 in
            float32 and 1e-9 in float64, or what rounding allows. Zero runs exactly `max_steps`.
        max_steps: By default 10,000.
        history: True records `value` and `error` at each step, and "x" the iterates too.
        progress: Show a progress bar.
        state: The `state` of an earlier result or of `solver.step`, to resume from in place of `x0`.

    Example:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> def rosenbrock(p, a):
        ...     return 100 * (p["y"] - p["x"] ** 2) ** 2 + (a - p["x"]) ** 2
        >>> result = jl.minimize(rosenbrock, {"x": -1.2, "y": 1.0}, args=(2.0,))
        >>> print(f"{result.x['x']:.2f} {result.x['y']:.2f}", result.success)
        2.00 4.00 True
    """
    if gtol is not None and tol is not None:
        raise ValueError("Pass either tol or gtol, not both.")
    objective = Objective.of(f, x0 := as_float_tree("x0", x0), args, has_aux)
    if solver is None:
        solver = BFGS() if objective.layout.size <= _SMALL else LBFGS()
    elif not isinstance(solver, SmoothSolver):
        raise TypeError(f"solver must be a solver instance such as jl.LBFGS(), but got {solver!r}.")
    controls = Controls.of(
        tol if gtol is None else gtol,
        max_steps,
        history,
        progress,
        dtype=objective.layout.dtype,
        default_tol=optimality.default_tol(objective.eps),
        floor_tol=optimality.floor_tol(objective.eps),
        default_steps=10_000,
        tol_name="tol" if gtol is None else "gtol",
    )
    tiny = objective.function.program.work + objective.layout.size**2 <= controls.schedule.max_unoptimized_work
    return _minimize(solver, objective, x0, state, controls, gtol is not None, tiny=tiny)


@functools.partial(jit_by_size, static_argnums=5)
def _minimize(
    solver: SmoothSolver, objective: Objective, x0: PyTree, state: Any, controls: Controls, by_gradient: bool
) -> Result:
    layout, schedule = objective.layout, controls.schedule
    start = SmoothState(x0, solver.blank_memory(layout.flatten(x0)))
    if state is not None:
        start = restored(state, start)
    start = start._replace(x=layout.flatten(start.x))

    tile = tile_size(4 * byte_size(start) + 2 * objective.function.program.temporary_bytes, schedule)
    problem = constant((solver, objective, start, controls))
    result = run_tiled(functools.partial(_descend, by_gradient), problem, tile, schedule)

    rule = Optimality(_conditions, functools.partial(_solve_with_hessian, schedule))
    solved = is_solved(result, optimality.floor_tol(objective.eps))
    x, value, aux = with_derivatives(rule, (result.x, result.value, result.aux), solved, objective)
    return dataclasses.replace(
        result,
        x=layout.unflatten(x),
        value=value,
        aux=aux,
        history=unflattened(result.history, layout),
        state=result.state._replace(x=layout.unflatten(result.x)),
    )


def _descend(by_gradient: bool, problem: tuple[SmoothSolver, Objective, SmoothState, Controls]) -> Result:
    return descend(*problem, by_gradient)


def _conditions(x: Array, objective: Objective) -> tuple[Array, Array, PyTree]:
    point = objective.at(x)
    return point.gradient, point.value, point.aux


def _solve_with_hessian(schedule: Schedule, product: Linear, rhs: Array, x: Array, _: Objective) -> tuple[Array, Array]:
    """CG on the Hessian. A small one is factored too, which makes the solve independent of the units."""
    controls = dataclasses.replace(cg_controls(len(x), x.dtype), schedule=schedule)
    if len(x) > _SMALL:
        result = conjugate_gradient(product, rhs, None, None, controls)
        return result.x, result.success
    hessian, scale = equilibrate(jax.vmap(product)(jnp.eye(len(x), dtype=x.dtype)))
    shift = 8 * len(x) * jnp.finfo(x.dtype).eps * jnp.eye(len(x), dtype=x.dtype)
    root = inverse_cholesky(hessian + shift, schedule)
    result = conjugate_gradient(
        lambda v: einsum("ij,j->i", hessian, v),
        scale * rhs,
        None,
        lambda v: einsum("i,ij->j", einsum("ij,j->i", root, v), root),
        controls,
    )
    return scale * result.x, result.success
