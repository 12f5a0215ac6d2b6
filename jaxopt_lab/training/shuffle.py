"""A random order of rows, without the sorts that make `jax.random.permutation` cost as much as an epoch's steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import pick


def random_order(key: Array, size: int) -> Array:
    """A permutation of `range(size)`, by the swap-or-not shuffle of Hoang, Morris and Rogaway (2012).

    Each round pairs every place with its mirror image about a random pivot, and swaps a random half of the pairs.
    """
    pivots, salts = jax.random.bits(key, (2, 16 + 2 * size.bit_length()), np.uint32)

    def swap_some(places: Array, draws: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = draws
        partners = pick(places <= pivot, pivot - places, pivot + size - places)
        return pick(_coin(jnp.maximum(places, partners) ^ salt), partners, places), None

    return lax.scan(swap_some, jnp.arange(size, dtype=np.uint32), (pivots % size, salts))[0].astype(np.int32)


def _coin(numbers: Array) -> Array:
    """The top bit of a hash."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        numbers = (numbers ^ (numbers >> shift)) * np.uint32(factor)
    return numbers >= np.uint32(2**31)
