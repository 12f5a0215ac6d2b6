"""Tabu search."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick, pytree
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.heuristic import Heuristic, neighbours
from jaxopt_lab.heuristics.pool import FIRST_REACH, Pool, Run, least, rows
from jaxopt_lab.heuristics.space import Space
from jaxopt_lab.linear.dense import row_sums


class Taboos(NamedTuple):
    left: Array  # what each trait was before it last changed
    until: Array  # the age at which it may be that again


@pytree
@dataclasses.dataclass(frozen=True)
class TabuSearch(Heuristic):
    """Always moves to the best of some random neighbours, but not to one that undoes a recent change.

    A move is tabu if it puts back half or more of the entries that it changes, unless it beats the run's best value.

    Args:
        tenure: For how many steps, on average, a change stands. By default it follows the space's size.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxopt_lab as jl
        >>> cost = lambda x: jnp.abs(x - jnp.arange(5)[::-1]).sum()
        >>> print(jl.search(cost, jl.Permutations(5), jl.TabuSearch(), key=jax.random.key(0)).x)
        [4 3 2 1 0]

    Reference:
        Glover (1989).
    """

    tenure: Any = None

    def suits(self, space: Space) -> bool:
        return space.is_discrete

    def default_population(self, space: Space) -> int:
        return space.neighbours_at_once

    def patience(self, space: Space) -> int:
        return space.size + super().patience(space)

    def first_memory(self, space: Space, dtype: Any) -> Taboos:
        traits = jax.eval_shape(lambda space, point: space.traits(space.encode(point)), space, space.like)
        return Taboos(jnp.zeros(traits.shape, traits.dtype), jnp.zeros(traits.shape, np.int32))

    def update(self, key: Array, space: Space, run: Run, tried: Pool) -> tuple[Run, PyTree]:
        for_tenure, for_moves = draws.split(key, 2)
        now, then = space.traits(rows(run.members.points, 0)), jax.vmap(space.traits)(tried.points)
        changed = then != now
        undone = changed & (then == run.memory.left) & (run.age < run.memory.until)
        votes = row_sums(2 * undone.astype(np.int32) - changed)
        allowed = pick((votes < 0) | (tried.values < run.record), tried.values, np.inf)
        choice = least(allowed)
        moving = (rows(allowed, choice) < np.inf) | (run.members.values[0] == np.inf)
        current = run.members.replaced(moving, tried.taken(choice[None]))

        tenure = 0.5 + space.size**0.5 / 5 if self.tenure is None else self.tenure
        until = run.age + 1 + (tenure * (0.5 + draws.uniform(for_tenure)) + 0.5).astype(np.int32)
        banned = rows(changed, choice) & moving & (run.age > 0)
        taboos = Taboos(pick(banned, now, run.memory.left), pick(banned, until, run.memory.until))
        proposals = neighbours(for_moves, space, current, len(tried.values), jnp.asarray(FIRST_REACH))
        return run._replace(members=current, memory=taboos), proposals
