"""The forms that a linear map may take: a dense matrix, a sparse one, or a function."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree, pytree, static
from jaxopt_lab.core.inputs import as_float_tree, require_same_shapes
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.staging import Staged, stage
from jaxopt_lab.linear.sparse import SparseMatrix, as_matrix


@pytree
@dataclasses.dataclass(frozen=True)
class Operator:
    """A linear map on flat vectors."""

    source: Any
    layout: Layout = static()
    image: Layout | None = static(None)  # if it differs

    @property
    def is_matrix(self) -> bool:
        return not isinstance(self.source, Staged)

    @property
    def is_real_dense(self) -> bool:
        return self.is_matrix and not isinstance(self.source, SparseMatrix) and self.layout.dtypes[0].kind == "f"

    def in_working_dtype(self) -> Self:
        return dataclasses.replace(self, source=self.source.astype(self.layout.dtypes[0])) if self.is_matrix else self

    def __call__(self, vector: Array) -> Array:
        tree, source = self.layout.unflatten(vector), self.source
        if not self.is_matrix:
            image = source(tree)
        else:
            image = source @ tree if isinstance(source, SparseMatrix) else einsum("ij,j->i", source, tree)
        return (self.image or self.layout).flatten(image)


def is_function(name: str, value: Any) -> bool:
    if type(value).__module__.startswith("scipy.sparse.linalg"):
        raise TypeError(f"{name} is a SciPy LinearOperator, which JAX cannot trace. Pass a matrix or a JAX function.")
    return callable(value)


def read_b(A: Any, b: PyTree) -> PyTree:
    """Beside a matrix, a tuple of numbers is a vector and not a pytree."""
    return as_float_tree("b", list(b) if isinstance(b, tuple) and not callable(A) else b)


def read_like(like: PyTree) -> PyTree:
    if like is None:
        raise TypeError("A is a function, so pass an example of its argument as like.")
    return as_float_tree("like", like)


def as_square_matrix(name: str, matrix: Any) -> Any:
    matrix = as_matrix(name, matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(
            f"{name} must be a square matrix or a function, but has shape {matrix.shape}. Use jax.vmap for a batch."
        )
    return matrix


def require_rows(name: str, matrix: Any, b: PyTree) -> None:
    if getattr(b, "ndim", 0) not in (1, 2) or b.shape[0] != matrix.shape[0]:
        shapes = jax.tree.map(np.shape, b)
        raise ValueError(f"b must be an array of {matrix.shape[0]} rows to match {name}, but has shape {shapes}.")


def widened(b: Any, matrix: Any) -> Any:
    """`b` in the wider of its own dtype and that of a float matrix."""
    dtype = jax.dtypes.canonicalize_dtype(
        np.result_type(b.dtype, matrix.dtype if matrix.dtype.kind in "fc" else b.dtype)
    )
    return b if b.dtype == dtype else b.astype(dtype)


def as_function(name: str, function: Any, vector: PyTree, widen: bool = True) -> tuple[Staged, PyTree]:
    """The staged function, and the vector type that it works in: as with a matrix, the wider one wins."""
    staged = stage(function, vector)
    output = staged.program.output
    require_same_shapes(f"The output of {name}", output, "b", vector)
    wider = jax.tree.map(lambda v, y: jax.ShapeDtypeStruct(v.shape, np.result_type(v.dtype, y.dtype)), vector, output)
    if widen and Layout.of(wider) != Layout.of(vector):
        return stage(function, wider), wider
    return staged, vector
