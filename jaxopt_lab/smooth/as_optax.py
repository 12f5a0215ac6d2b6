"""`jl.as_optax`: our solvers as optax transformations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_lab.core.arrays import PyTree, cast_like
from jaxopt_lab.core.inputs import accepts, require_function
from jaxopt_lab.core.staging import call_compiled
from jaxopt_lab.smooth.frozen import Partition
from jaxopt_lab.smooth.objective import Point
from jaxopt_lab.smooth.rules import Rule, as_solver, widened
from jaxopt_lab.smooth.searching import LineSearchSolver


def as_optax(solver: Any, *, frozen: Any = None) -> optax.GradientTransformationExtraArgs:
    """A solver as an optax transformation, for `optax.chain`, Flax's optimizers or your own loop.

    A gradient method needs only `update(grads, state)`. A solver with a line search or a trust region needs
    `update(grads, state, params, value=, grad=, value_fn=)`. It chooses its direction from `grads`, as earlier links
    of a chain have left them, and searches on `value_fn(params)`. Without `value` and `grad` it computes them.
    Other keywords go to `value_fn` if it names them. As everywhere in optax, conjugate complex gradients first.

    Args:
        solver: Any smooth solver.
        frozen: A prefix of the parameters with True for each part to hold fixed, or a function that returns one.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, jaxopt_lab as jl
        >>> f, x, optimizer = lambda x: jnp.sum((x - 3) ** 2), jnp.zeros(2), jl.as_optax(jl.Newton())
        >>> value, grad = jax.value_and_grad(f)(x)
        >>> updates, state = optimizer.update(grad, optimizer.init(x), x, value=value, grad=grad, value_fn=f)
        >>> print(jnp.allclose(optax.apply_updates(x, updates), 3))
        True
    """
    method = as_solver(solver)

    def init(params: PyTree) -> Any:
        active = widened(Partition.of(params, frozen).active(params))
        return method.first_moments(active) if isinstance(method, Rule) else method.first_memory(active)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, Any]:
        updates = jax.tree.map(jnp.asarray, updates)
        part = Partition.of(updates if params is None else params, frozen)
        if isinstance(method, Rule):
            change, state = method.update(part.active(updates), state, part.active(params), **extra)
        else:
            value_fn = extra.pop("value_fn", None)
            if value_fn is None or params is None:
                raise TypeError(
                    f"{type(solver).__name__} searches on the function, so it needs params and value_fn: "
                    "call update(grads, state, params, value=value, grad=grads, value_fn=f)."
                )
            require_function("value_fn", value_fn)
            inputs = (updates, state, params, extra.pop("value", None), extra.pop("grad", None))
            named = {name: value for name, value in extra.items() if accepts(value_fn, name)}
            change, state = call_compiled(_search, jax.tree.map(jnp.asarray, inputs), method, part, value_fn, named)
        change = cast_like(change, part.active(updates))
        return part.merged(change, jax.tree.map(jnp.zeros_like, updates)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _search(inputs: Any, solver: LineSearchSolver, part: Partition, value_fn: Any, named: dict[str, Any]) -> Any:
    updates, memory, params, value, grad = inputs
    x = widened(part.active(params))
    f = part.of_active(functools.partial(value_fn, **named) if named else value_fn, params)
    objective = solver.objective(f, x, (), False)
    flatten = objective.layout.flatten
    if value is None or grad is None:
        point = objective.at(flatten(x))
    else:
        point = Point(flatten(x), value.reshape(()).astype(objective.layout.dtype), flatten(part.active(grad)), None)
    steering = flatten(part.active(updates))
    # Where an earlier link has zeroed the gradient, it means to freeze the parameter.
    objective = objective.restricted((steering != 0) | (point.gradient == 0))
    taken = solver.stride(objective, point, memory, steering=steering)
    return objective.layout.unflatten(taken.point.x - point.x), taken.memory
