"""A genetic algorithm."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick, pytree, select
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.pool import Pool, Run, rows
from jaxopt_lab.heuristics.space import Space


@pytree
@dataclasses.dataclass(frozen=True)
class GeneticAlgorithm(Heuristic):
    """Each member breeds with the winner of a tournament of two, and its child replaces it unless the child is worse.

    So the best is never lost, and no member takes over the population at once.

    Args:
        crossover_rate: The chance that a child mixes both parents.
        mutation_rate: The chance that it then makes a move. A copy of a parent always does.

    Examples:
        >>> import jax, jaxopt_lab as jl
        >>> print(jl.search(lambda x: -x.sum(), jl.Bits(40), jl.GeneticAlgorithm(), key=jax.random.key(0)).value)
        -40.0

    Reference:
        Holland (1975), with the replacement of Mahfoud's crowding (1992).
    """

    crossover_rate: Any = 0.8
    mutation_rate: Any = 0.3

    least_population = 2
    needs = ("recombine",)

    def default_population(self, space: Space) -> int:
        return 8 * int(np.clip(space.size**0.5 + 1, 3, 8))

    def num_members(self, space: Space) -> int:
        return self.count(space)

    def update(self, key: Array, space: Space, run: Run, tried: Pool) -> tuple[Run, PyTree]:
        members, count = run.members.challenged(tried), len(tried.values)

        def child(key: Array, place: Array, own: PyTree) -> PyTree:
            for_choices, for_birth = draws.split(key, 2)
            shares = draws.uniform(for_choices, (4,))
            rivals = draws.other_index(shares[:2], count, place)
            first, second = rows(members.values, rivals)
            mate = rows(members.points, pick(first <= second, *rivals))
            return bred(for_birth, space, own, mate, shares[2] < self.crossover_rate, shares[3] < self.mutation_rate)

        children = jax.vmap(child)(draws.split(key, count), jnp.arange(count, dtype=np.int32), members.points)
        return run._replace(members=members), children


def bred(key: Array, space: Space, x: PyTree, y: PyTree, crossing: Any, mutating: Any) -> PyTree:
    """A child of `x` that is a copy of neither parent."""
    for_crossing, for_mutation = draws.split(key, 2)
    child = select(crossing, space.recombine(for_crossing, x, y), x)
    copied = (space.distance(child, x) == 0) | (space.distance(child, y) == 0)
    return select(mutating | copied, space.nudge(for_mutation, child, space.distance(x, y) / 2), child)
