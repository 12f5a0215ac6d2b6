"""Random numbers from a key, by a short hash.

A step of a heuristic is little else than its draws, and `jax.random` takes many times as long to compile and to run.
The keys are JAX's own, so a user's space can pass them to `jax.random`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.inputs import read_key
from jaxopt_lab.core.tiles import unfused

Shape = tuple[int, ...]
_WINITZKI = 0.147


def words_of(key: Any) -> Array:
    """The user's key, of any kind, as the two words that `as_key` takes."""
    data, _ = read_key(key)
    return data if len(data) == 2 else jax.random.bits(key, (2,), np.uint32)


def as_key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def bits(key: Array, shape: Shape = ()) -> Array:
    words = jax.random.key_data(key)
    counts = lax.iota(np.uint32, math.prod(shape)).reshape(shape) * np.uint32(0x9E3779B1)
    return _mixed(_mixed(counts + (words[0] ^ np.uint32(0x68E31DA4))) + words[-1])


def _mixed(word: Array) -> Array:
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        word = (word ^ (word >> shift)) * np.uint32(multiplier)
    return word ^ (word >> 16)


def split(key: Array, count: int) -> Array:
    return as_key(_once(lambda: bits(key, (count, 2)), key, jnp.zeros((count, 2), np.uint32)))


def _once(draw: Callable[[], Array], key: Array, blank: Array) -> Array:
    return unfused(draw, (jax.random.key_data(key)[0] | 1) > 0, blank)


def uniform(key: Array, shape: Shape = ()) -> Array:
    """Between 0 and 1, and never either. Single precision is enough, since every step is a multiple of some scale."""
    return ((bits(key, shape) >> 9).astype(np.int32).astype(np.float32) + 0.5) * 2.0**-23


def normal(key: Array, shape: Shape = ()) -> Array:
    """By Winitzki's formula for the inverse error function, which takes one logarithm and is within 0.2%."""
    size = math.prod(shape)

    def draw() -> Array:
        share = uniform(key, (size,))
        depth = jnp.maximum(-jnp.log(4 * share * (1 - share)), 0)
        middle = 2 / (np.pi * _WINITZKI) - depth / 2
        square = depth / _WINITZKI / (jnp.sqrt(middle**2 + depth / _WINITZKI) + middle)
        return jnp.sign(share - 0.5) * jnp.sqrt(2 * square)

    return _once(draw, key, jnp.zeros(size, np.float32)).reshape(shape)


def exponential(key: Array, shape: Shape = ()) -> Array:
    return -jnp.log(uniform(key, shape))


def index(share: Array, count: Any) -> Array:
    """One of `count` places, from a uniform number."""
    return jnp.minimum((share * count).astype(np.int32), count - 1)


def other_index(share: Array, count: int, taken: Array) -> Array:
    """One of `count` places that is not `taken`, unless there is no other."""
    return (taken + 1 + index(share, max(count - 1, 1))) % count


def weighted(key: Array, weights: Array) -> Array:
    """An index along the last axis, with a chance in proportion to its weight."""
    return lax.argmax(weights / exponential(key, weights.shape), weights.ndim - 1, np.int32)
