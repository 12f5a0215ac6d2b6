"""Data sets: pytrees whose leaves share the first axis."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import UNCHECKED, PyTree, zeros_like
from jaxopt_lab.core.inputs import as_array, is_number_list
from jaxopt_lab.core.sharding import in_parts, joined, num_parts, of_owners


def as_arrays(name: str, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: as_array(name, leaf), tree, is_leaf=is_number_list)


def as_dataset(name: str, data: Any, hint: str = "") -> PyTree:
    """`data` with arrays for leaves. Integers stay integers, since they may be labels."""
    data = as_arrays(name, data)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
        raise ValueError(f"{name} must hold arrays that share a first axis of rows, but has shapes {shapes[:8]}.{hint}")
    return data


def is_stream(data: Any) -> bool:
    opaque = jax.tree_util.all_leaves([data]) and not hasattr(data, "__array__") and not hasattr(data, "todense")
    return opaque and not isinstance(data, str | bytes | range) and (callable(data) or isinstance(data, Iterable))


def chunks_of(stream: Any) -> Iterable[Any]:
    chunks = stream() if callable(stream) else stream
    if not isinstance(chunks, Iterable):
        raise TypeError(f"A function given as data must return an iterator over chunks, but returns {chunks!r}.")
    return chunks


def num_rows(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def slice_rows(data: PyTree, start: Any, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), data)


def rows_from(data: PyTree, start: Any, size: int) -> PyTree:
    """`slice_rows`, for data that may be split over a mesh. The compiler would gather them all to take a slice."""
    if num_parts(data, num_rows(data)) == 1:
        return slice_rows(data, start, size)
    return take_rows(data, jnp.minimum(start, num_rows(data) - size) + jnp.arange(size))


def take_rows(data: PyTree, index: Array) -> PyTree:
    """The rows at `index`, of which none repeats. On a mesh only these move, and they are split as the data are."""
    rows = num_rows(data)
    parts = num_parts(data, rows)
    if parts == 1:
        return jax.tree.map(lambda leaf: leaf.at[index].get(unique_indices=True, **UNCHECKED), data)
    owner, place = jnp.divmod(index, rows // parts)

    def take(leaf: Array) -> Array:
        taken = of_owners(leaf.at[:, place].get(**UNCHECKED), owner)
        if len(index) % parts:
            return taken
        # The compiler splits both sides of a choice alike.
        return lax.select(lax.optimization_barrier(np.True_), taken, joined(leaf[:, : len(index) // parts]))

    return jax.tree.map(take, in_parts(data, parts))


def add_trees(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, a, b)


def sum_over_batches(
    measure: Callable[[PyTree], PyTree], data: PyTree, size: int, read: Callable[..., PyTree] = rows_from
) -> PyTree:
    """The sum of `measure(batch)` over consecutive batches of `size` rows, the last of which may be short."""
    count, rest = divmod(num_rows(data), size)
    if num_rows(data) <= size:
        return measure(data)

    def add(total: PyTree, index: Array) -> tuple[PyTree, None]:
        return add_trees(total, measure(read(data, index * size, size))), None

    first = (
        measure(read(data, count * size, rest)) if rest else zeros_like(jax.eval_shape(measure, read(data, 0, size)))
    )
    return lax.scan(add, first, jnp.arange(count))[0]
