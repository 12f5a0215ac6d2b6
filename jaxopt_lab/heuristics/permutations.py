"""The space of orderings."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import UNCHECKED, pick, pytree, static
from jaxopt_lab.core.inputs import require_count
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.pool import rows
from jaxopt_lab.heuristics.region import Region
from jaxopt_lab.heuristics.space import Space
from jaxopt_lab.linear.dense import row_sums

# Up to this size, comparing all pairs beats a sort, and can run in a whole-loop kernel.
_MAX_COMPARED = 64


@pytree
@dataclasses.dataclass(frozen=True)
class Permutations(Space):
    """The orderings of 0 to `n - 1`, as int32. Its moves suit both assignments and routes.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxopt_lab as jl
        >>> prices = jnp.array([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
        >>> best = jl.search(lambda x: prices[jnp.arange(3), x].sum(), jl.Permutations(3), key=jax.random.key(0))
        >>> print(best.x, best.value)
        [1 0 2] 5.0
    """

    n: int = static()

    def __post_init__(self) -> None:
        require_count("n", self.n, 1)

    def sample(self, key: Array) -> Array:
        return shuffled(key, self.n)

    def move(self, key: Array, x: Array) -> Array:
        """Swap two items, reverse the stretch between them, or carry one to the other's place."""
        kind, first, second = draws.uniform(key, (3,))
        i = draws.index(first, self.n)
        j, places = draws.other_index(second, self.n, i), _places(self.n)
        between = (jnp.minimum(i, j) <= places) & (places <= jnp.maximum(i, j))
        moved = pick(kind < 0.4, (places == i) | (places == j), between)
        carried = pick(places == j, i, places + jnp.sign(j - i))
        return at(x, pick(moved, pick(kind < 0.7, i + j - places, carried), places))

    def recombine(self, key: Array, x: Array, y: Array) -> Array:
        """Part of `x` stays where it is. The other items take their places in `y` if they can, or else its order."""
        for_choices, for_entries = draws.split(key, 2)
        kind, first, second = draws.uniform(for_choices, (3,))
        shares = (_places(self.n) + 0.5) / self.n
        by_place = kind < 0.5
        kept = pick(by_place, draws.uniform(for_entries, x.shape) < 0.5, (shares < first) != (shares < second))
        placed = by_place & ~kept & ~at(kept, at(inverse(x), y))
        return completed(pick(kept, x, y), kept | placed, y)

    def holds(self, point: Any) -> Any:
        return jnp.all(jnp.sort(point) == _places(self.n))

    def footprint(self, x: Array) -> Array:
        """Which item is at each place, and which follows each item."""
        followers = at(jnp.roll(x, -1), inverse(x))
        return jax.nn.one_hot(jnp.stack([x, followers]), self.n, dtype=np.float32)

    def construct(self, key: Array, trails: Array) -> Array:
        for_kind, for_items = draws.split(key, 2)
        # Each ant trusts one of the two kinds of trail.
        by_place = draws.uniform(for_kind) < 0.5
        return built(
            for_items, self.n, lambda place, last: pick(by_place | (place == 0), trails[0, place], trails[1, last])
        )

    def relaxed(self) -> Region:
        return Region.standing_for(self, jnp.zeros(self.n), jnp.ones(self.n))

    def to_vector(self, x: Array) -> Array:
        return (argsort(x).astype(float) + 0.5) / self.n

    def from_vector(self, vector: Array) -> Array:
        return argsort(vector)

    @property
    def size(self) -> int:
        return self.n

    @property
    def num_neighbours(self) -> int:
        return 2 * self.n**2


def _places(n: int) -> Array:
    return lax.iota(np.int32, n)


def at(array: Array, *indices: Any) -> Array:
    return rows(array, indices)


def shuffled(key: Array, n: int) -> Array:
    return argsort(draws.bits(key, (n,)))


def argsort(keys: Array) -> Array:
    if len(keys) > _MAX_COMPARED:
        return jnp.argsort(keys).astype(np.int32)
    places = _places(len(keys))
    ranks = row_sums((keys < keys[:, None]) | ((keys == keys[:, None]) & (places < places[:, None])))
    return row_sums(pick(ranks == places[:, None], places, 0)).astype(np.int32)


def inverse(order: Array) -> Array:
    """The place of each item."""
    return jnp.zeros_like(order).at[order].set(_places(len(order)), unique_indices=True, **UNCHECKED)


def completed(items: Array, kept: Array, order: Array) -> Array:
    """`items` where `kept`, and elsewhere those that are missing, as they come in `order`."""
    n = len(order)
    missing = at(jnp.ones(n, bool).at[pick(kept, items, n)].set(False, mode="drop"), order)
    queue = jnp.zeros_like(order).at[pick(missing, jnp.cumsum(missing) - 1, n)].set(order, mode="drop")
    return pick(kept, items, at(queue, jnp.maximum(jnp.cumsum(~kept) - 1, 0)))


def built(key: Array, n: int, weights: Callable[[Array, Array], Array]) -> Array:
    """An ordering made one item at a time, each drawn by `weights(place, last item)` from those that are left."""

    def add(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (left, last), (place, words) = carry, inputs
        item = draws.weighted(draws.as_key(words), pick(left, weights(place, last), -1))
        return (left & (_places(n) != item), item), item

    return lax.scan(add, (jnp.ones(n, bool), jnp.int32(0)), (_places(n), draws.bits(key, (n, 2))))[1]
