"""Data cut into chunks, so that no array ever has an entry for each row and each component."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import PyTree, pick, zeros_like
from jaxopt_lab.core.inputs import as_array, as_float, is_traced, known_nonfinite
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import even_split

_MIN_CHUNK_ROWS = 256
# A plain sum of this many chunks loses about a digit.
_MAX_PLAIN_SUM = 64


class Rows(NamedTuple):
    """Rows lie along the last axis, where arithmetic vectorizes best. Padding has zero weight."""

    x: Array  # (chunks, columns, rows)
    weights: Array  # (chunks, rows)


class Frame(NamedTuple):
    """Where the data lie, column by column."""

    centre: Array
    scale: Array  # the standard deviation, or 1 for a constant column
    constant: Array


def checked_data(data: Any, weights: Any) -> tuple[Any, Any]:
    """`data` as a matrix, and `weights` as a vector in its dtype or None."""
    data = as_float("data", data)
    if data.ndim not in (1, 2) or not data.size or data.dtype.kind == "c":
        raise ValueError(
            f"data must be real and not empty, of shape (n,) or (n, d), but is {data.dtype} of shape {data.shape}. "
            "Use jl.batch for many datasets."
        )
    data = data[:, None] if data.ndim == 1 else data
    if weights is not None:
        weights = as_array("weights", weights).astype(data.dtype)
        if weights.shape != data.shape[:1]:
            raise ValueError(f"weights must have shape {data.shape[:1]}, one for each row, but has {weights.shape}.")
    with jax.ensure_compile_time_eval():
        known = not is_traced(weights)
        if weights is not None and known and (known_nonfinite(weights) or weights.min() < 0 or weights.max() == 0):
            raise ValueError("weights must be finite, not negative and not all zero.")
        if known and known_nonfinite(data) and (weights is None or known_nonfinite(data[weights > 0])):
            raise ValueError(
                f"data holds NaN or infinity (as {data.dtype}). Drop those rows, or give them zero weight."
            )
    return data, weights


def chunk_rows(size: int, row_bytes: int, schedule: Schedule) -> int:
    limit = max(_MIN_CHUNK_ROWS, min(schedule.max_chunk_rows, schedule.chunk_bytes // row_bytes))
    count, length = even_split(size, limit)
    return length if count == 1 else -(-length // 16) * 16


def cut(data: Array, weights: Array | None, length: int) -> Rows:
    """Chunks of `length` rows. A row of zero weight becomes a copy of the heaviest, whatever it held."""
    if weights is None:
        weights, filler = jnp.ones(len(data), data.dtype), data[0]
    else:
        filler = data[jnp.argmax(weights)]
        data = pick((weights == 0)[:, None], filler, data)
        weights = pick(weights < 0, jnp.nan, weights)
    padding = -len(data) % length
    data = jnp.concatenate([data, jnp.broadcast_to(filler, (padding, len(filler)))])
    return Rows(data.reshape(-1, length, len(filler)).mT, jnp.pad(weights, (0, padding)).reshape(-1, length))


def map_chunks(function: Callable[..., PyTree], *chunked: Array) -> PyTree:
    if len(chunked[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*(array[0] for array in chunked)))
    return lax.map(lambda chunk: jax.checkpoint(function)(*chunk), chunked)


def sum_chunks(function: Callable[[Array, Array], PyTree], rows: Rows) -> PyTree:
    """The sum of `function(x, weights)` over the chunks. Derivatives recompute each chunk and store none."""
    if len(rows.x) == 1:
        return function(rows.x[0], rows.weights[0])
    function = jax.checkpoint(function, prevent_cse=False)
    zeros = zeros_like(jax.eval_shape(function, rows.x[0], rows.weights[0]))
    if len(rows.x) <= _MAX_PLAIN_SUM:
        return lax.scan(lambda total, chunk: (jax.tree.map(jnp.add, total, function(*chunk)), None), zeros, rows)[0]

    def add_compensated(carry: tuple[PyTree, PyTree], chunk: Rows) -> tuple[Any, None]:
        total, lost = carry
        term = jax.tree.map(jnp.add, function(*chunk), lost)
        new = jax.tree.map(jnp.add, total, term)
        return (new, jax.tree.map(lambda term, new, old: term - (new - old), term, new, total)), None

    return lax.scan(add_compensated, (zeros, zeros), rows)[0][0]


def origin_of(rows: Rows) -> Array:
    """An offset for each column that lies far from zero, and zero for the rest. Subtracting it is exact."""
    low, high = jnp.min(rows.x, axis=(0, 2)), jnp.max(rows.x, axis=(0, 2))
    return pick(high - low < jnp.abs(low) / 16, low, 0)


def frame_of(rows: Rows) -> Frame:
    shares = rows._replace(weights=rows.weights / jnp.sum(rows.weights))
    first = rows.x[0, :, 0]
    centre = first + sum_chunks(lambda x, w: jnp.sum((x - first[:, None]) * w, axis=1), shares)
    scale = jnp.sqrt(sum_chunks(lambda x, w: jnp.sum((x - centre[:, None]) ** 2 * w, axis=1), shares))
    return Frame(centre, pick(scale == 0, 1, scale), scale == 0)


def rows_at(rows: Rows, mass: Array, quantiles: Array) -> Array:
    """The rows, as columns, at `quantiles` of the cumulative `mass`. Rows without mass never affect the choice."""

    def locate(mass: Array, target: Array) -> tuple[Array, Array]:
        ends = jnp.cumsum(mass)
        index = jnp.argmax((mass > 0) & (ends >= jnp.minimum(target, jnp.max(pick(mass > 0, ends, 0)))))
        return index, target - (ends - mass)[index]

    totals = jnp.sum(mass, axis=1)

    def row(quantile: Array) -> Array:
        if len(mass) == 1:
            return rows.x[0, :, locate(mass[0], quantile * totals[0])[0]]
        chunk, rest = locate(totals, quantile * jnp.sum(totals))
        return rows.x[chunk, :, locate(mass[chunk], rest)[0]]

    return jax.vmap(row, out_axes=1)(quantiles)
