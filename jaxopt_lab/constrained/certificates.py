"""Proofs that a program has no solution. Each test stands on its own, whatever proposed the vector."""

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.constrained.program import Program
from jaxopt_lab.core.arrays import epsilon, largest, pick, ratio
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.linear.dense import diagonal_of, inverse_cholesky


def proof_tol(eps: float) -> float:
    return eps**0.75


def cleaned(vector: Array) -> Array:
    """Scaled to at most 1, and without the entries that are mere rounding."""
    vector = ratio(vector, largest(vector))
    return pick(jnp.abs(vector) > proof_tol(epsilon(vector.dtype)), vector, 0)


def infeasibility(program: Program, y: Array, tol: Array) -> Array:
    """The relative change in A that makes `y'(Ax - b)` positive throughout the bounds.

    It is infinite if none does, or if a change of `tol` in the limits would mend the contradiction.
    """
    lower, upper = program.limits
    slopes, sizes = matmul(y, program.A), matmul(jnp.abs(y), jnp.abs(program.A))
    corner = pick(slopes > 0, lower, upper)
    # A slope that is mere error may not be charged against a loose bound.
    limited = jnp.isfinite(corner) & (jnp.abs(slopes) > proof_tol(epsilon(y.dtype)) * sizes)
    corner, b = pick(limited, corner, 0), pick(y != 0, program.b, 0)
    margin = matmul(slopes, corner) - matmul(y, b)
    terms = matmul(sizes, jnp.abs(corner)) + matmul(jnp.abs(y), jnp.abs(b))
    return _if_clear(largest(pick(limited, 0, ratio(slopes, sizes))), ratio(margin, terms) - tol)


def unboundedness(program: Program, ray: Array) -> Array:
    """The relative change in A and P that lets the objective fall for ever along `ray`. Infinite if none does.

    No bound may stand in the way of `ray`.
    """
    sizes, length = program.absolute(), jnp.abs(ray)
    rise = ratio(matmul(program.A, ray), matmul(sizes.A, length))
    rise = pick(program.is_equality, rise, pick(jnp.isfinite(program.b), jnp.maximum(rise, 0), 0))
    error = jnp.maximum(largest(rise), largest(ratio(program.curvature(ray), sizes.curvature(length))))
    return _if_clear(error, ratio(-matmul(program.q, ray), matmul(sizes.q, length)))


def _if_clear(error: Array, margin: Array) -> Array:
    return pick(margin > 4 * (error + epsilon(error.dtype)), error, jnp.inf)


def is_convex(P: Array, schedule: Schedule) -> Array:
    """Whether `P` is positive semidefinite, up to what rounding does to a product such as `X'X`."""
    diagonal, n = diagonal_of(P), len(P)
    shift = epsilon(P.dtype) ** 0.6 * (diagonal + 1e-3 * jnp.mean(diagonal)) + jnp.finfo(P.dtype).tiny
    root = inverse_cholesky(P + jnp.eye(n, dtype=P.dtype) * pick(diagonal < 0, 0, shift), schedule)
    return jnp.isfinite(root[-1, -1])
