"""An objective in two parts, and its Gauss-Newton curvature."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pytree
from jaxopt_lab.core.implicit import Linear
from jaxopt_lab.core.staging import Staged, hold_functions, stage
from jaxopt_lab.smooth.objective import Objective


@pytree
@dataclasses.dataclass(frozen=True)
class Composite:
    """The function `f(x, *args) = loss(model(x, *args), *args)`, with its parts kept apart for `gauss_newton=True`.

    Gauss-Newton curvature takes `model` to be linear. So a penalty on x needs x among the model's outputs.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> f = jl.Composite(lambda x, y: jnp.exp(x), lambda outputs, y: jnp.sum((outputs - y) ** 2))
        >>> print(jl.minimize(f, 0.0, jl.TrustRegion(gauss_newton=True), args=(jnp.e**2,)).x.round(3))
        2.0
    """

    model: Callable[..., PyTree]
    loss: Callable[..., Any]

    def __post_init__(self) -> None:
        hold_functions(self, "model", "loss")

    def __call__(self, x: PyTree, *args: Any) -> Any:
        return self.loss(self.model(x, *args), *args)


def stage_parts(f: Callable[..., Any], x: PyTree, args: tuple[Any, ...]) -> tuple[Staged, Staged]:
    if not isinstance(f, Composite):
        raise TypeError("With gauss_newton=True, the function must be jl.Composite(model, loss).")
    model = stage(f.model, x, args)
    return model, stage(f.loss, model.program.output, args)


def gauss_newton_product(objective: Objective, x: Array) -> Linear:
    model, loss = objective.parts
    outputs, forward = jax.linearize(lambda x: model(objective.layout.unflatten(x)), x)
    outer = dataclasses.replace(objective, function=loss)
    _, curvature = jax.linearize(jax.grad(lambda outputs: outer.of_tree(outputs)[0]), outputs)
    backward = jax.linear_transpose(forward, x)
    return lambda vector: backward(curvature(forward(vector)))[0]
