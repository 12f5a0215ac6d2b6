"""Holding some of the parameters fixed."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lab.core.arrays import PyTree, cast_like, spread
from jaxopt_lab.smooth.composite import Composite


@dataclasses.dataclass(frozen=True)
class Partition:
    """Which leaves of a pytree are frozen."""

    frozen: tuple[bool, ...]

    @classmethod
    def of(cls, params: PyTree, frozen: Any) -> Self:
        """`frozen` is a prefix of `params` with a bool for each part, or a function of `params` that returns one.

        Random keys, their unsigned counters and flags are frozen in any case.
        """
        if callable(frozen) and jax.tree_util.all_leaves([frozen]):
            frozen = frozen(params)
        try:
            pairs = spread(False if frozen is None else frozen, params)
        except ValueError as error:
            raise ValueError(f"frozen does not match the structure of the parameters: {error}") from None
        if not all(isinstance(flag, bool | np.bool_) for flag, _ in pairs):
            raise TypeError(f"frozen must hold True or False for each part of the parameters, but got {frozen!r}.")
        partition = cls(tuple(bool(flag) or _is_discrete(leaf) for flag, leaf in pairs))
        if partition.frozen and all(partition.frozen):
            raise ValueError("frozen leaves no parameter to train.")
        return partition

    def active(self, tree: PyTree) -> PyTree:
        """`tree` with None for each frozen leaf."""
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, [None if frozen else leaf for frozen, leaf in zip(self.frozen, leaves)])

    def merged(self, active: PyTree, whole: PyTree) -> PyTree:
        """`whole` with its leaves that are not frozen taken from `active`."""
        new, (leaves, structure) = iter(jax.tree.leaves(active)), jax.tree.flatten(whole)
        return jax.tree.unflatten(
            structure, [leaf if frozen else next(new) for frozen, leaf in zip(self.frozen, leaves)]
        )

    def of_active(self, f: Callable[..., Any], params: PyTree) -> Callable[..., Any]:
        """`f` as a function of the parameters that are not frozen, which it gets in the dtypes of `params`."""
        if isinstance(f, Composite):
            return Composite(self.of_active(f.model, params), f.loss)
        return lambda active, *args: f(cast_like(self.merged(active, params), params), *args)


def _is_discrete(leaf: Any) -> bool:
    kinds = (jax.dtypes.prng_key, np.unsignedinteger, np.bool_)
    return hasattr(leaf, "dtype") and any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds)
