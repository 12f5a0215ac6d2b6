"""A box of real variables as a space, whose points are flat vectors."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree, pick, pytree, ratio, static
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.pool import FIRST_REACH
from jaxopt_lab.heuristics.space import Space
from jaxopt_lab.linear.dense import row_sums
from jaxopt_lab.smooth.bounds import Box

# The shares of moves that hop far along one axis, and that keep to one axis at all.
_HOPS, _ALONG_AXES = 0.2, 0.4
_SHORTEST_HOP = 0.02
_DISCRETE_MOVES = 0.3


@pytree
@dataclasses.dataclass(frozen=True)
class Region(Space):
    lower: Array
    upper: Array
    # Samples come from the box that these span, which is the whole one wherever that is finite.
    corner: Array
    width: Array
    layout: Layout | None = static(None)
    # The discrete space that the vectors stand for, if they have no `layout`.
    origin: Any = None

    @classmethod
    def around(cls, x0: PyTree, box: Box | None) -> Self:
        layout = Layout.of(x0)
        x = layout.flatten(x0)
        lower, upper = box.flattened(layout) if box else (jnp.full_like(x, -np.inf), jnp.full_like(x, np.inf))
        x, bounded = jnp.clip(x, lower, upper), jnp.isfinite(upper - lower)
        reach = 2 * jnp.maximum(jnp.abs(x), 1)
        low, high = pick(bounded, lower, jnp.maximum(x - reach, lower)), jnp.minimum(x + reach, upper)
        return cls(lower, upper, low, pick(bounded, upper, high) - low, layout)

    @classmethod
    def standing_for(cls, origin: Any, lower: Array, upper: Array) -> Self:
        return cls(lower, upper, lower, upper - lower, origin=origin)

    def sample(self, key: Array) -> Array:
        return self.corner + self.width * draws.uniform(key, self.width.shape)

    def move(self, key: Array, x: Array) -> Array:
        return self.nudge(key, x, jnp.asarray(FIRST_REACH))

    def nudge(self, key: Array, x: Array, reach: Array) -> Array:
        for_choices, for_steps = draws.split(key, 2)
        kind, axis, length = draws.uniform(for_choices, (3,))
        along = jnp.arange(self.size, dtype=np.int32) == draws.index(axis, self.size)
        # Lengths are spread over a range, so that a reach that is somewhat off still makes progress.
        near = reach * jnp.exp(3 * length - 1.5) * pick(kind < _ALONG_AXES, along * self.size**0.5, 1)
        scale = pick(kind < _HOPS, along * jnp.exp(float(np.log(_SHORTEST_HOP)) * length), near)
        return x + self.width * (scale * draws.normal(for_steps, x.shape)).astype(x.dtype)

    def recombine(self, key: Array, x: Array, y: Array) -> Array:
        """Either a mix of the parents' entries, or a point near the line through them, which no rotation changes."""
        for_choices, for_entries = draws.split(key, 2)
        (kind, along), entries = draws.uniform(for_choices, (2,)), draws.uniform(for_entries, x.shape)
        return pick(kind < 0.3, pick(entries < 0.5, x, y), x + (2 * along - 0.6 + 0.5 * (entries - 0.5)) * (y - x))

    def varied(self, key: Array, proposals: Array, sources: Array) -> Array:
        """`proposals`, but where vectors stand for discrete points, some are a move of that space from their source.

        Vectors alone soon all decode to one point, and seldom make a move as simple as a swap.
        """
        if self.origin is None:
            return proposals

        def one(key: Array, proposal: Array, source: Array) -> Array:
            (for_chance, for_move), point = draws.split(key, 2), self.decode(source)
            idle = self.origin.distance(self.decode(proposal), point) == 0
            moved = self.encode(self.origin.move(for_move, point))
            return pick(idle | (draws.uniform(for_chance) < _DISCRETE_MOVES), moved, proposal)

        return jax.vmap(one)(draws.split(key, len(sources)), proposals, sources)

    def relaxed(self) -> Self:
        return self

    def settle(self, x: Array) -> Array:
        # An unbounded search can overflow.
        return jnp.clip(pick(jnp.isfinite(x), x, self.corner), self.lower, self.upper)

    def distance(self, x: Array, y: Array) -> Array:
        return row_sums(jnp.abs(x - y) * ratio(1, self.width)).astype(np.float32) / self.size

    def decode(self, x: Array) -> PyTree:
        return self.layout.unflatten(x) if self.layout else self.origin.from_vector(x)

    def encode(self, point: PyTree) -> Array:
        return self.layout.flatten(point) if self.layout else self.origin.to_vector(point)

    @property
    def is_proper(self) -> Array:
        return Box(self.lower, self.upper).is_proper

    @property
    def is_discrete(self) -> bool:
        return self.origin is not None

    @property
    def size(self) -> int:
        return self.width.shape[-1]

    @property
    def num_neighbours(self) -> int:
        return 30 * self.size
