"""`jl.tsp`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.implicit import constant
from jaxopt_lab.core.inputs import as_float, as_real, is_traced
from jaxopt_lab.core.result import Result
from jaxopt_lab.heuristics.annealing import SimulatedAnnealing
from jaxopt_lab.heuristics.ants import AntColony
from jaxopt_lab.heuristics.cost import Cost
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.permutations import Permutations, at
from jaxopt_lab.heuristics.running import explore
from jaxopt_lab.heuristics.search import suited
from jaxopt_lab.heuristics.tours import Tours

_MAX_CITIES = 10_000
_tours = jit_by_type(lambda distances: Tours.of(constant(distances)))


def tsp(
    distances: Any,
    solver: Heuristic | None = None,
    *,
    key: Any = None,
    x0: Any = None,
    max_evals: Any = None,
    target: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: Any = None,
) -> Result:
    """Look for the shortest round trip through all cities. `x` is their order from city 0, and `value` its length.

    Each tour that the method proposes is first shortened by 2-opt, Or-opt and swaps, and counts as one evaluation.

    Args:
        distances: An (n, n) matrix from row to column, for up to 10,000 cities. It need not be symmetric, infinity
            means that there is no road, and the diagonal is ignored.
        solver: `SimulatedAnnealing`, the default, or `HillClimbing`, `TabuSearch`, `GeneticAlgorithm`, `AntColony` or
            `HoneybeeMating`.
        x0: A tour to include in the first population.
        max_evals: By default it grows with the number of cities. It and the other options are as in `search`.

    Examples:
        >>> import jax, numpy as np, jaxopt_lab as jl
        >>> corners = np.array([[0, 0], [3, 4], [3, 0], [0, 4]])
        >>> print(jl.tsp(np.linalg.norm(corners[:, None] - corners, axis=2), key=jax.random.key(0)).value)
        14.0
    """
    distances = _read(distances)
    n, space = len(distances), _tours(distances)
    solver = suited(SimulatedAnnealing() if solver is None else solver, space)
    cost, start = Cost.of("length", _length, space.like, (distances,), False), None
    if x0 is not None:
        start = Permutations(n).read(x0)
    # An ant takes n steps among n cities, where another method changes a few roads.
    budget = min(30 * n, 4 * 10**9 // n**2) if isinstance(solver, AntColony) else min(200 * n, 150_000)
    limits = {"max_evals": max_evals, "target": target, "tol": tol, "max_steps": max_steps, "default_evals": budget}
    result = explore(solver, space, cost, start, key=key, history=history, progress=progress, state=state, **limits)
    return dataclasses.replace(result, state=result.state._replace(space=None))


def _read(distances: Any) -> Any:
    distances = as_float("distances", as_real("distances", distances))
    if distances.ndim != 2 or distances.shape[0] != distances.shape[1] or not distances.size:
        raise ValueError(
            f"distances must be a square matrix, but has shape {distances.shape}. "
            "For coordinates p, pass jnp.linalg.norm(p[:, None] - p, axis=2)."
        )
    if len(distances) > _MAX_CITIES:
        raise ValueError(f"distances has {len(distances)} cities, and the most is {_MAX_CITIES}.")
    if not is_traced(distances):
        host = np.asarray(distances)
        if not np.all((host > -np.inf) | np.eye(len(host), dtype=bool)):
            raise ValueError("distances holds NaN or minus infinity. For a missing road, use infinity.")
    return distances


def _length(order: Array, distances: Array) -> Array:
    return jnp.sum(at(distances, order, jnp.roll(order, -1))) if len(order) > 1 else jnp.zeros(())
