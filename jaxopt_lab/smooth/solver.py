"""What a line-search solver supplies, and the functional layer that it gets in return."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import Layout, PyTree, largest, pick, ratio, select
from jaxopt_lab.core.implicit import constant, split_varied
from jaxopt_lab.core.inputs import as_float_tree
from jaxopt_lab.core.schedule import Schedule, current_schedule
from jaxopt_lab.smooth import line_search
from jaxopt_lab.smooth.objective import Objective, Point

MAX_DENSE_SIZE = 10_000


class SmoothState(NamedTuple):
    """A solver's position, and what it has learned of the curvature."""

    x: PyTree
    memory: Any


class StepInfo(NamedTuple):
    """The outcome of one `step`. `value`, `gradient` and `aux` belong to the new `state.x`."""

    value: Array
    gradient: PyTree
    aux: PyTree
    step_length: Array  # as a multiple of the solver's direction, and zero if no lower point was found
    num_evals: Array


class SmoothSolver(abc.ABC):
    """A rule for the direction of a line search. It sees flat real vectors."""

    @abc.abstractmethod
    def blank_memory(self, x: Array) -> Any:
        """The memory before any step, for points like `x`."""

    @abc.abstractmethod
    def direction(self, memory: Any, objective: Objective, point: Point, wanted: Array, schedule: Schedule) -> Array:
        """The step to the minimum of the solver's model. Unless `wanted`, the answer is thrown away."""

    def learn(self, memory: Any, step: Array, change: Array, valid: Array) -> Any:
        """If `valid`, take in that `step` changed the gradient by `change`, with `step @ change > 0`."""
        return memory

    def restart(self, memory: Any, diagonal: Array, due: Array) -> Any:
        """If `due`, forget all but `diagonal`, an estimate of the inverse Hessian's. Zeros mean unknown."""
        return memory

    def init(self, f: Callable[..., Any], x0: PyTree, args: Any = ()) -> SmoothState:
        """The state before the first `step`."""
        x0 = jax.tree.map(jnp.asarray, as_float_tree("x0", x0))
        return SmoothState(x0, self.blank_memory(Layout.of(x0).flatten(x0)))

    def step(
        self, f: Callable[..., Any], state: SmoothState, args: Any = (), *, has_aux: bool = False
    ) -> tuple[SmoothState, StepInfo]:
        """One whole iteration on `f(x, *args)`, line search included. Pure, and differentiable.

        Nothing about `f` is carried over but curvature, so `args` may change from one call to the next.
        """
        if not isinstance(state, SmoothState):
            raise TypeError(f"state must come from init or step, but got {type(state).__name__}.")
        return _step(self, Objective.of(f, state.x, args, has_aux), state, current_schedule())


def require_dense_size(solver: SmoothSolver, size: int) -> None:
    if size > MAX_DENSE_SIZE:
        raise ValueError(
            f"solver {type(solver).__name__} stores a dense matrix and takes at most {MAX_DENSE_SIZE} variables, "
            f"but x0 has {size}. Use LBFGS."
        )


def first_scale(point: Point) -> Array:
    """A multiple of the gradient to try while nothing is known of the curvature."""
    return ratio(jnp.maximum(1, largest(point.x) / 64), largest(point.gradient))


def learn_from(solver: SmoothSolver, memory: Any, old: Point, new: Point, accepted: Array, eps: float) -> Any:
    step, change = new.x - old.x, new.gradient - old.gradient
    curvature = jnp.sum(step * change)
    valid = (
        accepted & (curvature > eps * jnp.abs(jnp.sum(step * old.gradient))) & jnp.isfinite(1 / curvature + curvature)
    )
    return solver.learn(memory, pick(valid, step, 0), pick(valid, change, 0), valid)


def resolution(x: Array, direction: Array, eps: float) -> Array:
    """The change of step length below which no coordinate moves."""
    return jnp.min(ratio(eps / 2 * jnp.abs(x), jnp.abs(direction), jnp.inf))


@functools.partial(jax.jit, static_argnums=3)
def _step(solver: SmoothSolver, objective: Objective, state: SmoothState, schedule: Schedule) -> Any:
    layout, eps = objective.layout, objective.eps
    old = objective.at(layout.flatten(state.x))
    direction = solver.direction(state.memory, objective, old, jnp.array(True), schedule)
    usable = jnp.isfinite(old.value + largest(direction)) & (largest(direction) > 0)
    direction = pick(usable, direction, 0)
    length, trial, count = _search(*constant((objective, old, direction)), usable)
    moved = length > 0
    new = _known(objective, old.x + length * direction, trial)
    memory = learn_from(solver, state.memory, old, new, moved, eps)
    memory = solver.restart(memory, jnp.zeros_like(old.x), usable & ~moved)
    info = StepInfo(new.value, layout.unflatten(new.gradient), new.aux, length, count + 1)
    return SmoothState(layout.unflatten(new.x), memory), info


def _search(objective: Objective, start: Point, direction: Array, usable: Array) -> tuple[Array, Point, Array]:
    finest = resolution(start.x, direction, objective.eps)

    def try_next(loop: Any) -> Any:
        search, _, _, count, _ = loop
        trial = objective.at(start.x + search.length * direction)
        slope = jnp.sum(trial.gradient * direction)
        following, accepted, failed = line_search.advance(search, trial.value, slope, finest, objective.eps)
        return (
            following,
            pick(accepted, search.length, 0),
            select(accepted, trial, start),
            count + 1,
            ~accepted & ~failed,
        )

    search = line_search.begin(start.value, jnp.sum(start.gradient * direction))
    loop = (search, jnp.zeros_like(start.value), start, jnp.int32(0), usable)
    return lax.while_loop(lambda loop: loop[-1], try_next, loop)[1:4]


@jax.custom_jvp
def _known(objective: Objective, x: Array, point: Point) -> Point:
    """`objective.at(x)`, already evaluated as `point`. Only derivatives evaluate it again."""
    return point._replace(x=x)


@functools.partial(_known.defjvp, symbolic_zeros=True)
def _known_derivative(primals: Any, tangents: Any) -> Any:
    varied, changes, rebuild = split_varied(primals[:2], tangents[:2])
    return jax.jvp(lambda varied: Objective.at(*rebuild(varied)), (varied,), (changes,))
