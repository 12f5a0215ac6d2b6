"""Work that is spread over a mesh of devices.

The type of a traced array names its mesh. If the mesh's axes are explicit, it also says how the array is split, and
otherwise only the compiler knows. So rows are cut in as many *parts* as the mesh could hold, and each part is worked
on alike. However the rows lie, no part then spans two devices, and only what is summed over the parts has to move.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_lab.core.arrays import PyTree

T = TypeVar("T")
_FEW_NUMBERS = 256


def mesh_of(tree: PyTree) -> Any:
    """The mesh that some leaf may be split over, or None. Within a `shard_map`, its axes do not count."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if _size(mesh, mesh.auto_axes + mesh.explicit_axes) > 1), None)


def explicitly_split(tree: PyTree) -> list[Any]:
    """The types of the leaves that say that they are split."""
    return [kind for kind in map(jax.typeof, jax.tree.leaves(tree)) if any(kind.sharding.spec)]


def is_on_one_device() -> bool:
    """Whether the program being traced is sure to need no collective."""
    return jax.device_count() == 1 or jax.sharding.get_abstract_mesh().are_all_axes_manual


class Split(NamedTuple):
    """The axes of a mesh that divide the first axis of some arrays."""

    mesh: Any
    axes: tuple[Any, ...]

    @property
    def parts(self) -> int:
        return _size(self.mesh, self.axes)

    def can_copy(self, shared: list[Any], mapped: list[Any]) -> bool:
        """Whether each device can hold what the problems share, which may be split as well."""
        kinds = [jax.typeof(leaf) for leaf in shared if mesh_of(leaf)]
        if self.mesh.are_all_axes_explicit:
            return not any(set(_axes_in(kind.sharding.spec)) & set(self.axes) for kind in kinds)
        return _numbers(kinds) <= max(_FEW_NUMBERS, _numbers(mapped) // self.parts)

    def separately(self, function: Callable[[PyTree], T], mapped: PyTree, operands: PyTree) -> T:
        """`function` on each device, for its share of the `mapped` leaves. The outputs are joined along axis 0."""
        split = PartitionSpec(self.axes)
        specs = jax.tree.map(lambda is_mapped: split if is_mapped else PartitionSpec(), mapped)
        if set(self.axes) <= set(self.mesh.explicit_axes):
            operands = jax.tree.map(
                lambda is_mapped, leaf: jax.reshard(leaf, self._placing(leaf, is_mapped, self.axes)), mapped, operands
            )
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=(specs,), out_specs=split, axis_names=set(self.axes), check_vma=False
        )(operands)

    def sealed(self, function: Callable[[PyTree], T], mapped: PyTree, operands: PyTree) -> Callable[[PyTree], T]:
        """`function` for `separately`, where the axes are explicit and it holds a program traced for the whole mesh.

        Such a program cannot be traced again for one device. So it is traced out here, and called as one operation.
        """

        def share(is_mapped: bool, leaf: Array) -> jax.ShapeDtypeStruct:
            kind = jax.typeof(leaf)
            shape = (kind.shape[0] // self.parts, *kind.shape[1:]) if is_mapped else kind.shape
            sharding = self._placing(leaf, is_mapped, None)
            return jax.ShapeDtypeStruct(shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)

        closed, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(jax.tree.map(share, mapped, operands))
        (call,) = closed.eqns
        return lambda operands: jax.tree.unflatten(
            jax.tree.structure(shapes), call.primitive.bind(*jax.tree.leaves(operands), **call.params)
        )

    def _placing(self, leaf: Array, is_mapped: bool, first: Any) -> NamedSharding:
        spec = [None if set(_axes_in([entry])) & set(self.axes) else entry for entry in jax.typeof(leaf).sharding.spec]
        return NamedSharding(self.mesh, PartitionSpec(*([first, *spec[1:]] if is_mapped else spec)))


def split_of(arrays: list[Any], size: int) -> Split | None:
    """How an axis 0 of this size is split, or could be. None if it lies whole on each device."""
    mesh = mesh_of(arrays)
    if mesh is None:
        return None
    axes = next(filter(None, map(_first_axes, arrays)), ())
    if not axes and any(isinstance(array, jax.core.Tracer) for array in arrays):
        for axis in mesh.auto_axes:
            axes += (axis,) * (size % _size(mesh, (*axes, axis)) == 0)
    return Split(mesh, axes) if size and _size(mesh, axes) > 1 else None


def num_parts(tree: PyTree, size: int) -> int:
    """Into how many parts to cut an axis 0 of this size."""
    mesh = mesh_of(tree)
    return math.gcd(size, _size(mesh, mesh.auto_axes)) if mesh else 1


def in_parts(tree: PyTree, parts: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(parts, len(leaf) // parts, *leaf.shape[1:]), tree)


def joined(tree: PyTree) -> PyTree:
    """The inverse of `in_parts`."""
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), tree)


def map_parts(function: Callable[..., T], parts: int, *trees: PyTree) -> T:
    """`function` on each part of `trees`, with the outputs joined along axis 0."""
    return function(*trees) if parts == 1 else joined(jax.vmap(function)(*in_parts(trees, parts)))


def sum_parts(function: Callable[..., T], parts: int, *trees: PyTree) -> T:
    if parts == 1:
        return function(*trees)
    return jax.tree.map(lambda leaf: leaf.sum(0, leaf.dtype), jax.vmap(function)(*in_parts(trees, parts)))


def whole_beside(other: Array, array: Array) -> Array:
    """`array`, which the compiler may not split over the mesh of `other`."""
    mesh = mesh_of(other)
    if mesh is None or not mesh.are_all_axes_auto:
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))


def on_one_mesh(carry: T) -> T:
    """A loop's `carry`, with its constants on the explicit mesh. `jax.vmap` cannot split those that are on none."""
    mesh = mesh_of(carry) or jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return carry
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda leaf: leaf if mesh_of(leaf) else jax.reshard(leaf, whole), carry)


def placed_by_compiler(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, free to reshape arguments that are explicitly split.

    An output is split as an argument of its shape is, or of its length. Any other is whole on each device.
    """

    @functools.wraps(function)
    def placed(*args: Any, **named: Any) -> T:
        leaves, structure = jax.tree.flatten(args)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Array)}
        split, mesh = explicitly_split(arrays), mesh_of(arrays)
        if mesh is None or not mesh.explicit_axes:
            return function(*args, **named)
        if not split:
            # Without a context, new arrays would lie on no mesh, and some operations refuse to mix the two kinds.
            with jax.sharding.use_abstract_mesh(mesh):
                return function(*args, **named)

        @jax.jit  # so that it is traced once
        def of_arrays(arrays: dict[int, Array]) -> T:
            return function(
                *jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]), **named
            )

        def sharding_of(output: Array) -> NamedSharding:
            specs = [kind.sharding.spec for kind in split if kind.shape == output.shape]
            specs += [tuple(kind.sharding.spec)[:1] for kind in split if kind.shape[:1] == output.shape[:1]]
            return NamedSharding(mesh, PartitionSpec(*(specs[0] if specs else ())))

        with jax.sharding.use_abstract_mesh(mesh):
            whole = jax.sharding.auto_axes(of_arrays, out_sharding=NamedSharding(mesh, PartitionSpec()))
            shardings = jax.tree.map(sharding_of, jax.eval_shape(whole, arrays))
            return jax.sharding.auto_axes(of_arrays, out_sharding=shardings)(arrays)

    return placed


def placed_as_traced(function: Callable[..., T], kinds: list[Any], mesh: Any) -> Callable[..., T]:
    """`function`, which was traced under `mesh` for these types, fit to be called within `placed_by_compiler`."""
    meshes = [mesh, *(kind.sharding.mesh for kind in kinds)]
    if not (jax.sharding.get_abstract_mesh().are_all_axes_auto and any(mesh.explicit_axes for mesh in meshes)):
        return function
    return jax.sharding.explicit_axes(function, in_sharding=tuple(kind.sharding.spec for kind in kinds))


def _size(mesh: Any, axes: tuple[Any, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _first_axes(array: Any) -> tuple[Any, ...]:
    """The axes that are known to split axis 0."""
    sharding = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return _axes_in(tuple(getattr(sharding, "spec", ()))[:1])


def _axes_in(spec: Any) -> tuple[Any, ...]:
    return tuple(jax.tree.leaves(tuple(spec)))


def _numbers(arrays: list[Any]) -> int:
    return sum(array.size for array in arrays)
