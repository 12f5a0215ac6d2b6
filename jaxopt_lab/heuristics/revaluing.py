"""Bringing the values that a search remembers up to date, since the problem may have changed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lab.core.arrays import PyTree, epsilon, pick
from jaxopt_lab.heuristics.cost import Cost
from jaxopt_lab.heuristics.pool import Pool, rows
from jaxopt_lab.heuristics.space import Space


def num_revalued(num_members: int, count: int) -> int:
    return (num_members // count + 1) * count


def revalued(cost: Cost, view: Space, count: int, state: Any) -> tuple[Any, PyTree, int]:
    """`state` with true values for its best point and its members, that point's aux, and the evaluations made."""
    members = state.run.members
    held = jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), view.encode(state.x), members.points)
    size, total = len(members.values), num_revalued(len(members.values), count)
    held = jax.vmap(view.settle)(held)
    points = jax.vmap(view.decode)(held)
    # In batches of the usual size, an unchanged function rounds as it did, and the run goes on as if never stopped.
    batches = rows(points, np.minimum(np.arange(total), size).reshape(-1, count))
    values, aux = jax.tree.map(lambda leaf: leaf.reshape(total, *leaf.shape[2:]), lax.map(cost, batches))
    values, before = values[: size + 1].astype(state.value.dtype), jnp.append(state.value, members.values)
    same = jnp.abs(values - before) <= 4 * epsilon(values.dtype) * jnp.abs(values)
    values = pick(same & jnp.isfinite(values), before, values)
    # Members that were never evaluated only hold places.
    ranked = pick(jnp.isnan(values[1:]) | (members.values == np.inf), np.inf, values[1:])
    changed = jnp.any(ranked != members.values)
    run = state.run._replace(
        members=Pool(jax.tree.map(lambda leaf: leaf[1:], held), ranked), record=pick(changed, np.inf, state.run.record)
    )
    return state._replace(x=rows(points, 0), value=values[0], run=run), rows(aux, 0), total
