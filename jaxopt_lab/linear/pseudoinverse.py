"""The pseudo-inverse of a dense matrix, and solves with it that are refined in extended precision."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import epsilon, is_finite, largest, pick, ratio
from jaxopt_lab.core.loop import Controls, Report, drive, first_failure
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import tiled, when
from jaxopt_lab.linear.dense import inverse_cholesky
from jaxopt_lab.linear.recurrence import power_of_two
from jaxopt_lab.linear.triangular import rank_cutoff

# A wider matrix is not searched for groups of columns that depend on each other.
_MAX_GROUPED = 1024


class Pseudoinverse(NamedTuple):
    """With `A diag(scale) = matrix`, the pseudo-inverse of `A'A` is near `diag(scale) left right' diag(scale)`."""

    matrix: Array
    scale: Array
    left: Array
    right: Array
    rank: Array

    @classmethod
    def of(cls, matrix: Array, schedule: Schedule) -> "Pseudoinverse":
        m, n = matrix.shape
        # Powers of two scale exactly.
        scale = 0.5 / power_of_two(largest(matrix))
        matrix = matrix * scale
        if m < n:
            return cls(matrix, scale, *tiled(_by_singular_values, 1)((matrix, scale)))
        gram = matmul(matrix.T, matrix)
        root = inverse_cholesky(gram, schedule).T
        # Where the normal equations keep most of the digits, refinement restores the rest.
        mild = jnp.max(jnp.sum(root * root, axis=1) * jnp.diagonal(gram)) < epsilon(gram.dtype) ** -0.5 / n**0.5
        hard = ~(mild & is_finite(root.ravel())) & is_finite(gram.ravel())
        easy = root, root, jnp.int32(n)

        # One problem at a time: each takes its own branch, and batched library calls can deadlock a CPU.
        def decompose(operands: Any) -> Any:
            return lax.cond(operands[0], lambda: _by_singular_values(operands[2]), lambda: operands[1])

        return cls(matrix, scale, *when(hard, lambda: tiled(decompose, 1)((hard, easy, (matrix, scale))), easy))

    def solve(self, b: Array, extra: Array | None, start: Array | None, controls: Controls) -> Result:
        """The least x with `A'A x = A'b + extra`. Each step solves for the error of the last."""
        eps, scale = epsilon(b.dtype), self.scale
        bits = (jnp.finfo(b.dtype).nmant - math.ceil(math.log2(max(self.matrix.shape)))) // 2
        coarse, fine = _split(self.matrix, 1.0, bits)
        unit = power_of_two(largest(b if extra is None else jnp.concatenate([b, extra * scale])))
        b, pull = b / unit, 0 if extra is None else extra * scale / unit

        def correction(slope: Array) -> Array:
            return matmul(self.left, matmul(slope, self.right))

        def trip(carry: tuple[Array, Array, Array, Array], _: Array) -> tuple[Any, Report]:
            y, step, last, steps = carry
            y = y + step
            residual = -_accurately(coarse, fine, y, -b, bits)
            step = correction(_accurately(coarse.T, fine.T, residual, pull, bits))
            size = largest(y) + largest(b)
            error = ratio(largest(step), size, jnp.sign(largest(step)))
            # Small coefficients go on converging after the large ones.
            each = largest(ratio(step, jnp.abs(y) + eps**0.5 * size, jnp.sign(step)))
            exhausted = (error >= 0.7 * last) & (last < jnp.inf)
            return (y, step, pick(steps > 0, error, jnp.inf), jnp.int32(1)), Report(
                x=y * scale * unit,
                value=0.5 * jnp.sum(jnp.square(residual * unit)),
                error=error,
                steps=steps,
                at_rest=jnp.array(True),
                verified=exhausted | (each <= controls.tol),
                exhausted=exhausted,
                failure=first_failure((~is_finite(step), Status.NONFINITE)),
            )

        y = jnp.zeros_like(scale)
        if start is not None:
            # What it holds of the null space would never leave.
            y = start / scale / unit
            y = pick(self.rank == len(y), y, correction(matmul(matmul(self.matrix, y), self.matrix)))
        carry, result = drive(
            trip,
            (y, jnp.zeros_like(y), jnp.full_like(unit, jnp.inf), jnp.int32(0)),
            controls.testing_each_trip(),
            y,
            unit,
        )
        return dataclasses.replace(result, x=carry[0] * scale * unit)


def _split(array: Array, bound: Any, bits: int) -> tuple[Array, Array]:
    """A part on a grid of `2 ** bits` steps up to `bound`, a power of two, and the rest."""
    coarse = jnp.floor(array * (2.0**bits / bound) + 0.5) * (bound / 2.0**bits)
    return coarse, array - coarse


def _accurately(coarse: Array, fine: Array, vector: Array, offset: Any, bits: int) -> Array:
    """`(coarse + fine) vector + offset`. The product of the coarse parts is exact, so cancellation costs little."""
    high, low = _split(vector, 2 * power_of_two(largest(vector)), bits)
    exact = lax.optimization_barrier(matmul(coarse, high) + offset)
    return exact + (matmul(coarse, low) + matmul(fine, vector))


def _by_singular_values(operands: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """The rank is judged on unit columns, and the norm is least in the columns' own units."""
    matrix, scale = operands
    m, n = matrix.shape
    core = jnp.linalg.qr(matrix, mode="r") if m > n else matrix
    norms = jnp.linalg.norm(core, axis=0)
    norms = pick(norms == 0, 1, norms)
    _, values, rows = jnp.linalg.svd(core / norms, full_matrices=False)
    cutoff = rank_cutoff(max(m, n), matrix.dtype) * values[0]
    kept = values > cutoff
    inverses, basis = ratio(1, pick(kept, values, 0)), pick(kept, rows.T, 0)
    rank = jnp.sum(kept, dtype=np.int32)

    def shortest() -> Array:
        units = scale / norms
        if n <= max(m, _MAX_GROUPED):
            units = _within_groups(units, basis, cutoff * jnp.max(inverses))
        return _shortest_lift(basis, jnp.max(units) / units, kept)

    lift = lax.cond(rank < n, shortest, lambda: basis)
    return lift * inverses / norms[:, None], basis * inverses / norms[:, None], rank


def _within_groups(units: Array, basis: Array, noise: Array) -> Array:
    """`units`, relative to the largest in each group of columns that depend on each other.

    The least norm trades only within a group. Between groups in far different units it would trade on rounding.
    """
    identity = jnp.eye(len(basis), dtype=bool)
    linked = identity | (jnp.abs(matmul(basis, basis.T)) > jnp.minimum(noise, 1e-3))

    def spread(tops: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.max(pick(linked, tops[0], 0), axis=1), tops[0]

    return units / lax.while_loop(lambda tops: jnp.any(tops[0] > tops[1]), spread, (units, 0 * units))[0]


def _shortest_lift(basis: Array, ease: Array, kept: Array) -> Array:
    """The matrix that maps c to the y with `basis' y = c` and the least `|y / ease|`."""
    # With its largest rows first, Householder's method is accurate in each row.
    order = jnp.argsort(-ease)
    orthogonal, upper = jnp.linalg.qr((basis * ease[:, None])[order])
    upper = upper + jnp.diag((~kept).astype(upper.dtype))
    lift = lax.linalg.triangular_solve(upper, orthogonal, transpose_a=True)
    return lift[jnp.argsort(order)] * ease[:, None]
