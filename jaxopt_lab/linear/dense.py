"""Factorization of small symmetric matrices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import pick
from jaxopt_lab.core.schedule import Schedule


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
