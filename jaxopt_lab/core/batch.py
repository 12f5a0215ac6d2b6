"""`jl.batch`: `jax.vmap` in bounded memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import PyTree, spread
from jaxopt_lab.core.inputs import as_array, is_number_list, require_count
from jaxopt_lab.core.schedule import current_schedule
from jaxopt_lab.core.sharding import explicit_mesh
from jaxopt_lab.core.staging import Fixed, Staged, byte_size, stage
from jaxopt_lab.core.tiles import even_split

T = TypeVar("T")
_MAPPED = object()


def batch(fn: Callable[..., T], in_axes: Any = 0, chunk_size: int | None = None) -> Callable[..., T]:
    """Map `fn` over a batch as `jax.vmap` does, a chunk at a time, in one compiled program.

    Loops in one chunk do not wait for the slowest problem of another, and temporary memory follows the
    chunk and not the batch.

    Args:
        fn: The function for one problem.
        in_axes: As in `jax.vmap`. Keyword arguments are mapped over axis 0.
        chunk_size: The most problems in a chunk. By default it follows from the size of one problem.

    Example:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> jl.batch(jl.cg, in_axes=(None, 0))(2 * jnp.eye(3), jnp.ones((100, 3)))
        Result(100 problems, 100 CONVERGED)
    """
    if chunk_size is not None:
        require_count("chunk_size", chunk_size, 1)

    @functools.wraps(fn)
    def batched(*args: Any, **kwargs: Any) -> T:
        inputs = jax.tree.map(_list_as_array, (args, kwargs), is_leaf=is_number_list)
        leaves, structure = jax.tree.flatten(inputs)
        axes = _leaf_axes(in_axes, inputs)
        arrays = [(as_array("A mapped argument", leaf), axis) for leaf, axis in zip(leaves, axes) if axis is not None]
        size = _batch_size(arrays)
        if explicit_mesh([array for array, _ in arrays]):
            return jax.vmap(fn, in_axes)(*inputs[0], **inputs[1])
        one = [jax.ShapeDtypeStruct(tuple(np.delete(a.shape, axis).tolist()), _dtype(a)) for a, axis in arrays]
        # An unmapped Python integer stays concrete, as under `vmap`, since it may fix a shape.
        shared = [Fixed(leaf) if type(leaf) is int else leaf for leaf in leaves]
        shared = [leaf if axis is None else _MAPPED for leaf, axis in zip(shared, axes)]
        staged = stage(_call, one, (fn, structure, tuple(shared)), precise=False)
        schedule = current_schedule()
        problem_bytes = byte_size(one) + staged.program.temporary_bytes
        limit = chunk_size or max(1, min(4 * schedule.max_tile, schedule.batch_bytes // max(problem_bytes, 1)))
        return _map_chunks(staged, [a for a, _ in arrays], tuple(axis for _, axis in arrays), *even_split(size, limit))

    return batched


def _list_as_array(leaf: Any) -> Any:
    return as_array("A list argument", leaf) if isinstance(leaf, list) else leaf


def _dtype(array: Any) -> Any:
    return array.dtype if isinstance(array, Array) else jax.dtypes.canonicalize_dtype(array.dtype)


def _call(mapped: list[Array], fn: Callable[..., T], structure: Any, shared: Sequence[Any]) -> T:
    rest = iter(mapped)
    leaves = [next(rest) if leaf is _MAPPED else leaf.value if isinstance(leaf, Fixed) else leaf for leaf in shared]
    args, kwargs = structure.unflatten(leaves)
    return fn(*args, **kwargs)


def _leaf_axes(in_axes: Any, inputs: tuple[tuple[Any, ...], dict[str, Any]]) -> list[int | None]:
    prefix = (tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0)
    try:
        return [axis for axis, _ in spread(prefix, inputs, lambda axis: axis is None)]
    except ValueError as error:
        raise ValueError(f"in_axes={in_axes} does not match the {len(inputs[0])} positional arguments.") from error


def _batch_size(arrays: list[tuple[Any, int]]) -> int:
    for array, axis in arrays:
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(f"in_axes maps axis {axis} of an argument with shape {array.shape}.")
    sizes = {array.shape[axis] for array, axis in arrays}
    if len(sizes) != 1:
        raise ValueError(
            f"in_axes must map at least one argument, and all to one size, but the sizes are {sorted(sizes)}."
        )
    return sizes.pop()


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _map_chunks(fn: Staged, arrays: list[Array], axes: tuple[int, ...], count: int, length: int) -> PyTree:
    arrays = [jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes)]
    if count == 1:
        return jax.vmap(fn)(arrays)
    size = len(arrays[0])

    def chunks(array: Array) -> Array:
        # Repeating the last problem avoids a second copy of the program for a short chunk.
        padding = jnp.broadcast_to(array[-1], (count * length - size, *array.shape[1:]))
        return jnp.concatenate([array, padding]).reshape(count, length, *array.shape[1:])

    outputs = lax.map(jax.vmap(fn), [chunks(array) for array in arrays])
    return jax.tree.map(lambda leaf: leaf.reshape(count * length, *leaf.shape[2:])[:size], outputs)
