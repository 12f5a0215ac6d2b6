"""Solvers whose step is a formula in the gradients, with no test of the value. optax does the arithmetic."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxopt_lab.core.arrays import PyTree, cast_like, is_finite, pick, pytree, zeros_like
from jaxopt_lab.core.inputs import at_least_single
from jaxopt_lab.core.staging import hold_functions
from jaxopt_lab.smooth.bounds import Box
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.solver import SmoothState, Solver, StepInfo, Stride

_MAX_HALVINGS = 100


class RuleMemory(NamedTuple):
    moments: optax.OptState  # in at least single precision
    remainders: list[Array]  # for each half-precision leaf, the part of its steps that it could not hold


class Rule(Solver):
    wanders = True
    keeps_half_precision = True

    @abc.abstractmethod
    def transformation(self) -> optax.GradientTransformation: ...

    def first_memory(self, x: PyTree) -> RuleMemory:
        remainders = [jnp.zeros(leaf.shape, jnp.float32) for leaf in jax.tree.leaves(x) if _is_half(leaf)]
        return RuleMemory(self.first_moments(x), remainders)

    def first_moments(self, x: PyTree) -> optax.OptState:
        moments = self.transformation().init(widened(x))
        # Weak types would change on the first step, and the second would compile again.
        return cast_like(moments, jax.tree.map(jnp.asarray, moments))

    def update(self, gradient: PyTree, moments: optax.OptState, x: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        """optax's `update`, in at least single precision."""
        gradient = widened(gradient)
        rule = optax.with_extra_args_support(self.transformation())
        change, new = rule.update(gradient, moments, widened(x), **extra)
        return cast_like(change, gradient), cast_like(new, moments)

    def stride(self, objective: Objective, point: Point, memory: RuleMemory, remainder: Array) -> Stride:
        layout = objective.layout
        x, gradient = layout.unflatten(point.x), layout.unflatten(point.gradient)

        def value_fn(x: PyTree) -> Array:
            return objective(objective.clip(layout.flatten(x)))[0]

        change, moments = self.update(gradient, memory.moments, x, value=point.value, grad=gradient, value_fn=value_fn)
        step = layout.flatten(change) + remainder

        def try_half(loop: Any) -> Any:
            length = loop[1] / 2
            trial = objective.quickly_at(objective.clip(point.x + length * step))
            finite = jnp.isfinite(trial.value) & is_finite(objective.free_gradient(trial))
            return trial, length, loop[2] + 1, ~finite

        loop = (zeros_like(point), jnp.full_like(point.value, 2), jnp.int32(0), jnp.array(True))
        trial, length, count, failed = lax.while_loop(lambda loop: loop[3] & (loop[2] < _MAX_HALVINGS), try_half, loop)
        lost = pick(trial.x == point.x + step, step - (trial.x - point.x), 0)
        return Stride(trial, memory._replace(moments=moments), lost, pick(failed, 0, length), count)

    def advance(
        self, objective: Objective, box: Box | None, state: SmoothState, weight: float = 1
    ) -> tuple[SmoothState, Point, StepInfo]:
        old = objective.at_tree(state.x)
        gradient = jax.tree.map(lambda leaf: weight * leaf, widened(old.gradient))

        def value_fn(x: PyTree) -> Array:
            x = cast_like(x, state.x)
            return weight * widened(objective.of_tree(box.clip(x) if box else x)[0])

        value = weight * widened(old.value)
        change, moments = self.update(
            gradient, state.memory.moments, old.x, value=value, grad=gradient, value_fn=value_fn
        )
        x, remainders = _add(state.x, change, state.memory.remainders)
        new = objective.at_tree(box.clip(x) if box else x)
        info = StepInfo(new.value, new.gradient, new.aux, jnp.ones_like(value), jnp.int32(2))
        return SmoothState(new.x, RuleMemory(moments, remainders)), old, info


@pytree
@dataclasses.dataclass(frozen=True)
class OptaxRule(Rule):
    """Any optax optimizer, as a solver."""

    begin: Any
    apply: Any

    def __post_init__(self) -> None:
        hold_functions(self, "begin", "apply")

    def transformation(self) -> optax.GradientTransformation:
        return optax.GradientTransformationExtraArgs(self.begin, self.apply)


@pytree
@dataclasses.dataclass(frozen=True)
class _PlainOptaxRule(OptaxRule):
    """One whose `update` takes no extra arguments."""

    def transformation(self) -> optax.GradientTransformation:
        return optax.GradientTransformation(self.begin, self.apply)


def as_solver(solver: Any) -> Solver:
    """What does the work for the user's `solver`."""
    if isinstance(solver, optax.MultiSteps):
        solver = optax.GradientTransformationExtraArgs(solver.init, solver.update)
    if isinstance(solver, optax.GradientTransformation):
        return (OptaxRule if isinstance(solver, optax.GradientTransformationExtraArgs) else _PlainOptaxRule)(*solver)
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be an instance such as jl.LBFGS() or optax.adam(1e-3), but got {solver!r}.")
    return solver.method


def widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, at_least_single(jnp.result_type(leaf))), tree)


def _is_half(leaf: Array) -> bool:
    return at_least_single(leaf.dtype) != leaf.dtype


def _add(x: PyTree, change: PyTree, remainders: list[Array]) -> tuple[PyTree, list[Array]]:
    """`x + change`. A half-precision leaf would lose a small step whole, so what it loses is carried forward."""
    earlier, lost = iter(remainders), []

    def add(leaf: Array, change: Array) -> Array:
        if not _is_half(leaf):
            return leaf + change
        exact = leaf + (change + next(earlier))
        # The compiler may skip a conversion to half precision and back, but not this.
        rounded = lax.reduce_precision(exact, jnp.finfo(leaf.dtype).nexp, jnp.finfo(leaf.dtype).nmant)
        lost.append(lax.stop_gradient(exact - rounded))
        return rounded.astype(leaf.dtype)

    return jax.tree.map(add, x, change), lost
