"""Simulated annealing."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick, pytree
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.heuristic import PROGRESS, Heuristic, neighbours
from jaxopt_lab.heuristics.pool import FIRST_REACH, Pool, Run, adapted, least, typical_size
from jaxopt_lab.heuristics.space import Space


class Heat(NamedTuple):
    temperature: Array  # zero until some move has changed the value
    reach: Array


@pytree
@dataclasses.dataclass(frozen=True)
class SimulatedAnnealing(Heuristic):
    """Accepts a move that is worse by d with chance `exp(-d / T)`, while the temperature T falls geometrically.

    Of several accepted neighbours it takes the one that passed by most, so `population_size=1` is the classical method.
    A run that has frozen is followed by one that cools half as fast. So no budget need be known in advance.

    Args:
        temperature: The first T of each run. By default, the mean change in value over its first moves.
        cooling_rate: The share of T that each step of the first run removes. By default it follows the space's size.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxopt_lab as jl
        >>> f = lambda x: x**2 / 20 - jnp.cos(x)
        >>> best = jl.minimize(f, 25.0, jl.SimulatedAnnealing(), bounds=(-30, 30), key=jax.random.key(0))
        >>> print(f"{best.value:.3f}")
        -1.000

    Reference:
        Kirkpatrick, Gelatt and Vecchi (1983).
    """

    temperature: Any = None
    cooling_rate: Any = None

    def default_population(self, space: Space) -> int:
        return 8

    def first_memory(self, space: Space, dtype: Any) -> Heat:
        return Heat(jnp.asarray(0 if self.temperature is None else self.temperature, dtype), jnp.asarray(FIRST_REACH))

    def update(self, key: Array, space: Space, run: Run, tried: Pool) -> tuple[Run, PyTree]:
        for_acceptance, for_moves = draws.split(key, 2)
        (temperature, reach), value, count = run.memory, run.members.values, len(tried.values)
        if self.temperature is None:
            temperature = pick(temperature == 0, typical_size(tried.values - value), temperature)
        handicapped = tried.values - temperature * draws.exponential(for_acceptance, (count,))
        accepted = handicapped <= value
        current = run.members.replaced(jnp.any(accepted), tried.taken(least(handicapped)[None]))

        rate = 1 / (3 + space.num_neighbours / count / 4) if self.cooling_rate is None else self.cooling_rate
        cooled = temperature * (1 - rate * jnp.exp2(-run.restarts.astype(np.float32)))
        cooled = pick(temperature > 0, jnp.maximum(cooled, jnp.finfo(value.dtype).tiny), 0).astype(value.dtype)
        heat = Heat(cooled, pick(run.age > 0, adapted(reach, accepted, run.restarts), reach))
        # While the chain can still climb, it has not frozen, whether or not it sets records.
        climbed = PROGRESS * (current.values - run.record) < current.values - value
        run = run._replace(members=current, memory=heat, record=pick(climbed, np.inf, run.record))
        return run, neighbours(for_moves, space, current, count, heat.reach)
