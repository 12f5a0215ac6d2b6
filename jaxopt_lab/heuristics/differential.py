"""Differential evolution."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import pick, pytree, ratio
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.pool import Pool, Run, least, rows
from jaxopt_lab.heuristics.region import Region

# The best of so many random members is about as good as one drawn from the best fifth.
_RIVALS = 8
_LEARNING = 0.1


class Habits(NamedTuple):
    """Pairs of a differential weight and a crossover rate."""

    usual: Array  # (2,)
    tried: Array  # (2, population), by the pending trials


@pytree
@dataclasses.dataclass(frozen=True)
class DifferentialEvolution(Heuristic):
    """Each member x is challenged by a mix of its entries and those of `x + weight (good - x + a - b)`.

    `good` is one of the best members, and a and b are any. An entry that leaves the box goes halfway to the bound.

    Args:
        weight, crossover_rate: The factor above, and the chance that an entry comes from the mutant. By default each
            trial draws its own, near those that have lately succeeded.

    Examples:
        >>> import jax, jaxopt_lab as jl
        >>> solver = jl.DifferentialEvolution()
        >>> print(f"{jl.minimize(lambda x: abs(x - 2), 0.0, solver, bounds=(-5, 5), key=jax.random.key(0)).x:.3f}")
        2.000

    Reference:
        Storn and Price (1997), adapted as in the JADE of Zhang and Sanderson (2009).
    """

    weight: Any = None
    crossover_rate: Any = None

    least_population = 4
    needs = ("relaxed",)

    def default_population(self, space: Any) -> int:
        return 24 if space.is_discrete else 8 * int(np.clip(2 * space.size**0.5, 3, 24))

    def num_members(self, space: Region) -> int:
        return self.count(space)

    def patience(self, space: Region) -> int:
        return 30 + space.size

    def first_memory(self, space: Region, dtype: Any) -> Habits:
        usual = jnp.array([0.6, 0.8], np.float32)
        return Habits(usual, jnp.broadcast_to(usual[:, None], (2, self.count(space))))

    def update(self, key: Array, space: Region, run: Run, tried: Pool) -> tuple[Run, Array]:
        for_habits, for_members, for_entries, for_moves = draws.split(key, 4)
        members, (count, size) = run.members.challenged(tried), tried.points.shape
        habits = self._learned(for_habits, run.memory, tried.values < run.members.values)
        (weight, rate), x = habits.tried[:, :, None], members.points

        shares, places = draws.uniform(for_members, (count, _RIVALS + 3)), jnp.arange(count, dtype=np.int32)
        rivals = draws.index(shares[:, 3:], count)
        good = rows(rivals, (places, least(rows(members.values, rivals))))
        a = draws.other_index(shares[:, 0], count, places)
        b = draws.other_index(shares[:, 1], count, a)
        mutant = x + weight * (rows(x, good) - x + rows(x, a) - rows(x, b))
        inside = jnp.clip(mutant, space.lower, space.upper)
        mutant = pick(mutant == inside, mutant, x + (inside - x) / 2)
        certain = jnp.arange(size, dtype=np.int32) == draws.index(shares[:, 2:3], size)
        trials = pick(certain | (draws.uniform(for_entries, x.shape) < rate), mutant, x)
        return run._replace(members=members, memory=habits), space.varied(for_moves, trials, x)

    def _learned(self, key: Array, habits: Habits, succeeded: Array) -> Habits:
        # Weighting each by itself offsets the easy success of timid trials.
        say = succeeded * habits.tried
        lately = ratio(jnp.sum(say * habits.tried, axis=1), jnp.sum(say, axis=1), habits.usual)
        usual = habits.usual + _LEARNING * (lately - habits.usual)
        shares = draws.uniform(key, habits.tried.shape) - 0.5
        heavy_tailed = shares / (0.25 - shares**2)
        weight, rate = jnp.clip(usual[0] + 0.075 * heavy_tailed[0], 0.1, 1), usual[1] + 0.04 * heavy_tailed[1]
        rate = jnp.clip(rate, 0, 1)
        chosen = ((weight, self.weight), (rate, self.crossover_rate))
        return Habits(usual, jnp.stack([own if fixed is None else jnp.full_like(own, fixed) for own, fixed in chosen]))
