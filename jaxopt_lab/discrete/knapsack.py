"""`jl.dp.knapsack`."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import is_finite, pick
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.inputs import as_float, as_real, is_traced, require_finite
from jaxopt_lab.core.paths import walk
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.discrete import bellman


def knapsack(values: Any, weights: Any, capacity: int) -> Result:
    """Choose the items of greatest total value whose weights sum to at most `capacity`. None is taken twice.

    Args:
        values: One number for each item.
        weights: Whole numbers, zero or more. For others, use `jl.linprog` with `integrality`.
        capacity: A whole number. It sets the size of the table, so it cannot be traced.

    Returns:
        In `x`, whether each item is taken, and in `value` their total.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.dp.knapsack([60, 100, 120], [10, 20, 30], 50)
        >>> print(result.x, result.value)
        [False  True  True] 220.0
    """
    values, weights, capacity = as_real("values", values), as_real("weights", weights), as_real("capacity", capacity)
    if values.ndim != 1 or weights.shape != values.shape:
        raise ValueError(
            f"values and weights must be vectors of one length, but have {values.shape} and {weights.shape}."
        )
    if is_traced(capacity) or capacity.shape:
        raise TypeError("capacity must be one concrete number, since it sets the size of the table.")
    if not 0 <= capacity < np.inf:
        raise ValueError(f"capacity must be finite and zero or more, but got {capacity}.")
    require_finite("values", values)
    room = int(capacity)
    if not is_traced(weights):
        weights = np.asarray(weights)
        require_finite("weights", weights)
        if not _is_whole(weights):
            raise ValueError(
                "weights must be whole numbers, zero or more. For others, use jl.linprog with integrality."
            )
        weights = np.minimum(weights.astype(float), room + 1)
    if (len(values) + 1) * (room + 1) > bellman.MAX_TABLE:
        raise ValueError(f"items times capacity may be up to {bellman.MAX_TABLE}. Use jl.linprog with integrality.")
    # Whole values are summed exactly, where float32 would round totals above 16 million.
    exact = not is_traced(values) and values.dtype.kind in "biu" and np.abs(np.asarray(values, float)).sum() < 2**31
    return _solve(
        values.astype(np.int32) if exact else as_float("values", values),
        weights if is_traced(weights) else weights.astype(np.int32),
        room,
    )


def _is_whole(weights: Any) -> Any:
    return ((weights >= 0) & (weights % 1 == 0)).all()


@functools.partial(jit_by_type, static_argnums=2)
def _solve(values: Array, weights: Array, capacity: int) -> Result:
    broken = ~(is_finite(values) & _is_whole(weights))
    weights = jnp.minimum(weights.astype(jnp.promote_types(weights.dtype, np.int32)), capacity + 1).astype(np.int32)
    rooms = jnp.arange(capacity + 1, dtype=np.int32)

    def backup(later: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        value, weight = item
        taken = value + lax.dynamic_slice_in_dim(jnp.concatenate([later, later]), capacity + 1 - weight, capacity + 1)
        better = (rooms >= weight) & (taken > later)
        return pick(better, taken, later), better

    _, policy = bellman.backward(backup, jnp.zeros(capacity + 1, values.dtype), (lax.stop_gradient(values), weights))
    _, left = walk(lambda room, item: room - item[0][room] * item[1], jnp.int32(capacity), (policy, weights))
    x = policy[jnp.arange(len(values)), left]
    total = jnp.sum(pick(x, values, 0)).astype(jnp.result_type(values, 1.0))
    return Result(x, **bellman.exact(total, len(values), (broken, Status.NONFINITE)))
