"""Forming small dense matrices, and factoring symmetric ones."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import epsilon, pick
from jaxopt_lab.core.implicit import Linear, constant, differentiated_as
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import even_split, tiled

_MAX_UNROLLED = 8


def images_of_axes(product: Linear, x: Array, temporary_bytes: int, schedule: Schedule) -> Array:
    """The columns, along axis 0, of a linear map of vectors like `x`. One product takes `temporary_bytes`."""
    n = len(x)
    count, length = even_split(n, max(1, schedule.batch_bytes // max(temporary_bytes, 1)))
    axes = jnp.eye(count * length, n, dtype=x.dtype)
    if count == 1:
        return jax.vmap(product)(axes)
    return lax.map(jax.vmap(product), axes.reshape(count, length, n)).reshape(count * length, -1)[:n]


def inverse_cholesky(matrices: Array, schedule: Schedule) -> Array:
    """Lower triangular W with `W A W' = I`, for each A on the last two axes. NaN unless A is positive definite."""
    n = matrices.shape[-1]
    if n <= schedule.max_array_factor_size:
        return eliminate(matrices, jnp.zeros(matrices.shape[:-1], matrices.dtype), 0.0)[0]
    identity = jnp.broadcast_to(jnp.eye(n, dtype=matrices.dtype), matrices.shape)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrices), identity, lower=True)


def eliminate(matrices: Array, floor: Array, noise: float) -> tuple[Array, Array]:
    """Symmetric elimination that lifts small pivots: W and `added` with `W (A + diag(added)) W' = I`.

    Pivot j is raised to `floor[j]`, or to the size of its own rounding error if the entries of A have
    relative error `noise`. With neither, nothing is added.
    """
    n = matrices.shape[-1]
    index = jnp.arange(n)
    diagonal = jnp.diagonal(matrices, axis1=-2, axis2=-1)

    def step(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # One array holds both halves of the work: the finished columns of L^-1, and the Schur complement.
        work, pivots, added = carry
        row = lax.dynamic_index_in_dim(work, j, -2, keepdims=False)
        found = lax.dynamic_index_in_dim(row, j, -1)
        row = pick(index == j, 1, row)
        pivot = found
        if noise:
            rounding = noise * jnp.sum(pick(index <= j, row * row * diagonal, 0), -1, keepdims=True)
            pivot = jnp.maximum(found, jnp.maximum(rounding, lax.dynamic_index_in_dim(floor, j, -1)))
        factors = pick(index > j, row, 0) / pivot
        work = pick(index == j, (index[:, None] == j).astype(work.dtype), work)
        work -= factors[..., :, None] * row[..., None, :]
        return work, pick(index == j, pivot, pivots), pick(index == j, pivot - found, added)

    work, pivots, added = lax.fori_loop(0, n, step, (matrices, diagonal, jnp.zeros_like(diagonal)))
    return jnp.tril(work) * lax.rsqrt(pick(pivots > 0, pivots, jnp.nan))[..., None], added


def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """`S A S` and the diagonal of S, chosen to take the variables' units out of the symmetric matrix A."""
    diagonal = jnp.abs(jnp.diagonal(matrix))
    largest = jnp.max(jnp.abs(matrix))
    scale = lax.rsqrt(pick(diagonal > 0, diagonal, pick(largest > 0, largest, 1)))
    return matrix * scale[:, None] * scale, scale


def as_real_matrix(matrices: Array) -> Array:
    """The matrices as they act on real parts followed by imaginary ones."""
    if matrices.dtype.kind != "c":
        return matrices
    return jnp.block([[matrices.real, -matrices.imag], [matrices.imag, matrices.real]])


def gram_matrix(columns: Array, schedule: Schedule) -> Array:
    """The products of the vectors along axis 0."""
    if len(columns) > schedule.max_array_qr_size or not schedule.whole_loop_kernels:
        return einsum("ik,jk->ij", columns, columns)
    # A whole-loop kernel has no product of two matrices.
    return lax.map(lambda column: einsum("ij,j->i", columns, column), columns)


def solve_normal(system: Array, schedule: Schedule) -> tuple[Array, Array]:
    """Solve the positive definite system whose right-hand side is its last column, and say whether it is so well
    conditioned that most digits are right. The solution is finite either way.
    """
    n, least = len(system), epsilon(system.dtype) ** 0.4
    if n >= schedule.max_array_qr_size:

        def factor(matrix: Array) -> Array:
            invert = functools.partial(inverse_cholesky, schedule=schedule)
            return invert(matrix) if n <= schedule.max_array_factor_size else singly(invert, matrix)

        root = factor(constant(system[:, :-1]))
        mild = jnp.all(least * jnp.sum(root * root, axis=0) * diagonal_of(system) < 1)
        identity = jnp.eye(n, dtype=system.dtype)
        root = differentiated_as(factor, pick(mild, root, identity), pick(mild, system[:, :-1], identity))
        return einsum("i,ij->j", einsum("ij,j->i", root, system[:, -1]), root), mild
    if n > _MAX_UNROLLED:
        index, floors = jnp.arange(n), least * diagonal_of(system)

        def clear_column(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            work, mild = carry
            row = lax.dynamic_index_in_dim(work, j, keepdims=False)
            pivot, floor = (lax.dynamic_index_in_dim(vector, j, keepdims=False) for vector in (row, floors))
            mild &= pivot > floor
            row *= 1 / pick(mild, pivot, jnp.inf)
            return pick(index[:, None] == j, row, work - lax.dynamic_index_in_dim(work, j, 1) * row), mild

        work, mild = lax.fori_loop(0, n, clear_column, (system, jnp.array(True)))
        return work[:, -1], mild
    # Written out, elimination stays in registers and takes a quarter of the time.
    rows: list[tuple[Array, Array]] = []
    mild = jnp.array(True)
    for j in range(n):
        row = system[j]
        for earlier, inverse in rows:
            row -= earlier[j] * inverse * earlier
        mild &= row[j] > least * system[j, j]
        rows.append((row, 1 / pick(mild, row[j], jnp.inf)))
    x: dict[int, Array] = {}
    for j, (row, inverse) in reversed(list(enumerate(rows))):
        x[j] = (row[n] - sum(row[k] * x[k] for k in x)) * inverse
    return jnp.stack([x[j] for j in range(n)]), mild


def singly(function: Callable[[Any], Array], operands: Any) -> Array:
    """`function(operands)` for one problem of a batch at a time, since batched library calls can deadlock a CPU."""
    return differentiated_as(function, tiled(function, 1)(constant(operands)), operands)


def diagonal_of(matrix: Array) -> Array:
    """For a matrix that is not tall. `jnp.diagonal` gathers, which a whole-loop kernel cannot."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (matrix.shape[1] + 1,))
