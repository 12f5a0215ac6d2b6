"""The space of round trips that no 2-opt or Or-opt move shortens.

Every new tour is shortened before it is evaluated. So any method that searches this space hops between local minima:
hill climbing is iterated local search, and the genetic algorithm is a memetic one.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import pick, pytree
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.permutations import at, built, completed, inverse, shuffled
from jaxopt_lab.heuristics.shortening import Atlas, Exchange, Tour, shortened
from jaxopt_lab.heuristics.space import Space

_NEAREST = 8
# The two ways along a road may differ by this share, as from rounding, and still count as one.
_SKEW = 1e-4


@pytree
@dataclasses.dataclass(frozen=True)
class Tours(Space):
    atlas: Atlas

    is_discrete = True
    neighbours_at_once = 16

    @classmethod
    def of(cls, distances: Array) -> Self:
        n = len(distances)
        apart = ~jnp.eye(n, dtype=bool)
        finite = pick(apart & jnp.isfinite(distances), distances, 0)
        # A missing road is longer than any tour without one.
        roads = pick(apart & ~(distances < np.inf), 2 * n * jnp.max(jnp.abs(finite)) + 1e-30, finite)
        symmetric = jnp.all(jnp.abs(roads - roads.T) <= _SKEW * jnp.abs(roads))
        # Unless reversing a stretch keeps its length exactly, the descent could go round for ever.
        roads = pick(symmetric, jnp.maximum(roads, roads.T), roads)
        nearest = lax.top_k(pick(apart, -roads, -np.inf), max(min(_NEAREST, n - 1), 1))[1]
        return cls(Atlas(roads, nearest.astype(np.int32), symmetric))

    def sample(self, key: Array) -> Tour:
        return self._unchecked(shuffled(key, self.size))

    def move(self, key: Array, x: Tour) -> Tour:
        """A double bridge, which no one move of the descent undoes: three adjacent stretches take the reverse order."""
        shares, longest = draws.uniform(key, (4,)), (self.size - 1) // 3
        start = draws.index(shares[0], self.size)
        a, b, c = jnp.minimum(jnp.power(np.float32(longest + 1), shares[1:] ** 0.7).astype(np.int32), longest)
        return Exchange(start, a + b, c, False).applied(Exchange(start, a, b, False).applied(x))

    def recombine(self, key: Array, x: Tour, y: Tour) -> Tour:
        """A stretch of `x`, and then the other cities as `y` goes on from its end."""
        n, (where, length) = self.size, draws.uniform(key, (2,))
        places, kept = jnp.arange(n, dtype=np.int32), 1 + draws.index(0.3 + 0.6 * length, n)
        order = at(x.order, (places + draws.index(where, n)) % n)
        # Of the two ways round, take that in which more roads agree.
        (after, before), (other, _) = _adjacent(x), _adjacent(y)
        way = pick(self.atlas.symmetric & (jnp.sum(other == before) > jnp.sum(other == after)), -1, 1)
        onward = at(y.order, (at(y.places, at(order, kept - 1)) + way * places) % n)
        child = self._unchecked(completed(order, places < kept, onward))
        traits = self.traits(child)
        return child._replace(unchecked=(traits != self.traits(x)) & (traits != self.traits(y)))

    def settle(self, x: Tour) -> Tour:
        return shortened(self.atlas, x)

    def traits(self, x: Tour) -> Array:
        """Each city's two neighbours as one number, whichever way the tour runs."""
        after, before = _adjacent(x)
        return jnp.minimum(after, before) * self.size + jnp.maximum(after, before)

    def footprint(self, x: Tour) -> Array:
        after, before = (jax.nn.one_hot(cities, self.size, dtype=np.float32) for cities in _adjacent(x))
        return after + before * self.atlas.symmetric

    def construct(self, key: Array, trails: Array) -> Tour:
        # Ants prefer near cities by rank, which no unit or offset of the distances changes.
        nearest = self.atlas.nearest
        appeal = 1 + (2 * _NEAREST / (2 + np.arange(nearest.shape[1], dtype=np.float32))) ** 3
        weights = trails.at[np.arange(self.size)[:, None], nearest].multiply(appeal)
        return self._unchecked(built(key, self.size, lambda place, last: pick(place == 0, 1, weights[last])))

    def decode(self, x: Tour) -> Array:
        return jnp.roll(x.order, -x.places[0])

    def encode(self, point: Array) -> Tour:
        return Tour(point, inverse(point), jnp.zeros(self.size, bool))

    @property
    def like(self) -> Any:
        return jax.ShapeDtypeStruct((self.size,), np.int32)

    @property
    def size(self) -> int:
        return self.atlas.nearest.shape[-2]

    @property
    def num_neighbours(self) -> int:
        return 10 * self.size

    def _unchecked(self, order: Array) -> Tour:
        return Tour(order, inverse(order), jnp.ones(self.size, bool))


def _adjacent(x: Tour) -> tuple[Array, Array]:
    """The city after each city, and the one before."""
    return at(jnp.roll(x.order, -1), x.places), at(jnp.roll(x.order, 1), x.places)
