"""Nonlinear conjugate gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import largest, pick, pytree, ratio, select, static
from jaxopt_lab.core.inputs import require_choice, require_count, require_range
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.smooth.line_search import Acceptance, quantized
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.searching import LineSearchSolver, Move, Proposal, first_scale

Beta = Callable[[Array, Array, Array], Array]


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


def _hager_zhang(g: Array, old: Array, d: Array) -> Array:
    y = g - old
    beta = ratio(_dot(g, y) - 2 * _dot(y, y) * ratio(_dot(d, g), _dot(d, y)), _dot(d, y))
    return jnp.maximum(beta, 0.4 * ratio(_dot(d, old), _dot(d, d)))


_RULES: dict[str, Beta] = {
    "fletcher-reeves": lambda g, old, d: ratio(_dot(g, g), _dot(old, old)),
    "hestenes-stiefel": lambda g, old, d: ratio(_dot(g, g - old), _dot(d, g - old)),
    "dai-yuan": lambda g, old, d: ratio(_dot(g, g), _dot(d, g - old)),
    "polak-ribiere+": lambda g, old, d: jnp.maximum(ratio(_dot(g, g - old), _dot(old, old)), 0),
    "hager-zhang": _hager_zhang,
}


class ConjugateMemory(NamedTuple):
    """The latest step."""

    gradient: Array
    direction: Array
    inverse_curvature: Array  # along it, or zero if unknown
    age: Array  # steps since the last forced restart


@pytree
@dataclasses.dataclass(frozen=True)
class NonlinearCG(LineSearchSolver):
    """Line searches along `d <- -g + beta d`, with two vectors of memory.

    With p the previous gradient and `y = g - p`, the rules for beta are

        "fletcher-reeves"    g'g / p'p
        "hestenes-stiefel"   g'y / d'y
        "dai-yuan"           g'g / d'y
        "polak-ribiere+"     max(0, g'y / p'p)
        "hager-zhang"        max(0.4 d'p / d'd, (y - 2 d y'y / d'y)'g / d'y)

    A direction that does not go downhill is replaced by `-g`.

    Args:
        rule: One of those names, or a function `(g, p, d) -> beta` of flat vectors. They come scaled by one factor.
        restart_every: Also restart from `-g` after this many steps.
        restart_overlap: Also restart when `|g'p| >= restart_overlap g'g`, which is Powell's test. None never does.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> print(jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), jnp.zeros(2), jl.NonlinearCG("dai-yuan")).x.round(3))
        [2. 2.]

    Reference:
        Hager and Zhang (2006), A survey of nonlinear conjugate gradient methods.
    """

    rule: str | Beta = static("hager-zhang")
    restart_every: int | None = static(None)
    restart_overlap: Any = dataclasses.field(default=0.2, metadata={"optional": True})

    def __post_init__(self) -> None:
        if not callable(self.rule):
            require_choice("rule", self.rule, _RULES)
        if self.restart_every is not None:
            require_count("restart_every", self.restart_every, 1)
        require_range("restart_overlap", self.restart_overlap)

    @property
    def knows_distance(self) -> bool:
        return False

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance(flattening=0.1)

    def blank_memory(self, x: Array) -> ConjugateMemory:
        return ConjugateMemory(jnp.zeros_like(x), jnp.zeros_like(x), jnp.zeros((), x.dtype), jnp.int32(0))

    def direction(
        self, memory: ConjugateMemory, objective: Objective, point: Point, wanted: Array, schedule: Schedule
    ) -> Proposal:
        # Dividing by the gradient's size keeps the products in range.
        size = jax.lax.stop_gradient(largest(point.gradient))
        g, old, d = (ratio(objective.masked(v), size) for v in (point.gradient, memory.gradient, memory.direction))
        beta = (self.rule if callable(self.rule) else _RULES[self.rule])(g, old, d)
        conjugate = (beta * d - g).astype(g.dtype)
        keep = (memory.age > 0) & (_dot(g, conjugate) < 0) & jnp.isfinite(beta)
        if self.restart_overlap is not None:
            keep &= jnp.abs(_dot(g, old)) < self.restart_overlap * _dot(g, g)
        d = pick(keep, conjugate, -g)
        guess = memory.inverse_curvature * ratio(-_dot(g, d), _dot(d, d))
        scale = quantized(pick(guess > 0, guess, first_scale(point)))
        return Proposal(scale * size * d, note=scale)

    def learn(self, memory: ConjugateMemory, move: Move) -> ConjugateMemory:
        step, change, _ = move.curving_up()
        unit = ratio(step, largest(step))
        age = (memory.age + 1) % self.restart_every if self.restart_every else jnp.int32(1)
        direction = ratio(move.step, move.length * move.note)
        new = ConjugateMemory(move.gradient, direction, ratio(_dot(unit, step), _dot(unit, change)), age)
        return select(move.accepted, new, memory)

    def restart(self, memory: ConjugateMemory, diagonal: Array, due: Array) -> ConjugateMemory:
        return memory._replace(age=pick(due, 0, memory.age))
