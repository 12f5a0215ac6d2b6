"""Honeybee mating."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick, pytree, static
from jaxopt_lab.core.inputs import require_count
from jaxopt_lab.core.tiles import when
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.genetic import bred
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.pool import FIRST_REACH, Pool, Run, adapted, rows, select_rows, typical_size
from jaxopt_lab.heuristics.space import Space

# One brood in so many is a stranger from outside the hive, which keeps the drones from all being the queen's sons.
_STRANGERS = 8


@pytree
@dataclasses.dataclass(frozen=True)
class HoneybeeMating(Heuristic):
    """The best point, the queen, mates with drones in flight and lays broods, which workers improve.

    She meets the drones in turn, and stores the sperm of one that is worse by d with chance `exp(-d / speed)`. Her
    speed starts at the mean of d, and falls with each meeting. Each brood mixes her with stored sperm. Workers try
    moves on every brood and keep the gains. A better brood becomes queen, and the broods are the next flight's drones.

    Args:
        slowing_rate: The share of her speed that the queen loses at each meeting.
        store_size: The most drones that she mates with in one flight.
        worker_steps: The moves tried on each brood.

    Examples:
        >>> import jax, jaxopt_lab as jl
        >>> print(jl.search(lambda x: -x.sum(), jl.Bits(40), jl.HoneybeeMating(), key=jax.random.key(0)).value)
        -40.0

    Reference:
        Abbass (2001).
    """

    slowing_rate: Any = 0.05
    store_size: int = static(8)
    worker_steps: int = static(6)

    least_population = 2
    needs = ("recombine",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("store_size", self.store_size, 1)
        require_count("worker_steps", self.worker_steps, 0)

    def default_population(self, space: Space) -> int:
        return 16

    def num_members(self, space: Space) -> int:
        """The queen, and then the broods."""
        return 1 + self.count(space)

    def first_memory(self, space: Space, dtype: Any) -> Array:
        """The reach of the workers' moves on each brood."""
        return jnp.full(self.count(space), FIRST_REACH)

    def standing(self, run: Run) -> Array:
        return run.members.values[:1]

    def patience(self, space: Space) -> int:
        return 10 * (1 + self.worker_steps) + 3 * super().patience(space)

    def update(self, key: Array, space: Space, run: Run, tried: Pool) -> tuple[Run, PyTree]:
        (for_work, for_flight), count = draws.split(key, 2), len(tried.values)
        queen, broods = (jax.tree.map(lambda leaf, part=part: leaf[part], run.members) for part in np.s_[:1, 1:])
        phase = run.age % (1 + self.worker_steps)
        gained = tried.values <= broods.values
        reaches = pick(phase == 0, run.memory, adapted(run.memory, gained[:, None]))
        broods, queen = broods.replaced(gained | (phase == 0), tried), queen.challenged(tried.best())
        tended = jax.vmap(space.nudge)(draws.split(for_work, count), broods.points, reaches)
        pending, reaches = when(
            phase == self.worker_steps, lambda: self._laid(for_flight, space, queen, broods), (tended, reaches)
        )
        members = jax.tree.map(lambda *parts: jnp.concatenate(parts), queen, broods)
        return run._replace(members=members, memory=reaches), pending

    def _laid(self, key: Array, space: Space, queen: Pool, drones: Pool) -> tuple[PyTree, Array]:
        count, mother = len(drones.values), rows(queen.points, 0)
        for_route, for_mating, for_fathers, for_births, for_strangers = draws.split(key, 5)
        places = jnp.arange(count, dtype=np.int32)
        turns, gaps = (places + draws.index(draws.uniform(for_route), count)) % count, drones.values - queen.values
        speeds = typical_size(gaps) * (1 - self.slowing_rate) ** turns
        mated = (gaps > 0) & (gaps < speeds * draws.exponential(for_mating, (count,)))
        stored = mated & (jnp.sum(mated & (turns < turns[:, None]), axis=1) < self.store_size)
        odds = jnp.broadcast_to(stored | ~jnp.any(stored), (count, count)).astype(np.float32)
        fathers = rows(drones.points, draws.weighted(for_fathers, odds))

        def brood(key: Array, father: PyTree) -> tuple[PyTree, Array]:
            child = bred(key, space, mother, father, np.True_, np.False_)
            return child, space.distance(mother, father) / 4

        broods, reaches = jax.vmap(brood)(draws.split(for_births, count), fathers)
        strange, strangers = places % _STRANGERS == _STRANGERS - 1, draws.split(for_strangers, count)
        return select_rows(strange, jax.vmap(space.sample)(strangers), broods), pick(strange, FIRST_REACH, reaches)
