"""`jl.lstsq`: linear least squares."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree, epsilon, irregular, largest, pytree
from jaxopt_lab.core.compiling import jit_by_size, jit_by_type
from jaxopt_lab.core.implicit import constant
from jaxopt_lab.core.inputs import (
    as_float,
    as_float_tree,
    is_traced,
    require_choice,
    require_finite,
    require_same_shapes,
    restored,
)
from jaxopt_lab.core.loop import Controls, is_solved, non_negative
from jaxopt_lab.core.result import Result, unflattened
from jaxopt_lab.core.staging import stage
from jaxopt_lab.linear.operators import Operator, is_function, read_b, read_like, require_rows, widened
from jaxopt_lab.linear.recurrence import CGState, blank_state
from jaxopt_lab.linear.regression import Design, Direct, Fitted, Iterative, differentiable
from jaxopt_lab.linear.sparse import SparseMatrix, as_matrix

# A sparse matrix or a function is written out if that takes no more entries and columns than these.
_SMALL_ENTRIES, _SMALL_COLUMNS = 2**20, 512
_MAX_REFINEMENTS = 60


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class LstsqResult(Result):
    """A `Result` with the `rank` of the weighted matrix, to which a ridge adds. It is None in a matrix-free solve."""

    rank: Array | None = None


def lstsq(
    A: Any,
    b: PyTree,
    *,
    weights: Any = None,
    ridge: Any = 0,
    like: PyTree = None,
    matrix_free: bool | None = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: CGState | None = None,
) -> LstsqResult:
    """Minimize `(sum(weights * |A x - b|**2) + ridge * |x|**2) / 2`. Among equal fits, x has the least norm.

    The rank is judged with each column scaled to unit norm, so it does not depend on their units.

    Args:
        A: A dense or sparse matrix of any shape, or a linear function.
        b: Beside a matrix, a vector or a matrix whose columns are separate problems, each with its own status.
            Beside a function, a pytree like its output.
        weights: One for each row, zero or more: the inverse of its variance.
        ridge: Zero or more.
        like: If `A` is a function, an example of its argument.
        matrix_free: Run CG on the normal equations, in place of a factorization that is refined. By default this is
            for a sparse matrix or a function with over 512 columns, or over a million entries if written out.
        tol: The bound on `error`. After a factorization that is the relative size of the next correction, and by
            default at rounding level. In a matrix-free solve it is `|A'(b - A x)| / |A'b|` for unit columns, and
            by default 1e-6 in float32 and 1e-12 in float64, or what rounding allows.
        max_steps: By default 60 corrections, or `20 n + 100` steps of CG. The other options are those of `cg`.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.lstsq([[1, 1], [2, 2], [3, 3]], [2, 4, 6])
        >>> print(result.x.round(4), result.rank)
        [1. 1.] 1
    """
    require_choice("matrix_free", matrix_free, (None, True, False))
    b = read_b(A, b)
    columns = False
    if is_function("A", A):
        like = read_like(like)
        A = stage(A, like)
        one = A.program.output
        require_same_shapes("The output of A", one, "b", b)
        if any(v.dtype.kind == "c" != y.dtype.kind for v, y in zip(jax.tree.leaves(b), jax.tree.leaves(one))):
            raise TypeError("b is complex but the output of A is not. Make like complex.")
    else:
        A = as_matrix("A", A)
        if A.ndim not in (1, 2) or 0 in A.shape:
            raise ValueError(
                f"A must be a matrix that is not empty, but has shape {A.shape}. Use jax.vmap for a batch."
            )
        A = A[:, None] if A.ndim == 1 else A
        require_rows("A", A, b)
        b, columns = widened(b, A), b.ndim == 2
        one, like = (jax.ShapeDtypeStruct((size,), b.dtype) for size in A.shape)
    operator = Operator(A, Layout.of(like), Layout.of(one))
    if not operator.is_matrix:
        linear = _is_linear(constant(operator))
        if not is_traced(linear) and not linear:
            raise ValueError("A must be linear and finite. Move a constant term into b, or use least_squares.")
        b = jax.tree.map(lambda leaf: jnp.where(linear, leaf, jnp.nan), b)
    n, rows, dtype = operator.layout.size, Layout.of(one).size, operator.layout.dtype
    if matrix_free is None:
        dense = operator.is_matrix and not isinstance(A, SparseMatrix)
        matrix_free = not dense and (n > _SMALL_COLUMNS or n * rows > _SMALL_ENTRIES)
    limits = functools.partial(
        Controls.of,
        dtype=dtype,
        default_tol=max(1e-12, 8 * epsilon(dtype)) if matrix_free else 2 * epsilon(dtype),
        floor_tol=epsilon(dtype) ** (0.5 if matrix_free else 1 / 3),
        default_steps=20 * n + 100 if matrix_free else _MAX_REFINEMENTS,
    )
    controls = limits(tol, max_steps, history, progress), limits(None, None, False, False)
    ridge = non_negative("ridge", ridge)
    require_finite("ridge", ridge)
    ridge = ridge.astype(dtype) if is_traced(ridge) or ridge else None
    design = Design(operator, _read_weights(weights, one), ridge, rows)
    tiny = operator.is_matrix and controls[0].schedule.is_tiny(n * (n * rows + b.size))
    return _solve(design, b, state, *controls, Iterative if matrix_free else Direct, columns, tiny=tiny)


@jit_by_type
def _is_linear(operator: Operator) -> Array:
    probe = irregular((operator.layout.size,), operator.layout.dtype)
    once, twice = jax.lax.map(operator, jnp.stack([probe, -2 * probe]))
    return jnp.all(jnp.abs(twice + 2 * once) <= 1e-3 * largest(once))


def _read_weights(weights: Any, one: PyTree) -> PyTree:
    if weights is None:
        return None
    weights = as_float("weights", weights) if hasattr(one, "shape") else as_float_tree("weights", weights)
    require_same_shapes("weights", weights, "one right-hand side", one)
    for leaf in jax.tree.leaves(weights):
        require_finite("weights", leaf)
        if leaf.dtype.kind == "c" or (not is_traced(leaf) and np.any(np.asarray(leaf) < 0)):
            raise ValueError("weights must be real, and zero or more.")
    return weights


@functools.partial(jit_by_size, static_argnums=(5, 6))
def _solve(
    design: Design, b: PyTree, state: Any, controls: Controls, defaults: Controls, kind: Any, columns: bool
) -> LstsqResult:
    operator, weights = design.operator.in_working_dtype(), design.weights
    layout, image = operator.layout, operator.image or operator.layout
    if weights is not None:
        # Both parts of a complex residual take its weight.
        both = [w * (1 + 1j) if dtype.kind == "c" else w for w, dtype in zip(jax.tree.leaves(weights), image.dtypes)]
        weights = image.flatten(image.structure.unflatten(both))
    design = dataclasses.replace(design, operator=operator, weights=weights)
    method = kind.of(constant(design), defaults)
    rank = method.rank(constant(design))

    def solve(b: PyTree, state: Any) -> LstsqResult:
        b, start = image.flatten(b), None
        if state is not None:
            state = restored(state, blank_state(design.blank())._replace(x=layout.unflatten(design.blank())))
            start = state._replace(x=layout.flatten(state.x))
        result = method.fit(*constant((design, b, start, controls)))
        solved = is_solved(result, defaults.floor_tol)
        x, value = differentiable(result.x, result.value, solved, Fitted(design, b, method, defaults))
        return LstsqResult(
            **vars(result)
            | {
                "x": layout.unflatten(x),
                "value": value,
                "history": unflattened(result.history, layout),
                "state": result.state._replace(x=layout.unflatten(result.x)),
            }
        )

    result = jax.vmap(solve, (1, 0))(b, state) if columns else solve(b, state)
    if rank is not None and all(dtype.kind == "c" for dtype in layout.dtypes):
        rank = (rank + 1) // 2
    return dataclasses.replace(result, x=jnp.transpose(result.x) if columns else result.x, rank=rank)
