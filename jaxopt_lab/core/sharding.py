"""Arrays whose sharding is part of their type, as it is on a mesh with explicit axes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

T = TypeVar("T")


def explicit_mesh(tree: Any) -> Any:
    """The mesh that some leaf is explicitly split over, or None. Such a leaf cannot be cut into tiles."""
    shardings = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(tree))
    return next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)


def placed_by_compiler(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, free to reshape explicitly sharded arguments. Its outputs are then replicated."""

    @functools.wraps(function)
    def placed(*args: Any, **static: Any) -> T:
        mesh = explicit_mesh(args)
        bound = functools.partial(function, **static)
        if mesh is None:
            return bound(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(bound, out_sharding=NamedSharding(mesh, PartitionSpec()))(*args)

    return placed


def gathered(batched: Callable[[Any], T], mapped: Any, operands: Any) -> T:
    """`batched(operands)` on a whole copy of an explicitly split batch, with the outputs split as it was."""
    arrays = [leaf for is_mapped, leaf in zip(jax.tree.leaves(mapped), jax.tree.leaves(operands)) if is_mapped]
    mesh = explicit_mesh(arrays)
    if mesh is None:
        return batched(operands)
    whole, split = (NamedSharding(mesh, PartitionSpec(axis)) for axis in (None, jax.typeof(arrays[0]).sharding.spec[0]))
    outputs = batched(jax.tree.map(lambda m, leaf: jax.sharding.reshard(leaf, whole) if m else leaf, mapped, operands))
    return jax.sharding.reshard(outputs, split)
