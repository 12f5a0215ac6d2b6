"""`jl.cg` and `jl.steepest_descent`: symmetric positive definite linear systems."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree, norm
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.implicit import Linear, Optimality, constant, with_derivatives
from jaxopt_lab.core.inputs import (
    as_float_tree,
    require_choice,
    require_same_shapes,
    restored,
)
from jaxopt_lab.core.loop import Controls, is_solved
from jaxopt_lab.core.result import Result, unflattened
from jaxopt_lab.linear.operators import (
    Operator,
    as_function,
    as_square_matrix,
    is_function,
    read_b,
    require_rows,
    widened,
)
from jaxopt_lab.linear.preconditioners import block_jacobi, jacobi, nystrom
from jaxopt_lab.linear.recurrence import CONJUGATE, CGState, Variant, blank_state, cg_controls, default_tol
from jaxopt_lab.linear.systems import System, solve_system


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
        A: A square matrix, dense or sparse, or a linear function that maps a pytree like `b` to another.
        b: The right-hand side. Beside a matrix it is a vector, or a matrix whose columns are separate
            systems, each with its own status.
        x0: The start. Zero by default.
        preconditioner: A matrix or function that approximates the *inverse* of `A`, such as `jacobi(A)`,
            `block_jacobi(A, size)` or `nystrom(A, rank)`.
        tol: The bound on `error`, which is `|b - A x| / |b|` recomputed from the returned `x`. By default
            1e-5 in float32 and 1e-10 in float64, or what rounding allows. Zero runs exactly `max_steps`.
        max_steps: By default `20 n + 100`.
        history: True records `value` and `error` at each step, and "x" the iterates too.
        progress: Show a progress bar.
        state: The `state` of an earlier result, to resume from in place of `x0`.

    Returns:
        A `Result` whose `value` is `x'Ax / 2 - b'x`.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.cg([[4, 1], [1, 3]], [6, 7])
        >>> print(result.x.round(4), result.num_steps, result.success)
        [1. 2.] 2 True

    Reference:
        Hestenes and Stiefel (1952), Methods of conjugate gradients for solving linear systems.
    """
    return _call(CONJUGATE, A, b, x0, preconditioner, state, tol, max_steps, history, progress)


def steepest_descent(
    A: Any,
    b: PyTree,
    *,
    x0: PyTree = None,
    preconditioner: Any = None,
    recurrence: bool = True,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: CGState | None = None,
) -> Result:
    """Solve `A x = b` by exact steps along the residual `r = b - A x`:

        a = r'r / r'Ar,    x <- x + a r.

    Each residual is orthogonal to the last, so the path zigzags. The steps needed grow with the condition number,
    and those of `cg` only with its square root.

    Args:
        recurrence: True updates the residual by `r <- r - a Ar`. False recomputes it from `x`, which costs a
            second product in each step. Either way a success rests on the true one.
        max_steps: By default `20 n + 100,000`. The other arguments are those of `cg`.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.steepest_descent([[4, 1], [1, 3]], [6, 7])
        >>> print(result.x.round(3), result.num_steps > 2)
        [1. 2.] True
    """
    require_choice("recurrence", recurrence, (True, False))
    variant = Variant(conjugate=False, recurrence=bool(recurrence))
    return _call(variant, A, b, x0, preconditioner, state, tol, max_steps, history, progress, 100_000)


def _call(variant: Variant, A: Any, b: PyTree, x0: PyTree, preconditioner: Any, state: Any, *options: Any) -> Result:
    b = read_b(A, b)
    columns = False
    if is_function("A", A):
        A, one = as_function("A", A, b)
    else:
        A = as_square_matrix("A", A)
        require_rows("A", A, b)
        b, columns = widened(b, A), b.ndim == 2
        one = jax.ShapeDtypeStruct(b.shape[:1], b.dtype)
    if isinstance(preconditioner, str) or any(preconditioner is build for build in (jacobi, block_jacobi, nystrom)):
        raise TypeError("preconditioner must be built from the matrix, as in preconditioner=jl.jacobi(A).")
    if is_function("preconditioner", preconditioner):
        preconditioner, _ = as_function("preconditioner", preconditioner, one, widen=False)
    elif preconditioner is not None:
        preconditioner = as_square_matrix("preconditioner", preconditioner)
        require_rows("preconditioner", preconditioner, b if columns else one)
    if x0 is not None:
        x0 = as_float_tree("x0", x0)
        require_same_shapes("x0", x0, "b", b)
    layout = Layout.of(one)
    controls = cg_controls(layout.size, layout.dtype, *options)
    operators = [None if source is None else Operator(source, layout) for source in (A, preconditioner)]
    return (_solve_columns if columns else _solve)(*operators, b, x0, state, controls, variant)


def _conditions(x: Array, system: System) -> tuple[Array, Array, None]:
    image = system.operator(x)
    return image - system.b, jnp.sum(x * (image / 2 - system.b)), None


def _solve_again(product: Linear, rhs: Array, _: Array, system: System) -> tuple[Array, Array]:
    result = solve_system(system._replace(b=rhs))
    # `product` may be the transpose, and an asymmetry too slight to report can still spoil its solve.
    allowed = 2 * jnp.maximum(system.controls.tol, system.controls.floor_tol)
    return result.x, result.success & (norm(product(result.x) - rhs) <= allowed * norm(rhs))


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


@jit_by_type
def _solve(
    operator: Operator,
    preconditioner: Operator | None,
    b: PyTree,
    x0: PyTree,
    state: Any,
    controls: Controls,
    variant: Variant,
) -> Result:
    layout = operator.layout
    operator, preconditioner = operator.in_working_dtype(), preconditioner and preconditioner.in_working_dtype()
    flat_b = layout.flatten(b)
    start = None if x0 is None else blank_state(layout.flatten(x0))
    if state is not None:
        state = restored(state, blank_state(flat_b)._replace(x=layout.unflatten(flat_b)))
        start = state._replace(x=layout.flatten(state.x))
    result = solve_system(constant(System(operator, flat_b, preconditioner, controls, start, variant)))

    rule = Optimality(_conditions, _solve_again, linear_in_problem=operator.is_matrix)
    system = System(operator, flat_b, *constant((preconditioner, _for_derivatives(controls, layout.size))))
    solved = is_solved(result, default_tol(layout.dtype))
    x, value, _ = with_derivatives(rule, (result.x, result.value, None), solved, system)
    history = unflattened(result.history, layout)
    state = result.state._replace(x=layout.unflatten(result.x))
    return dataclasses.replace(result, x=layout.unflatten(x), value=value, history=history, state=state)


@jit_by_type
def _solve_columns(
    operator: Operator,
    preconditioner: Operator | None,
    b: Array,
    x0: Any,
    state: Any,
    controls: Controls,
    variant: Variant,
) -> Result:
    result = jax.vmap(_solve, (None, None, 1, 1, 0, None, None))(
        operator, preconditioner, b, x0, state, controls, variant
    )
    return dataclasses.replace(result, x=result.x.T)
