"""Laying out one linear system, or a batch of them, for speed."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import Layout, static
from jaxopt_lab.core.implicit import Linear
from jaxopt_lab.core.kernel import as_one_kernel
from jaxopt_lab.core.loop import Controls
from jaxopt_lab.core.precision import einsum, matmul
from jaxopt_lab.core.result import Result
from jaxopt_lab.core.staging import Staged
from jaxopt_lab.core.tiles import (
    axes_of,
    even_split,
    map_tiles,
    mapped_bytes,
    run_tiled,
    tile_size,
    with_batching,
)
from jaxopt_lab.linear.recurrence import CGState, conjugate_gradient

# The vectors that one system keeps alive during a step.
_VECTORS = 6
# Fewer right-hand sides than this would not pay for reading a large shared matrix.
_MIN_SHARED_TILE = 128
# A CPU's matrix-vector product takes this many columns at once, and any left over one by one.
_COLUMN_BLOCK = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operator:
    """A linear map on flat vectors: a matrix, or a function of pytrees."""

    source: Any
    layout: Layout = static()

    @property
    def is_real_matrix(self) -> bool:
        return not isinstance(self.source, Staged) and self.layout.dtypes[0].kind == "f"

    def __call__(self, vector: Array) -> Array:
        tree = self.layout.unflatten(vector)
        image = self.source(tree) if isinstance(self.source, Staged) else einsum("ij,j->i", self.source, tree)
        return self.layout.flatten(image)


class System(NamedTuple):
    operator: Operator
    b: Array
    preconditioner: Operator | None
    controls: Controls
    start: CGState | None = None


def solve_system(system: System) -> Result:
    """Run CG, in a way that `jax.vmap` turns into the fastest layout for the batch."""
    return with_batching(as_one_kernel(_solve, system, system.controls.schedule) or _solve, _solve_batch)(system)


@jax.jit
def _solve(system: System) -> Result:
    product: Linear = system.operator
    n, padding = len(system.b), -len(system.b) % _COLUMN_BLOCK
    if (
        system.operator.is_real_matrix
        and 0 < padding < _COLUMN_BLOCK // 2
        and n < system.controls.schedule.max_padded_size
    ):
        matrix = jnp.pad(system.operator.source, ((0, 0), (0, padding)))

        def product(vector: Array) -> Array:
            return einsum("ij,j->i", matrix, jnp.pad(vector, (0, padding)))

    return conjugate_gradient(product, system.b, system.start, system.preconditioner, system.controls)


def _solve_batch(size: int, mapped: System, system: System) -> Result:
    controls, schedule = system.controls, system.controls.schedule
    n = system.operator.layout.size
    operators = (system.operator, system.preconditioner)
    own_bytes = mapped_bytes((mapped.operator, mapped.preconditioner), operators) // max(size, 1)
    tile = tile_size(own_bytes + _VECTORS * n * system.b.dtype.itemsize, schedule)
    if not own_bytes:
        tile = max(tile, _MIN_SHARED_TILE)
    matrices = all(operator is None or operator.is_real_matrix for operator in operators)
    interleaved = n <= schedule.max_interleaved_size

    if matrices and (interleaved or not own_bytes) and size > 1 and not controls.history_length:
        tile = min(schedule.interleaved_tile, size) if interleaved else even_split(size, tile)[1]
        side_by_side = functools.partial(_solve_side_by_side, tile, interleaved, mapped)
        return map_tiles(lambda system: run_tiled(side_by_side, system, 1, schedule), tile, size, mapped, system)
    return jax.vmap(lambda system: run_tiled(_solve, system, tile, schedule), (axes_of(mapped),))(system)


def _solve_side_by_side(count: int, interleaved: bool, mapped: System, system: System) -> Result:
    """Solve dense systems with the batch on the last axis, where one instruction serves several of them."""
    system = jax.tree.map(lambda m, leaf: jnp.moveaxis(leaf, 0, -1) if m else leaf, mapped, system)
    b, start = jax.tree.map(
        lambda m, leaf: leaf if m else jnp.broadcast_to(leaf[..., None], (*leaf.shape, count)),
        (mapped.b, mapped.start),
        (system.b, system.start),
    )
    multiply = _multiply_interleaved if interleaved else matmul
    preconditioner = system.preconditioner and functools.partial(multiply, system.preconditioner.source)
    product = functools.partial(multiply, system.operator.source)
    result = conjugate_gradient(product, b, start, preconditioner, system.controls)
    return jax.tree.map(lambda leaf: leaf.T, result)


def _multiply_interleaved(matrix: Array, vectors: Array) -> Array:
    # Written out, the sum fuses into one vectorized loop. A reduction is several times slower.
    matrix = jnp.atleast_3d(matrix)
    return functools.reduce(jnp.add, (matrix[:, j] * vectors[j] for j in range(len(vectors))))
