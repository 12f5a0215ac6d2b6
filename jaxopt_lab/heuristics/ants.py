"""An ant colony."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick, pytree
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.pool import Pool, Run, rows
from jaxopt_lab.heuristics.space import Space

# In every so many steps, the run's best ant lays the trail in place of the step's.
_BEST_EVERY = 3


@pytree
@dataclasses.dataclass(frozen=True)
class AntColony(Heuristic):
    """Ants build points choice by choice, led by trails. The trails evaporate, and the best ant renews its own.

    No trail falls below a floor, at which an ant still strays about once from the beaten path. What an ant lays does
    not depend on its value, so neither does the search on the objective's units.

    Args:
        evaporation_rate: The share of each trail that a step removes.

    Examples:
        >>> import jax, jaxopt_lab as jl
        >>> print(jl.search(lambda x: -x.sum(), jl.Bits(40), jl.AntColony(), key=jax.random.key(0)).value)
        -40.0

    Reference:
        The MAX-MIN ant system of Stützle and Hoos (2000).
    """

    evaporation_rate: Any = 0.1

    needs = ("footprint", "construct")

    def default_population(self, space: Space) -> int:
        return 16

    def patience(self, space: Space) -> int:
        return 50 + super().patience(space)

    def first_memory(self, space: Space, dtype: Any) -> Array:
        trails = jax.eval_shape(lambda space, point: space.footprint(space.encode(point)), space, space.like)
        return jnp.full(trails.shape, 1 / trails.shape[-1], trails.dtype)

    def update(self, key: Array, space: Space, run: Run, tried: Pool) -> tuple[Run, PyTree]:
        leader = tried.best()
        best = run.members.challenged(leader)
        layer = leader.replaced(run.age % _BEST_EVERY == 0, best)
        trails = run.memory + self.evaporation_rate * (space.footprint(rows(layer.points, 0)) - run.memory)
        floor = min(1.5 / (space.size * max(trails.shape[-1] - 1, 1)), 0.25)
        trails = pick(trails < floor, floor, trails).astype(run.memory.dtype)
        ants = jax.vmap(space.construct, (0, None))(draws.split(key, len(tried.values)), trails)
        return run._replace(members=best, memory=trails), ants
