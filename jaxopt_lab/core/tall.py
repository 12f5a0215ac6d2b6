"""Sharing `vector @ matrix` among a CPU's cores, where the matrix is tall.

XLA gives that product one core. It is the costliest operation in the gradient of any linear model on many rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.products import with_products
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.staging import byte_size
from jaxopt_lab.core.tiles import axes_of, with_batching

_BLOCKS = 16
# Rows for each column. A wider matrix gains nothing.
_TALL = 32


def with_shared_products(f: Callable[[PyTree], PyTree], x: PyTree, schedule: Schedule) -> PyTree:
    """`f(x)`, with its tall products shared. It has no reverse-mode derivative."""
    return with_products(functools.partial(_shared, schedule), f, x)


def _shared(schedule: Schedule, equation: Any) -> Any:
    if equation.params["dimension_numbers"] != (((0,), (0,)), ((), ())):
        return equation
    operands = sorted(equation.invars, key=lambda var: var.aval.ndim)
    vector, matrix = (var.aval for var in operands)
    plain = {vector.dtype, matrix.dtype} == {equation.outvars[0].aval.dtype} and vector.dtype.kind == "f"
    tall = (vector.ndim, matrix.ndim) == (1, 2) and matrix.shape[0] >= _TALL * matrix.shape[1]
    if not (plain and tall and byte_size(matrix) >= schedule.min_shared_product_bytes):
        return equation
    (call,) = jax.make_jaxpr(_product)(vector, matrix).eqns
    return call.replace(invars=operands, outvars=equation.outvars)


@jax.jit
def _product(vector: Array, matrix: Array) -> Array:
    # A batch of vectors makes a product of matrices, which is shared already.
    def batched(size: int, mapped: Any, operands: Any) -> Array:
        return jax.vmap(matmul, axes_of(mapped))(*operands)

    return with_batching(_in_blocks, batched)((vector, matrix))


def _in_blocks(operands: tuple[Array, Array]) -> Array:
    """Adding up blocks of rows is an elementwise operation, which XLA does share."""
    vector, matrix = operands
    size = len(vector) // _BLOCKS
    end = size * _BLOCKS
    blocks = (vector[start : start + size, None] * matrix[start : start + size] for start in range(0, end, size))
    return matmul(jnp.ones(size, vector.dtype), functools.reduce(lax.add, blocks)) + matmul(vector[end:], matrix[end:])
