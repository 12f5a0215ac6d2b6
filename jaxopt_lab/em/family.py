"""What a distribution supplies to be used in a structure such as a mixture."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, ratio
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.em.rows import Frame

Params = dict[str, Array]


class Expectation(NamedTuple):
    """The outcome of an E-step."""

    value: Array
    counts: Array  # (k,): the weight of data that each component explains
    statistics: PyTree


# For a chunk x: its log densities (k, n), and a function from its responsibilities (k, n) to its statistics.
Emit = Callable[[Array], tuple[Array, Callable[[Array], PyTree]]]
# A structure's E-step.
Expect = Callable[[Emit], Expectation]


class Family(abc.ABC):
    """The distribution of k components at once. Data arrive as (d, n), with the rows along the last axis."""

    # The parameter that moves when the data are shifted, if the family has one.
    location: ClassVar[str | None] = None

    @abc.abstractmethod
    def shapes(self, k: int, d: int) -> dict[str, tuple[int, ...]]:
        """The name and shape of each parameter."""

    @abc.abstractmethod
    def num_columns(self, params: Params) -> int:
        """The d of `params`."""

    @abc.abstractmethod
    def start(self, centres: Array, spread: Array, frame: Frame) -> Params:
        """Parameters for clusters at `centres` (k, d) with variances `spread` (d,)."""

    @abc.abstractmethod
    def log_density(self, prepared: Any, x: Array) -> Array:
        """An array (k, n)."""

    @abc.abstractmethod
    def statistics(self, prepared: Any, x: Array, responsibilities: Array) -> PyTree:
        """The sufficient statistics, summed over these rows."""

    @abc.abstractmethod
    def maximize(self, params: Params, counts: Array, statistics: PyTree, frame: Frame) -> tuple[Params, Array]:
        """The M-step, and a mask (k, d) of where a component had to be held back from collapsing."""

    @abc.abstractmethod
    def sample(self, params: Params, key: Array, labels: Array) -> Array:
        """One row from each component in `labels`."""

    def num_parameters(self, k: int, d: int) -> int:
        return sum(math.prod(shape) for shape in self.shapes(k, d).values())

    def validate(self, params: dict[str, np.ndarray]) -> None:  # noqa: B027
        """Raise `ValueError` if concrete parameters are not valid. It may be given only some of them."""

    def prepare(self, params: Params, schedule: Schedule) -> Any:
        """Whatever `log_density` and `statistics` need, computed once for all the chunks."""
        return params

    def row_width(self, k: int, d: int) -> int:
        """How many temporary numbers one row needs."""
        return k * d

    def expectation(self, prepared: Any, frame: Frame, expect: Expect, slack: Array | None) -> Expectation:
        """Run the E-step. A faster way may be taken if its relative error is within `slack`."""
        return expect(lambda x: (self.log_density(prepared, x), functools.partial(self.statistics, prepared, x)))

    def scales(self, params: Params) -> Params:
        """The natural unit of each parameter."""
        return jax.tree.map(lambda leaf: jnp.abs(leaf) + (leaf == 0), params)

    def standardize(self, params: Params, prepared: Any, collapsed: Array, change: Params) -> Params:
        """A change of parameters, free of units."""
        return jax.tree.map(ratio, change, self.scales(params))
