"""Reading a path out of the decisions of a dynamic program."""

from collections.abc import Callable

from jax import Array, lax

from jaxopt_lab.core.arrays import PyTree


def walk(
    move: Callable[[Array, PyTree], Array], start: Array, stages: PyTree, reverse: bool = False
) -> tuple[Array, Array]:
    """The state after the last stage, and the state on entering each. `move(state, stage)` gives the next."""
    return lax.scan(lambda state, stage: (move(state, stage), state), start, stages, reverse=reverse)
