"""Hill climbing."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick, pytree
from jaxopt_lab.heuristics.heuristic import Heuristic, neighbours
from jaxopt_lab.heuristics.pool import FIRST_REACH, Pool, Run, adapted
from jaxopt_lab.heuristics.space import Space


@pytree
@dataclasses.dataclass(frozen=True)
class HillClimbing(Heuristic):
    """Moves to the best of some random neighbours unless it is worse, and starts anew at a local minimum.

    In a box, the length of the moves follows their success.

    Examples:
        >>> import jax, jaxopt_lab as jl
        >>> print(jl.search(lambda x: -x.sum(), jl.Bits(6), jl.HillClimbing(), key=jax.random.key(0)).x)
        [1 1 1 1 1 1]
    """

    def default_population(self, space: Space) -> int:
        return 8

    def first_memory(self, space: Space, dtype: Any) -> Array:
        return jnp.asarray(FIRST_REACH)

    def update(self, key: Array, space: Space, run: Run, tried: Pool) -> tuple[Run, PyTree]:
        reach = pick(run.age > 0, adapted(run.memory, tried.values <= run.members.values, run.restarts), run.memory)
        current = run.members.challenged(tried.best())
        return run._replace(members=current, memory=reach), neighbours(key, space, current, len(tried.values), reach)
