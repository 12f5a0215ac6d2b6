"""The kernels of a support vector machine, and the products with a kernel matrix that may be too large to store."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import UNCHECKED, epsilon, pytree, static
from jaxopt_lab.core.precision import einsum, matmul
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.staging import Staged
from jaxopt_lab.core.tiles import batch_maximum

NAMES = ("linear", "poly", "rbf", "precomputed")


@pytree
@dataclasses.dataclass(frozen=True)
class Kernel:
    """Rows are taken about `centre`, where that changes no decision and spares cancellation."""

    centre: Any
    gamma: Any
    coef0: Any
    function: Staged | None  # of a pair of rows
    name: str = static()
    degree: int = static()

    def __call__(self, left: Array, right: Array) -> Array:
        """The matrix between two sets of rows."""
        if self.function is not None:
            pairs = jax.vmap(jax.vmap(lambda a, b: self.function((a, b)), (None, 0)), (0, None))  # type: ignore[misc]
            return pairs(left, right).astype(left.dtype)
        if self.name == "precomputed":
            return left
        a, b = left - self.centre, right - self.centre
        if self.name != "rbf":
            products = einsum("id,jd->ij", a, b)
            return products if self.name == "linear" else (self.gamma * products + self.coef0) ** self.degree
        squares = jnp.sum(a * a, axis=1), jnp.sum(b * b, axis=1)

        def expanded() -> Array:
            return jnp.exp(-self.gamma * (squares[0][:, None] + squares[1] - 2 * einsum("id,jd->ij", a, b)))

        def direct() -> Array:
            def add(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
                return total + (columns[0][:, None] - columns[1]) ** 2, None

            return jnp.exp(-self.gamma * lax.scan(add, jnp.zeros((len(a), len(b)), a.dtype), (left.T, right.T))[0])

        # The expanded square cancels for rows that lie many widths from the centre.
        far = self.gamma * jnp.minimum(*map(jnp.max, squares)) > epsilon(a.dtype) ** -0.25
        return lax.cond(batch_maximum(far), direct, expanded)

    def apply(self, left: Array, right: Array, weights: Array, schedule: Schedule) -> Array:
        """`self(left, right) @ weights`, in bounded memory."""
        if self.name == "linear":
            return matmul(left - self.centre, matmul((right - self.centre).T, weights))
        cell = left.dtype.itemsize if self.function is None else max(self.function.program.temporary_bytes, 8)
        rows = max(1, schedule.chunk_bytes // (cell * len(right)))
        if self.name == "precomputed" or rows >= len(left):
            return matmul(self(left, right), weights)
        padded = jnp.pad(left, ((0, -len(left) % rows), (0, 0)), mode="edge").reshape(-1, rows, left.shape[1])
        chunks = lax.map(jax.checkpoint(lambda chunk: matmul(self(chunk, right), weights)), padded)
        return chunks.reshape(-1, *weights.shape[1:])[: len(left)]


@pytree
@dataclasses.dataclass(frozen=True)
class Gram:
    """The kernel matrix of the training rows. Unless it is `stored`, its entries are computed as they are needed."""

    kernel: Kernel
    rows: Array
    stored: Array | None = None

    def kept(self, schedule: Schedule) -> Self:
        """Stored, if it is small."""
        kernel, rows = self.kernel, self.rows
        cell = rows.dtype.itemsize if kernel.function is None else max(kernel.function.program.temporary_bytes, 8)
        small = kernel.name != "linear" and len(rows) ** 2 * cell <= 2 * schedule.batch_bytes
        return dataclasses.replace(self, stored=kernel(rows, rows)) if small or kernel.name == "precomputed" else self

    def times(self, vector: Array, schedule: Schedule) -> Array:
        if self.stored is not None:
            return matmul(self.stored, vector)
        return self.kernel.apply(self.rows, self.rows, vector, schedule)

    def block(self, chosen: Array) -> Array:
        if self.stored is not None:
            return self.stored.at[chosen[:, None], chosen].get(**UNCHECKED)
        rows = self.rows.at[chosen].get(**UNCHECKED)
        return self.kernel(rows, rows)

    def columns_times(self, chosen: Array, vector: Array, schedule: Schedule) -> Array:
        if self.stored is not None:
            return matmul(vector, self.stored.at[chosen].get(**UNCHECKED))
        return self.kernel.apply(self.rows, self.rows.at[chosen].get(**UNCHECKED), vector, schedule)
