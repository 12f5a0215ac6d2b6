"""`jl.cg`: symmetric positive definite linear systems."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree
from jaxopt_lab.core.implicit import Linear, Optimality, constant, with_derivatives
from jaxopt_lab.core.inputs import (
    as_array,
    as_float_tree,
    require_finite,
    require_same_shapes,
    restored,
)
from jaxopt_lab.core.loop import Controls, is_solved
from jaxopt_lab.core.result import Result, unflattened
from jaxopt_lab.core.staging import Staged, stage
from jaxopt_lab.linear.recurrence import CGState, blank_state, cg_controls, default_tol
from jaxopt_lab.linear.systems import Operator, System, solve_system


def cg(
    A: Any,
    b: PyTree,
    *,
    x0: PyTree = None,
    preconditioner: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: CGState | None = None,
) -> Result:
    """Solve `A x = b` for a symmetric (or Hermitian) positive definite `A` by conjugate gradients.

    With residual `r = b - A x` and preconditioner `M`, one step is

        a = r'Mr / p'Ap,    x <- x + a p,    r <- r - a Ap,    p <- Mr + (r'Mr / its last value) p.

    `jax.vmap(jl.cg)` solves a batch, with a matrix for each system or a shared one.

    Args:
        A: A square matrix, or a linear function that maps a pytree like `b` to another.
        b: The right-hand side. Beside a matrix it is a vector, or a matrix whose columns are separate
            systems, each with its own status.
        x0: The start. Zero by default.
        preconditioner: A matrix or function that approximates the *inverse* of `A`.
        tol: The bound on `error`, which is `|b - A x| / |b|` recomputed from the returned `x`. By default
            1e-5 in float32 and 1e-10 in float64, or what rounding allows. Zero runs exactly `max_steps`.
        max_steps: By default `20 n + 100`.
        history: True records `value` and `error` at each step, and "x" the iterates too.
        progress: Show a progress bar.
        state: The `state` of an earlier result, to resume from in place of `x0`.

    Returns:
        A `Result` whose `value` is `x'Ax / 2 - b'x`.

    Example:
        >>> import jaxopt_lab as jl
        >>> result = jl.cg([[4, 1], [1, 3]], [6, 7])
        >>> print(result.x.round(4), result.num_steps, result.success)
        [1. 2.] 2 True

    Reference:
        Hestenes and Stiefel (1952), Methods of conjugate gradients for solving linear systems.
    """
    b = as_float_tree("b", list(b) if isinstance(b, tuple) and not callable(A) else b)
    columns = False
    if not callable(A):
        A = _as_matrix("A", A, b)
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(b.dtype, A.dtype if A.dtype.kind in "fc" else b.dtype))
        b, columns = b.astype(dtype) if b.dtype != dtype else b, b.ndim == 2
    one = jax.ShapeDtypeStruct(b.shape[:1], b.dtype) if columns else b
    if callable(A):
        A, one = _as_function("A", A, one)
    if callable(preconditioner):
        preconditioner, _ = _as_function("preconditioner", preconditioner, one, widen=False)
    elif preconditioner is not None:
        preconditioner = _as_matrix("preconditioner", preconditioner, b if columns else one)
    if x0 is not None:
        x0 = as_float_tree("x0", x0)
        require_same_shapes("x0", x0, "b", b)
    layout = Layout.of(one)
    controls = cg_controls(layout.size, layout.dtype, tol, max_steps, history, progress)
    operators = [None if source is None else Operator(source, layout) for source in (A, preconditioner)]
    return (_solve_columns if columns else _solve)(*operators, b, x0, state, controls)


def _as_matrix(name: str, matrix: Any, b: PyTree) -> Any:
    matrix = as_array(name, matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"{name} must be a square matrix or a function, but has shape {matrix.shape}. Use jax.vmap for a batch."
        )
    if getattr(b, "ndim", 0) not in (1, 2) or b.shape[0] != len(matrix):
        shapes = jax.tree.map(np.shape, b)
        raise ValueError(f"b must be an array of {len(matrix)} rows to match {name}, but has shape {shapes}.")
    require_finite(name, matrix)
    return matrix


def _as_function(name: str, function: Any, vector: PyTree, widen: bool = True) -> tuple[Staged, PyTree]:
    """The staged function, and the vector type that it works in: as with a matrix, the wider one wins."""
    staged = stage(function, vector)
    output = staged.program.output
    require_same_shapes(f"The output of {name}", output, "b", vector)
    wider = jax.tree.map(lambda v, y: jax.ShapeDtypeStruct(v.shape, np.result_type(v.dtype, y.dtype)), vector, output)
    if widen and Layout.of(wider) != Layout.of(vector):
        return stage(function, wider), wider
    return staged, vector


def _conditions(x: Array, system: System) -> tuple[Array, Array, None]:
    image = system.operator(x)
    return image - system.b, jnp.sum(x * (image / 2 - system.b)), None


def _solve_again(_: Linear, rhs: Array, __: Array, system: System) -> tuple[Array, Array]:
    result = solve_system(system._replace(b=rhs))
    return result.x, result.success


def _for_derivatives(controls: Controls, size: int) -> Controls:
    """The tolerance of the solve itself, and enough steps even if that solve had a warm start."""
    default = cg_controls(size, controls.tol.dtype)
    untested = controls.tol == 0
    return Controls(
        jnp.where(untested, default.tol, controls.tol),
        jnp.maximum(controls.floor_tol, default.floor_tol),
        jnp.maximum(controls.max_steps, default.max_steps),
        controls.schedule,
    )


@jax.jit
def _solve(
    operator: Operator, preconditioner: Operator | None, b: PyTree, x0: PyTree, state: Any, controls: Controls
) -> Result:
    layout = operator.layout
    operator, preconditioner = _in_working_dtype(operator), preconditioner and _in_working_dtype(preconditioner)
    flat_b = layout.flatten(b)
    chex.assert_rank(flat_b, 1)
    start = None if x0 is None else blank_state(layout.flatten(x0))
    if state is not None:
        state = restored(state, blank_state(flat_b)._replace(x=layout.unflatten(flat_b)))
        start = state._replace(x=layout.flatten(state.x))
    result = solve_system(constant(System(operator, flat_b, preconditioner, controls, start)))

    rule = Optimality(_conditions, _solve_again, linear_in_problem=not isinstance(operator.source, Staged))
    system = System(operator, flat_b, *constant((preconditioner, _for_derivatives(controls, layout.size))))
    solved = is_solved(result, default_tol(layout.dtype))
    x, value, _ = with_derivatives(rule, (result.x, result.value, None), solved, system)
    history = unflattened(result.history, layout)
    state = result.state._replace(x=layout.unflatten(result.x))
    return dataclasses.replace(result, x=layout.unflatten(x), value=value, history=history, state=state)


def _in_working_dtype(operator: Operator) -> Operator:
    if isinstance(operator.source, Staged):
        return operator
    return Operator(operator.source.astype(operator.layout.dtypes[0]), operator.layout)


@jax.jit
def _solve_columns(
    operator: Operator, preconditioner: Operator | None, b: Array, x0: Any, state: Any, controls: Controls
) -> Result:
    result = jax.vmap(_solve, (None, None, 1, 1, 0, None))(operator, preconditioner, b, x0, state, controls)
    return dataclasses.replace(result, x=result.x.T)
