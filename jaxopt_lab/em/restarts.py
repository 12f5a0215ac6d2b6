"""Racing several starts, so that a hopeless one does not crawl to its limit.

A start that has merged two clusters and split a third can take thousands of steps to settle. So the starts
run in rounds that double in length, and one that trails far behind the leader sits out. It rejoins if the
leader collapses.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import epsilon, pick, select, zeros_like
from jaxopt_lab.core.fixed_point import FixedPointState
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.em.rows import Rows

_FIRST_ROUND = 8
# A start sits out if it trails by more than this many times its gain in its last round, plus a margin.
_CATCH_UP = 10
_MARGIN = 2.0


def race(
    advance: Callable[[FixedPointState, Array], Result], starts: FixedPointState, rows: Rows, max_steps: Array
) -> tuple[Array, Result]:
    """The index and result of the best of `starts`, where `advance(state, steps)` continues one of them."""
    advance_all = jax.vmap(advance)
    count = len(starts.slowness)
    blank = zeros_like(jax.eval_shape(advance_all, starts, jnp.zeros(count, np.int32)))

    def next_round(carry: Any) -> Any:
        old, gains, active, length = carry
        new = advance_all(old.state, pick(active, jnp.minimum(length, max_steps - old.num_steps), 0))
        new = dataclasses.replace(new, num_steps=old.num_steps + new.num_steps, num_evals=old.num_evals + new.num_evals)
        gains = pick(active, new.value - old.value, gains)
        new = jax.vmap(select)(active, new, old)
        paused = (new.status == Status.MAX_STEPS) | (new.status == Status.COMPLETED)
        gaps = new.value[_leader(new, rows)] - new.value
        active = paused & (new.num_steps < max_steps) & (gaps <= _CATCH_UP * jnp.abs(gains) + _MARGIN)
        return new, gains, active, 2 * jnp.minimum(length, 2**29)

    first = dataclasses.replace(blank, value=blank.value - jnp.inf, state=starts)
    carry = (first, blank.value, jnp.ones(count, bool), jnp.int32(_FIRST_ROUND))
    results = lax.while_loop(lambda carry: jnp.any(carry[2]), next_round, carry)[0]
    best = _leader(results, rows)
    return best, jax.tree.map(lambda leaf: leaf[best], results)


def empty_components(weights: Array, rows: Rows) -> Array:
    """The components that explain far less than the lightest row."""
    return weights * jnp.sum(rows.weights) < 1e-3 * jnp.min(pick(rows.weights > 0, rows.weights, 1))


def _leader(results: Result, rows: Rows) -> Array:
    """The likeliest run among those with the fewest faults. Collapse buys any likelihood, so it counts most."""
    empty = empty_components(results.x["weights"], rows)
    faults = (empty.shape[1] + 1) * jnp.sum(results.aux, axis=(1, 2)) + jnp.sum(empty, axis=1)
    faults = pick(results.status == Status.NONFINITE, np.iinfo(np.int32).max, faults)
    values = pick(faults == jnp.min(faults), results.value, -jnp.inf)
    # Of runs that differ by rounding, take the first that converged, so that rounding does not reorder components.
    tied = values >= jnp.max(values) - 16 * epsilon(values.dtype) * jnp.abs(jnp.max(values))
    return jnp.argmax(tied * (1 + (results.status == Status.CONVERGED)))
