"""The nonzeros of a matrix of counts, in runs that share a row, and products with them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import UNCHECKED, pick
from jaxopt_lab.core.entries import is_sparse, read_entries
from jaxopt_lab.core.inputs import as_float, as_real, is_traced
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import even_split
from jaxopt_lab.em.data import Data, checked_weights, coarse
from jaxopt_lab.em.rows import Rows

_LONGEST_RUN = 16


def read_cells(matrix: Any, weights: Any) -> Data:
    """Each cell (y, x) becomes a row of data that weighs its count. Every `lane` of them have one y."""
    matrix = matrix if is_sparse(matrix) else as_float("data", as_real("data", matrix))
    shape = matrix.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"data must be a matrix of counts that is not empty, but has shape {shape}.")
    cells, counts, run = _nonzeros(matrix)
    weights = checked_weights(weights, shape[0], counts.dtype)
    if weights is not None:
        xp: Any = jnp if any(map(is_traced, (weights, cells, counts))) else np
        weights = xp.asarray(weights)[cells[:, 0]]
        counts = xp.where(weights == 0, 0, counts) * weights
    if not is_traced(counts) and not np.all(np.isfinite(counts) & (counts >= 0)):
        raise ValueError("data must hold counts that are zero or more, with no NaN or infinity.")
    return Data(cells, counts, lane=run, table=shape)


def _nonzeros(matrix: Any) -> tuple[Any, Any, int]:
    """The cells (n, 2) that may hold a count, the counts, and the length of a run."""
    if is_sparse(matrix):
        rows, columns, counts, *_ = read_entries("data", matrix)
        counts = as_real("data", counts)
        if any(map(is_traced, (rows, columns, counts))):
            return jnp.stack([rows, columns], axis=1).astype(np.int32), counts, 1
        order = np.argsort(rows, kind="stable") if np.any(rows[1:] < rows[:-1]) else slice(None)
        return _in_runs(rows[order], columns[order], counts[order])
    if is_traced(matrix):
        return np.indices(matrix.shape, np.int32).reshape(2, -1).T, matrix.ravel(), matrix.shape[1]
    rows, columns = np.nonzero(np.asarray(matrix))
    return _in_runs(rows, columns, np.asarray(matrix)[rows, columns])


def _in_runs(rows: np.ndarray, columns: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Cells sorted by row, with each row padded to whole runs. A run is at most a quarter of an average row."""
    lengths = np.bincount(rows, minlength=1)
    run = min(_LONGEST_RUN, 1 << max(0, (len(rows) // max(1, int(np.count_nonzero(lengths)))).bit_length() - 3))
    padding = -lengths % run
    places = np.arange(len(rows)) + np.repeat(np.cumsum(padding) - padding, lengths)
    used = int(len(rows) + padding.sum())
    # Matrices with about as many nonzeros share a compiled program.
    size = run * coarse(max(1, used // run), bits=5)
    cells, padded = np.zeros((size, 2), np.int32), np.zeros(size, counts.dtype)
    cells[:used, 0] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths + padding)
    cells[places, 1], padded[places] = columns, counts
    return cells, padded, run


def cut_cells(data: Data, k: int, schedule: Schedule) -> tuple[Rows, Array]:
    """The columns and counts (chunks, runs, run), and the row of each run."""
    limit = max(1, schedule.chunk_bytes // (2 * k * data.dtype.itemsize * data.lane))
    count, runs = even_split(len(data.x) // data.lane, limit)
    rows, columns, counts = (
        jnp.pad(flat, (0, count * runs * data.lane - len(flat))).reshape(count, runs, data.lane)
        for flat in (data.x[:, 0], data.x[:, 1], pick(data.weights < 0, jnp.nan, data.weights))
    )
    return Rows(columns, counts), rows[:, :, 0]


def products(
    cells: Rows, rows: Array, by_row: Array, by_column: Array, entries: Callable[[Array, Array], tuple[Array, Any]]
) -> tuple[Array, Array, Array]:
    """`M by_column`, `M' by_row` and a sum, for a matrix M with these cells.

    `entries` takes the counts and the same cells of `by_row by_column'`, and gives those of M and the terms of the sum.
    """

    @jax.checkpoint
    def add_chunk(sums: tuple[Array, Array], chunk: tuple[Rows, Array]) -> tuple[tuple[Array, Array], Array]:
        (columns, counts), rows = chunk
        left, right = by_row.at[rows].get(**UNCHECKED), by_column.at[columns].get(**UNCHECKED)
        values, terms = entries(counts, einsum("sk,swk->sw", left, right))
        return (
            sums[0].at[rows].add(einsum("sw,swk->sk", values, right), **UNCHECKED),
            sums[1].at[columns].add(values[:, :, None] * left[:, None], **UNCHECKED),
        ), jnp.sum(terms)

    (down, across), terms = lax.scan(add_chunk, (jnp.zeros_like(by_row), jnp.zeros_like(by_column)), (cells, rows))
    return down, across, jnp.sum(terms)
