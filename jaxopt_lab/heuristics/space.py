"""What a heuristic needs to know about the points that it searches."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.inputs import as_array, is_number_list, is_traced, require_same_shapes
from jaxopt_lab.core.staging import stage
from jaxopt_lab.heuristics import draws
from jaxopt_lab.linear.dense import row_sums


class Space(abc.ABC):
    """A set of points, each a pytree of arrays of fixed shapes. A subclass must be a pytree itself.

    `sample` and `move` are enough for hill climbing, annealing and tabu search. `recombine(key, x, y)`, a child of
    two points, adds the genetic algorithm and honeybee mating. The ant colony needs `footprint(x)`, an array with a one
    for each choice that `x` made, and `construct(key, trails)`, a point whose choices follow weights of that shape.
    """

    recombine: Any = None
    footprint: Any = None
    construct: Any = None
    # () -> a `Region` whose vectors decode to these points, for the methods that add and subtract them.
    relaxed: Any = None

    is_proper: Any = np.True_

    def __init_subclass__(cls) -> None:
        # A subclass that samples anew may be a smaller set, which inherited ways to make a point would leave.
        if "sample" in vars(cls):
            for name in {"recombine", "construct", "relaxed"} - vars(cls).keys():
                setattr(cls, name, None)

    @abc.abstractmethod
    def sample(self, key: Array) -> PyTree:
        """A random point."""

    @abc.abstractmethod
    def move(self, key: Array, x: PyTree) -> PyTree:
        """A random neighbour of `x`."""

    def settle(self, x: PyTree) -> PyTree:
        """What is evaluated in place of a new point: a chance to repair or improve it. Twice must equal once."""
        return x

    def nudge(self, key: Array, x: PyTree, reach: Array) -> PyTree:
        """`move`, by about `reach` of the space's width if its moves have a length."""
        return self.move(key, x)

    def traits(self, x: PyTree) -> Array:
        """The entries by which two points differ."""
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(x)])

    def distance(self, x: PyTree, y: PyTree) -> Array:
        """From 0 for one point to about 1 for two that have nothing in common."""
        different = self.traits(x) != self.traits(y)
        return row_sums(different) / len(different)

    def decode(self, x: PyTree) -> PyTree:
        """A point as the user sees it."""
        return x

    def encode(self, point: PyTree) -> PyTree:
        return point

    @property
    def like(self) -> PyTree:
        """The shapes and dtypes of a point as the user sees it."""
        return stage(_some_point, (), (self,), precise=False).program.output

    @property
    def size(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.like))

    @property
    def num_neighbours(self) -> int:
        """About how many moves it takes to try all that are likely from one point."""
        return self.size * min(self.size, 30)

    @property
    def neighbours_at_once(self) -> int:
        """Enough of them that the best is a good move."""
        return 8 * int(np.clip(self.num_neighbours**0.5 / 2, 1, 32))

    @property
    def default_evals(self) -> int:
        return int(np.clip(10_000 * self.size, 20_000, 1_000_000))

    @property
    def is_discrete(self) -> bool:
        return not any(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(self.like))

    def holds(self, point: PyTree) -> Any:
        """Whether a point of the right shape is in the space, as far as that can be told."""
        return True

    def read(self, x0: Any) -> PyTree:
        """The user's start, checked."""
        like = self.like
        x0 = jax.tree.map(lambda leaf: as_array("x0", leaf), x0, is_leaf=is_number_list)
        require_same_shapes("x0", x0, "a point of the space", like)
        if not any(map(is_traced, jax.tree.leaves((x0, self)))):
            with jax.ensure_compile_time_eval():
                if not self.holds(x0):
                    raise ValueError(f"x0 is not a point of this {type(self).__name__} space: {x0}.")
        return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), x0, like)


def _some_point(_: tuple[()], space: Space) -> PyTree:
    return space.decode(space.sample(draws.as_key(jnp.zeros(2, np.uint32))))


def require_space(space: Any) -> None:
    if not isinstance(space, Space):
        raise TypeError(
            f"space must be jl.Bits, jl.Integers, jl.Permutations or a subclass of jl.Space, but got {space!r}. "
            "For real variables, use jl.minimize with bounds."
        )
    if jax.tree_util.all_leaves([space]):
        raise TypeError(f"{type(space).__name__} must be a pytree. Use jax.tree_util.register_dataclass on it.")
