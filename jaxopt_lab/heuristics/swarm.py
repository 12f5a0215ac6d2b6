"""Particle swarms."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import pick, pytree
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.pool import Pool, Run, least, rows
from jaxopt_lab.heuristics.region import Region

_INFORMANTS = np.arange(-2, 3)


@pytree
@dataclasses.dataclass(frozen=True)
class PSO(Heuristic):
    """Each particle is drawn to its own best point p, and to the best g of five neighbours on a ring.

        v <- inertia v + cognitive r (p - x) + social s (g - x),  x <- x + v

    where r and s are uniform in each entry. A particle that meets a bound stops on it, and turns back at half speed.

    Examples:
        >>> import jax, jaxopt_lab as jl
        >>> best = jl.minimize(lambda x: abs(x - 2), 0.0, jl.PSO(), bounds=(-5, 5), key=jax.random.key(0))
        >>> print(f"{best.x:.3f}")
        2.000

    Reference:
        Kennedy and Eberhart (1995), with the constants of Clerc and Kennedy (2002).
    """

    inertia: Any = 0.7298
    cognitive: Any = 1.4962
    social: Any = 1.4962

    least_population = 2
    needs = ("relaxed",)

    def default_population(self, space: Any) -> int:
        return 16 if space.is_discrete else 8 * int(np.clip(space.size**0.5 + 1, 3, 8))

    def num_members(self, space: Region) -> int:
        return self.count(space)

    def patience(self, space: Region) -> int:
        return 50 + space.size

    def first_memory(self, space: Region, dtype: Any) -> Array:
        """The velocities."""
        return jnp.zeros((self.count(space), space.size), space.width.dtype)

    def update(self, key: Array, space: Region, run: Run, tried: Pool) -> tuple[Run, Array]:
        own, x, count = run.members.challenged(tried), tried.points, len(tried.values)
        places = np.arange(count, dtype=np.int32)
        nearby = jnp.stack([jnp.roll(own.values, -offset) for offset in _INFORMANTS], axis=1)
        guides = rows(own.points, (places + least(nearby) + int(_INFORMANTS[0])) % count)
        for_pulls, for_moves = draws.split(key, 2)
        r, s = draws.uniform(for_pulls, (2, *x.shape))
        velocity = self.inertia * run.memory + self.cognitive * r * (own.points - x) + self.social * s * (guides - x)
        velocity = velocity.astype(x.dtype)
        moved = x + velocity
        velocity = pick((moved < space.lower) | (moved > space.upper), -velocity / 2, velocity)
        return run._replace(members=own, memory=velocity), space.varied(for_moves, moved, own.points)
