"""Systems that are not symmetric, and so are no job for CG."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import epsilon, largest, norm, ratio
from jaxopt_lab.core.implicit import Linear
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import when
from jaxopt_lab.linear.dense import images_of_axes
from jaxopt_lab.linear.triangular import Triangle

_KRYLOV_SIZE = 60
_KRYLOV_RESTARTS = 20
_MAX_STEPS = 20_000
_BALANCING_SWEEPS = 2


def solve_general(product: Linear, rhs: Array, *_: Any) -> tuple[Array, Array]:
    """The solution by GMRES, and whether it is one."""
    eps, size = epsilon(rhs.dtype), largest(rhs)
    rhs = ratio(rhs, size)
    with jax.default_matmul_precision("highest"):
        solution, _ = jax.scipy.sparse.linalg.gmres(
            product,
            rhs,
            tol=eps**0.75,
            restart=_KRYLOV_SIZE,
            maxiter=_KRYLOV_RESTARTS,
            solve_method="incremental",
        )
    return solution * size, norm(product(solution) - rhs) <= eps ** (1 / 3) * norm(rhs)


def solve_large(product: Linear, rhs: Array, *_: Any) -> tuple[Array, Array]:
    """By BiCGSTAB, which unlike restarted GMRES copes with a badly conditioned matrix. GMRES is the second resort."""
    eps, size = epsilon(rhs.dtype), largest(rhs)
    unit = ratio(rhs, size)
    solution, _info = jax.scipy.sparse.linalg.bicgstab(
        product, unit, tol=eps**0.75, maxiter=min(4 * len(rhs), _MAX_STEPS)
    )
    found = norm(product(solution) - unit) <= eps ** (1 / 3) * norm(unit)
    return when(~found, lambda: solve_general(product, rhs), (solution * size, found))


def solve_densely(
    temporary_bytes: int, schedule: Schedule, product: Linear, rhs: Array, *_: Any
) -> tuple[Array, Array]:
    """The solution by QR, whatever the units of the rows and columns, and whether the matrix is regular."""
    columns = images_of_axes(product, rhs, temporary_bytes, schedule)
    weights = jnp.ones_like(rhs)
    for _sweep in range(_BALANCING_SWEEPS):
        peaks = jnp.max(jnp.abs(columns * weights), axis=1, keepdims=True)
        weights = ratio(1, largest(ratio(columns, peaks)), 1)
    factor = Triangle.of(jnp.concatenate([columns, rhs[None]]) * weights, schedule)
    return factor.solution(schedule), jnp.all(factor.independent)
