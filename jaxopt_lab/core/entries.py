"""Reading the sparse matrices of SciPy, JAX and pandas."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_lab.core.inputs import as_float, is_traced


class Entries(NamedTuple):
    """The stored entries of a matrix, in its own order. A position may repeat. What is concrete is on the host."""

    rows: Any
    columns: Any
    values: Any
    shape: tuple[int, int]
    real: Any = True  # false for padding, which stands at (0, 0) with the value zero


def is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "todense") or _is_sparse_frame(matrix)


def read_entries(name: str, matrix: Any) -> Entries:
    if len(matrix.shape) != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must be a matrix that is not empty, but has shape {matrix.shape}.")
    if _is_sparse_frame(matrix):
        matrix = matrix.sparse.to_coo()
    if hasattr(matrix, "tocsr"):
        matrix = (matrix if hasattr(matrix, "tocoo") else matrix.tocsr()).tocoo(copy=False)
        return Entries(matrix.row, matrix.col, as_float(name, matrix.data), matrix.shape)
    if getattr(matrix, "n_sparse", 2) != 2:
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    rows, columns = _positions(matrix)
    # JAX pads with positions past the shape.
    inside = (rows < matrix.shape[0]) & (columns < matrix.shape[1])
    values = as_float(name, _on_host(matrix.data))
    xp: Any = jnp if is_traced(inside) or is_traced(values) else np
    return Entries(rows * inside, columns * inside, xp.where(inside, values, 0), matrix.shape, inside)


def _positions(matrix: Any) -> tuple[Any, Any]:
    """The rows and columns of a matrix from `jax.experimental.sparse`."""
    if hasattr(matrix, "row"):
        return _on_host(matrix.row), _on_host(matrix.col)
    indices = _on_host(matrix.indices)
    if not hasattr(matrix, "indptr"):
        return indices[:, 0], indices[:, 1]
    ends = _on_host(matrix.indptr)[1:]
    xp: Any = jnp if is_traced(ends) else np
    lines = xp.searchsorted(ends, xp.arange(len(indices)), side="right")
    return (indices, lines) if type(matrix).__name__ == "CSC" else (lines, indices)


def _is_sparse_frame(matrix: Any) -> bool:
    """One that leaves out another value than zero, as pandas does NaN by default, is read as dense."""
    if not hasattr(getattr(matrix, "sparse", None), "to_coo") or matrix.ndim != 2:
        return False
    return all(dtype.fill_value == 0 for dtype in matrix.dtypes)


def _on_host(array: Any) -> Any:
    return array if is_traced(array) else np.asarray(array)
