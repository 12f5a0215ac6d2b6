"""`jl.dp.finite_horizon`: backward induction."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxopt_lab.core.arrays import pick
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.inputs import as_args, as_array, as_float, is_traced, require_count
from jaxopt_lab.core.paths import walk
from jaxopt_lab.core.result import Status
from jaxopt_lab.core.staging import stage
from jaxopt_lab.discrete import bellman
from jaxopt_lab.discrete.bellman import PolicyResult


def finite_horizon(
    costs: Any,
    transitions: Any = None,
    *,
    horizon: int | None = None,
    start: Any = 0,
    terminal: Any = 0.0,
    args: Any = (),
    maximize: bool = False,
) -> PolicyResult:
    """Minimize the expected sum of the costs of `horizon` decisions, and of the state that they end in.

    Args:
        costs: An array (state, action), or (time, state, action). Infinity forbids an action. Or a function
            `costs(t, *args)` that returns the pair `(costs, transitions)` of one stage, so that no table is stored.
        transitions: Integer next states (state, action), or probabilities (state, action, next state). Either may
            have a first axis of time. A next state out of range forbids the action.
        horizon: The number of decisions, if no array has an axis of time.
        start: The state at time 0, or None for the best one.
        terminal: The cost of ending in each state.
        args: Further arguments of the function.
        maximize: The costs are rewards, and minus infinity forbids.

    Returns:
        `values` (horizon + 1, state), `policy` (horizon, state), and from `start` the `value`, the states in `path`
        and the actions in `x`. Where transitions are random, the path takes the likeliest state at each step.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.dp.finite_horizon([[3, 5], [1, 0]], [[0, 1], [1, 0]], horizon=3)
        >>> print(result.value, result.x, result.path)
        6.0 [1 0 1] [0 1 1 0]
    """
    if horizon is not None:
        require_count("horizon", horizon, 1)
    if callable(costs):
        if transitions is not None or horizon is None:
            raise TypeError("If costs is a function, give horizon, and return the transitions from that function.")
        tables: Any = stage(_checked, np.int32(0), (costs, as_args(args)))
        states = tables.program.output[0].shape[0]
    else:
        tables, horizon = _read_tables(costs, transitions, horizon, maximize)
        states = tables.args[0].shape[-2]
    if horizon * states > bellman.MAX_TABLE:
        raise ValueError(
            f"horizon times the number of states may be up to {bellman.MAX_TABLE}, but is {horizon * states}."
        )
    terminal = terminal if isinstance(terminal, float) else bellman.read_costs("terminal", terminal, maximize)
    if np.shape(terminal) not in ((), (states,)):
        raise ValueError(
            f"terminal must have one entry for each of the {states} states, but has shape {terminal.shape}."
        )
    return _solve(tables, terminal, start if start is None else read_state("start", start, states), horizon, maximize)


def read_state(name: str, state: Any, count: int) -> Any:
    state = as_array(name, state)
    if state.shape or not jnp.issubdtype(state.dtype, jnp.integer):
        raise TypeError(f"{name} must be one integer, but got {state!r}. Use jax.vmap for several.")
    if not is_traced(state) and not 0 <= int(state) < count:
        raise ValueError(f"{name} must be from 0 to {count - 1}, but got {state}.")
    return state.astype(np.int32)


def _read_tables(costs: Any, transitions: Any, horizon: int | None, maximize: bool) -> tuple[Partial, int]:
    costs = bellman.read_costs("costs", costs, maximize)
    if costs.ndim not in (2, 3) or not costs.size or transitions is None:
        raise ValueError(
            f"costs must be (state, action) or (time, state, action), with transitions. It is {costs.shape}."
        )
    lengths = {len(costs)} if costs.ndim == 3 else set()
    transitions = as_array("transitions", transitions)
    if transitions.ndim == 4 and costs.ndim == 3 and len(transitions) != len(costs):
        raise ValueError(f"costs has {len(costs)} stages, but transitions has {len(transitions)}.")
    transitions, certain = bellman.read_transitions(transitions, costs, staged=True)
    lengths |= {len(transitions)} if transitions.ndim == 4 - certain else set()
    lengths |= set() if horizon is None else {horizon}
    if len(lengths) != 1:
        raise ValueError(f"horizon and the axes of time must give one number of stages, but give {sorted(lengths)}.")
    return Partial(_look_up, costs, transitions), lengths.pop()


def _look_up(costs: Array, transitions: Array, t: Array) -> tuple[Array, Array]:
    timeless = 2 if jnp.issubdtype(transitions.dtype, jnp.integer) else 3
    return costs[t] if costs.ndim == 3 else costs, transitions[t] if transitions.ndim > timeless else transitions


def _checked(t: Array, function: Any, args: Any) -> tuple[Array, Array]:
    tables = function(t, *args)
    if not isinstance(tables, tuple | list) or len(tables) != 2 or jnp.asarray(tables[0]).ndim != 2:
        raise TypeError("costs(t) must return (costs, transitions), with costs of shape (state, action).")
    costs = as_float("costs", tables[0])
    return jnp.asarray(costs), jnp.asarray(bellman.read_transitions(tables[1], costs, staged=False)[0])


@functools.partial(jit_by_type, static_argnums=(3, 4))
def _solve(tables: Any, terminal: Array, start: Array | None, horizon: int, maximize: bool) -> PolicyResult:
    sign, times = -1 if maximize else 1, jnp.arange(horizon, dtype=np.int32)
    shapes = jax.eval_shape(tables, times[0])
    final = jnp.broadcast_to(sign * terminal, shapes[0].shape[:1]).astype(jnp.result_type(*shapes, terminal))

    def backup(later: Array, t: Array) -> tuple[Array, Any]:
        costs, transitions = tables(t)
        values, actions = bellman.best(bellman.outlook(sign * costs, transitions, later))
        chosen = transitions[jnp.arange(len(actions)), actions]
        if chosen.ndim == 1:
            return values, (values, actions, chosen.astype(np.int32), True)
        proper = bellman.is_stochastic(values, chosen)
        return values, (values, actions, jnp.argmax(chosen, axis=1).astype(np.int32), proper)

    first, (values, policy, following, proper) = bellman.backward(backup, final, times)
    start = bellman.best(first)[1] if start is None else start
    end, path = walk(lambda state, successors: jnp.clip(successors[state], 0, len(final) - 1), start, following)
    value = first[start]
    broken = ~jnp.all(values > -jnp.inf) | ~jnp.all(proper) | (start < 0) | (start >= len(final))
    return PolicyResult(
        policy[times, path],
        **bellman.exact(sign * value, horizon, (broken, Status.NONFINITE), (value == jnp.inf, Status.INFEASIBLE)),
        values=sign * jnp.concatenate([values, final[None]]),
        policy=pick(values == jnp.inf, -1, policy),
        path=jnp.append(path, end),
    )
