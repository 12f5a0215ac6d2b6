"""What all heuristics share: the state, the best point, restarts, and `init`, `step`, `ask` and `tell`."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, cast_like, pick, select, static
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.implicit import constant
from jaxopt_lab.core.inputs import as_float, as_float_tree, is_traced, require_count, require_range, require_same_shapes
from jaxopt_lab.core.tiles import when
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.cost import Cost, without_derivatives
from jaxopt_lab.heuristics.pool import Pool, Run, least, rows
from jaxopt_lab.heuristics.region import Region
from jaxopt_lab.heuristics.revaluing import revalued
from jaxopt_lab.heuristics.space import Space, require_space
from jaxopt_lab.smooth.bounds import Box
from jaxopt_lab.smooth.solver import require_settings

# A gain counts as progress if it closes this share of the gap to the best value of any run.
PROGRESS = 1e-3


class SearchState(NamedTuple):
    """A search between two steps. `x` is the best point seen, and `value` is its value, or NaN before any is told."""

    x: PyTree
    value: Array
    key: Array  # as raw data, which every checkpointer can store
    pending: PyTree  # the next population, before the space has settled it
    run: Run
    space: Any


class SearchInfo(NamedTuple):
    """The outcome of one `step`. `value` and `aux` belong to the new `state.x`, and `values` to the population."""

    value: Array
    values: Array
    aux: PyTree
    num_evals: Array


@dataclasses.dataclass(frozen=True)
class Heuristic(abc.ABC):
    """A search that only compares values. Each step evaluates `population_size` points, by default a number that suits
    the space. A run that has stopped making progress begins again from random points.
    """

    population_size: int | None = static(None)

    least_population: ClassVar[int] = 1
    # What the method calls on a space, beyond `sample` and `move`.
    needs: ClassVar[tuple[str, ...]] = ()
    needs_bounds: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.population_size is not None:
            require_count("population_size", self.population_size, self.least_population)
        for name, value in vars(self).items():
            require_range(name, value)
            if name.endswith("_rate") and type(value) in (int, float) and value > 1:
                raise ValueError(f"{name} is a share, so it must be at most 1, but got {value}.")

    @abc.abstractmethod
    def default_population(self, space: Any) -> int: ...

    @abc.abstractmethod
    def update(self, key: Array, space: Any, run: Run, tried: Pool) -> tuple[Run, PyTree]:
        """Learn from `tried`, and propose the next population. At age 0, `tried` holds random points."""

    def num_members(self, space: Any) -> int:
        """How many points the method keeps from one step to the next."""
        return 1

    def first_memory(self, space: Any, dtype: Any) -> Any:
        return None

    def standing(self, run: Run) -> Array:
        """Values of which one must fall for a step to count as progress."""
        return run.members.values

    def patience(self, space: Any) -> int:
        """The steps without progress that end a run."""
        return 20 + 3 * space.num_neighbours // self.count(space)

    def is_spent(self, space: Any, run: Run, best: Array) -> Array:
        return run.idle >= self.patience(space)

    def count(self, space: Any) -> int:
        return self.population_size or self.default_population(space)

    def suits(self, space: Space) -> bool:
        return all(getattr(space, name) for name in self.needs)

    def view(self, space: Space) -> Space:
        """The space that the method moves in."""
        return space.relaxed() if "relaxed" in self.needs else space

    def init(
        self, f: Callable[..., Any] | None, x0: Any, args: Any = (), *, key: Any, bounds: Any = None
    ) -> SearchState:
        """The state before the first `step` or `ask`. `x0` is a space, or a real point with its `bounds`.

        Nothing is evaluated, so `f` may be None.
        """
        space, start = (x0, None) if isinstance(x0, Space) else self.read_box(x0, bounds)
        if start is None and bounds is not None:
            raise TypeError("A space has its own limits, so leave bounds out.")
        self.require_suited(space)
        return _first_state(self, space, start, draws.words_of(key))

    def ask(self, state: SearchState) -> PyTree:
        """The points to evaluate next, along the first axis. Asking again gives the same ones."""
        return _ask(self, _checked(state))

    def tell(self, state: SearchState, values: Any) -> SearchState:
        """The state after learning the values of the points that `ask` gives. NaN stands for a failed evaluation."""
        values = as_float("values", values)
        count = len(jax.tree.leaves(_checked(state).pending)[0])
        if values.shape not in ((count,), (count, 1)):
            raise ValueError(f"values must hold one number for each of {count} points, but has shape {values.shape}.")
        return _tell(self, state, values)

    def step(
        self, f: Callable[..., Any], state: SearchState, args: Any = (), *, has_aux: bool = False
    ) -> tuple[SearchState, SearchInfo]:
        """One population on `f(x, *args)`. The points that the state holds are evaluated anew, so `args` may change."""
        return _step(self, Cost.of("f", f, _checked(state).x, args, has_aux), state)

    def read_box(self, x0: PyTree, bounds: Any) -> tuple[Region, PyTree]:
        if isinstance(x0, Space):
            raise TypeError("x0 must be a real point. For a space, use jl.search(cost, space, solver).")
        x0 = as_float_tree("x0", x0)
        box = Box.of(bounds, x0)
        sides = jax.tree.leaves(box)
        region = _region(x0, box)
        self.require_suited(region)
        if self.needs_bounds and not (box and all(is_traced(side) or np.isfinite(side).all() for side in sides)):
            raise ValueError(f"{type(self).__name__} needs finite bounds on every variable. Only CMAES can do without.")
        return region, x0

    def require_suited(self, space: Space) -> None:
        require_settings(self)
        require_space(space)
        if not self.suits(space):
            where = "a box of real variables" if isinstance(space, Region) else f"a space of {type(space).__name__}"
            raise TypeError(f"{type(self).__name__} cannot search {where}. {self.choices(space)}")

    @staticmethod
    def choices(space: Space) -> str:
        require_space(space)
        kinds: Any = (kind for kind in Heuristic.__subclasses__() if kind.__module__.startswith(__package__))
        return f"Choose one of {', '.join(sorted(kind.__name__ for kind in kinds if kind().suits(space)))}."

    def first_state(self, space: Space, x0: PyTree, words: Array, dtype: Any) -> SearchState:
        view, (for_run, for_later) = self.view(space), draws.split(draws.as_key(words), 2)
        run, pending = self._begun(for_run, view, jnp.int32(0), dtype)
        if x0 is not None:
            pending = jax.tree.map(lambda leaf, first: leaf.at[0].set(first), pending, view.encode(x0))
        x = view.decode(view.settle(rows(pending, 0)))
        return SearchState(x, jnp.array(np.nan, dtype), jax.random.key_data(for_later), pending, run, space)

    def population(self, state: SearchState) -> tuple[PyTree, PyTree]:
        """The pending points, as the method sees them and as the user does."""
        view = self.view(state.space)
        settled = jax.vmap(view.settle)(state.pending)
        return settled, jax.vmap(view.decode)(settled)

    def told(self, state: SearchState, settled: PyTree, values: Array) -> tuple[SearchState, Array, Array]:
        """The next state, whether its best point is new, and which of the population that would be."""
        view, (for_update, for_restart, for_later) = self.view(state.space), draws.split(draws.as_key(state.key), 3)
        values = values.astype(state.value.dtype)
        tried = Pool(settled, pick(jnp.isnan(values), np.inf, values))
        # Infinity is a value, and comes before NaN.
        leader = least(pick(values == np.inf, jnp.finfo(values.dtype).max, tried.values))
        value = rows(values, leader)
        is_new = (value < state.value) | jnp.isnan(state.value)
        x, value = select(is_new, (view.decode(rows(settled, leader)), value), (state.x, state.value))

        run, pending = self.update(for_update, view, state.run, tried)
        require_same_shapes("A population that the space makes", pending, "its samples", state.pending)
        pending, standing = cast_like(pending, state.pending), self.standing(run)
        gained = standing + PROGRESS * (standing - value) < run.record
        idle = pick(jnp.any(gained), 0, run.idle + 1)
        run = run._replace(record=pick(gained, standing, run.record), idle=idle, age=run.age + 1)
        restart = functools.partial(self._begun, for_restart, view, run.restarts + 1, values.dtype)
        run, pending = when(self.is_spent(view, run, value), restart, (run, pending))
        return SearchState(x, value, jax.random.key_data(for_later), pending, run, state.space), is_new, leader

    def _begun(self, key: Array, view: Space, restarts: Array, dtype: Any) -> tuple[Run, PyTree]:
        pending = jax.vmap(view.sample)(draws.split(key, self.count(view)))
        places, zero = np.arange(self.num_members(view)) % self.count(view), jnp.zeros((), np.int32)
        members = Pool(rows(pending, places), jnp.full(len(places), np.inf, dtype))
        run = Run(members, self.first_memory(view, dtype), members.values, zero, zero, zero + restarts)
        return run._replace(record=jnp.full_like(self.standing(run), np.inf)), pending


def neighbours(key: Array, space: Space, of: Pool, count: int, reach: Array) -> PyTree:
    """`count` moves from the one point in a pool."""
    return jax.vmap(space.nudge, (0, None, None))(draws.split(key, count), rows(of.points, 0), reach)


def _checked(state: Any) -> SearchState:
    if not isinstance(state, SearchState) or state.space is None:
        raise TypeError(f"state must come from a heuristic's init, step or tell, but got {type(state).__name__}.")
    return state


_region = jax.jit(Region.around)


@jit_by_type
def _first_state(solver: Heuristic, space: Space, x0: PyTree, words: Array) -> SearchState:
    return solver.first_state(space, x0, words, jnp.result_type(float))


@jit_by_type
def _ask(solver: Heuristic, state: SearchState) -> PyTree:
    return solver.population(state)[1]


@jit_by_type
def _tell(solver: Heuristic, state: SearchState, values: Array) -> SearchState:
    return solver.told(state, solver.population(state)[0], values.reshape(-1))[0]


@jit_by_type
def _step(solver: Heuristic, cost: Cost, state: SearchState) -> tuple[SearchState, SearchInfo]:
    given = (cost, state)
    solver, cost, state = constant((solver, cost, state))
    view = solver.view(state.space)
    state, aux, count = revalued(cost, view, solver.count(view), state)
    settled, points = solver.population(state)
    values, auxes = cost(points)
    state, is_new, leader = solver.told(state, settled, values)
    info = SearchInfo(state.value, values, select(is_new, rows(auxes, leader), aux), jnp.int32(count + len(values)))
    x, value, info = without_derivatives((state.x, state.value, info), given)
    return state._replace(x=x, value=value), info
