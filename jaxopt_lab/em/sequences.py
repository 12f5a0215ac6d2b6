"""Sequences as users hold them, laid end to end in lanes of one length."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_lab.core.inputs import as_array, as_float, as_real, is_traced
from jaxopt_lab.em.data import Data, as_rows, checked_data, checked_weights, coarse

# Turns an array with an entry for each row of the lanes into the form that the sequences came in.
Restore = Callable[[Any], Any]


def read_sequences(data: Any, weights: Any, lengths: Any, missing: bool) -> tuple[Data, Restore]:
    if lengths is None and _is_list_of_sequences(data):
        return _from_list(data, weights, missing)
    x = as_float("data", data)
    if lengths is not None:
        lengths = _checked_lengths(lengths)
    if lengths is None and x.ndim != 3:
        return _from_padded(as_rows(x)[None], weights, None, missing)[0], lambda flat: flat
    if x.ndim == 3 or (x.ndim == 2 and len(lengths) == len(x)):
        return _from_padded(x.reshape(*x.shape[:2], x.shape[2] if x.ndim == 3 else 1), weights, lengths, missing)
    if is_traced(lengths) or x.ndim not in (1, 2) or lengths.sum() != len(x):
        raise ValueError(
            "lengths must have one entry for each sequence of data (sequences, time, d), "
            f"or be concrete and add up to the rows of data (n, d). But data has shape {x.shape}."
        )
    packed, rows = _packed(as_rows(x), weights, lengths, missing)
    return packed, lambda flat: flat[rows]


def _is_list_of_sequences(data: Any) -> bool:
    if not isinstance(data, list | tuple) or not data or not as_array("data", data[0]).ndim:
        return False
    if all(isinstance(item, list | tuple) for item in data) and len(set(map(len, data))) == 1:
        shape = as_array("data", data[0]).shape
        if len(shape) == 1 and shape[0] > 1 and len(data) > 1:
            raise ValueError(
                f"data could be {len(data)} sequences of {shape[0]} steps, or one with {shape[0]} columns. "
                "Pass a list of arrays for the first, or one array for the second."
            )
        return shape != (1,)
    return True


def _checked_lengths(lengths: Any) -> Any:
    lengths = as_real("lengths", lengths)
    if lengths.ndim != 1 or (not is_traced(lengths) and not np.all(np.asarray(lengths) % 1 == 0)):
        raise ValueError(f"lengths must be a vector of whole numbers, but is {lengths}.")
    if not is_traced(lengths) and np.any(np.asarray(lengths) < 0):
        raise ValueError(f"lengths must be zero or more, but is {lengths}.")
    return lengths if is_traced(lengths) else np.asarray(lengths, int)


def _from_padded(x: Any, weights: Any, lengths: Any, missing: bool) -> tuple[Data, Restore]:
    count, time, d = x.shape
    flat = as_rows(x.reshape(count * time, d))
    weights = checked_weights(weights, count, x.dtype, "sequence")
    xp: Any = jnp if is_traced(weights) or is_traced(lengths) else np
    if lengths is not None:
        if len(lengths) != count or (not is_traced(lengths) and lengths.max() > time):
            raise ValueError(f"lengths must be {count} numbers of at most {time}, but is {lengths}.")
        weights = xp.where((lengths < 0) | (lengths > time), np.nan, 1 if weights is None else weights)
        weights = (weights[:, None] * (np.arange(time) < lengths[:, None])).astype(x.dtype).ravel()
    elif weights is not None:
        weights = xp.repeat(xp.asarray(weights), time)
    data = dataclasses.replace(checked_data(flat, weights, missing), lane=time)
    return data, lambda flat: flat.reshape(count, time, *flat.shape[1:])


def _from_list(data: Any, weights: Any, missing: bool) -> tuple[Data, Restore]:
    parts = [as_array("Each sequence in data", part) for part in data]
    shapes = {part.shape[1:] or (1,) for part in parts if part.ndim == 0 or len(part)}
    if len(shapes) != 1 or any(part.ndim not in (1, 2) for part in parts):
        raise ValueError(
            f"The sequences in data must be (time,) or (time, d) for one d, but rows have shapes {shapes}."
        )
    xp: Any = jnp if any(map(is_traced, parts)) else np
    x = as_rows(xp.concatenate([xp.reshape(xp.asarray(part), (len(part), *next(iter(shapes)))) for part in parts]))
    lengths = np.array([len(part) for part in parts])
    packed, rows = _packed(x, weights, lengths, missing)

    def restore(flat: Any) -> list[Any]:
        # Slicing on the device would compile a program for each length.
        joined, ends = (flat if is_traced(flat) else np.asarray(flat))[rows], np.cumsum(lengths)
        return [joined[end - length : end] for end, length in zip(ends, lengths)]

    return packed, restore


def _packed(x: Any, weights: Any, lengths: np.ndarray, missing: bool) -> tuple[Data, np.ndarray]:
    """Joined sequences in their order, with none across two lanes, and where each row of `x` went."""
    longest = int(lengths.max())
    lane = longest if longest == lengths.min() else coarse(min(2 * longest, len(x)))
    firsts, end = np.empty_like(lengths), 0
    for i, length in enumerate(lengths.tolist()):
        firsts[i] = end = end + (-end % lane if end % lane + length > lane else 0)
        end += length
    size = end + -end % lane
    rows = np.arange(len(x)) + np.repeat(firsts - np.cumsum(lengths) + lengths, lengths)
    source, owner, starts = np.zeros(size, int), np.zeros(size, int), np.zeros(size, bool)
    source[rows], owner[rows] = np.arange(len(x)), np.repeat(np.arange(len(lengths)), lengths)
    starts[firsts[lengths > 0]] = True
    real = np.isin(np.arange(size), rows, kind="table").astype(x.dtype)
    weights = checked_weights(weights, len(lengths), x.dtype, "sequence")
    x, weights = (array if array is None or is_traced(array) else np.asarray(array) for array in (x, weights))
    data = checked_data(x[source], real if weights is None else weights[owner] * real, missing)
    return dataclasses.replace(data, starts=starts, lane=lane), rows
