"""`jl.search`, and the part of `jl.minimize` that searches a box."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.result import Result
from jaxopt_lab.heuristics.annealing import SimulatedAnnealing
from jaxopt_lab.heuristics.cost import Cost
from jaxopt_lab.heuristics.genetic import GeneticAlgorithm
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.running import as_target, explore, judged
from jaxopt_lab.heuristics.space import Space
from jaxopt_lab.smooth import minimize as smooth


def search(
    cost: Callable[..., Any],
    space: Space,
    solver: Heuristic | None = None,
    *,
    key: Any = None,
    args: Any = (),
    x0: PyTree = None,
    max_evals: Any = None,
    target: Any = None,
    has_aux: bool = False,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: Any = None,
) -> Result:
    """Look for the point of a space with the least `cost(x, *args)`. The result is the best point seen, and no proof.

    Args:
        cost: A JAX function that returns one real number. NaN ranks last.
        space: `jl.Bits`, `jl.Integers`, `jl.Permutations` or your own `jl.Space`.
        solver: A heuristic. By default the genetic algorithm or, if the space cannot recombine, annealing.
        key: A JAX random key. A resumed run needs none.
        args: Further arguments of `cost`. New values of them compile nothing.
        x0: A point to include in the first population.
        max_evals: The most evaluations. With no `max_steps` either, 10,000 for each entry of a point, but from
            20,000 to a million.
        target: Stop at a value this low. A run that never reaches it ends in `MAX_STEPS`, and any other in `COMPLETED`.
        has_aux: `cost` returns `(value, aux)`, and the result holds `aux` at `x`.
        tol: Stop once `error`, the mean distance of a population from `x` as a share of the space, is this small.
        max_steps: The most populations after the first.
        history, progress, state: As in `minimize`. The history is that of the best point.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxopt_lab as jl
        >>> worth, weight = jnp.array([6, 10, 12]), jnp.array([1, 2, 3])
        >>> cost = lambda x: jnp.where(x @ weight <= 5, -x @ worth, jnp.inf)
        >>> print(jl.search(cost, jl.Bits(3), key=jax.random.key(0)).x)
        [0 1 1]
    """
    solver = suited(_default_solver(space) if solver is None else solver, space)
    limits = {"max_evals": max_evals, "target": target, "tol": tol, "max_steps": max_steps}
    function, start = Cost.of("cost", cost, space.like, args, has_aux), None if x0 is None else space.read(x0)
    return explore(solver, space, function, start, key=key, history=history, progress=progress, state=state, **limits)


def _default_solver(space: Any) -> Heuristic:
    return GeneticAlgorithm() if getattr(space, "recombine", None) else SimulatedAnnealing()


def suited(solver: Any, space: Space) -> Heuristic:
    if not isinstance(solver, Heuristic):
        raise TypeError(f"solver must be a heuristic, but got {solver!r}. {Heuristic.choices(space)}")
    solver.require_suited(space)
    return solver


def optimize(
    sign: int,
    f: Callable[..., Any],
    x0: PyTree,
    solver: Heuristic,
    *,
    args: Any,
    bounds: Any,
    has_aux: bool,
    polish: Any,
    gtol: Any,
    tol: Any,
    **options: Any,
) -> Result:
    region, x0 = solver.read_box(x0, bounds)
    cost = Cost.of("f", f, x0, args, has_aux, sign)
    if polish is False:
        if gtol is not None:
            raise ValueError(f"{type(solver).__name__} uses no gradient, so gtol needs polish=True.")
        return explore(solver, region, cost, x0, tol=tol, **options)
    found = jax.lax.stop_gradient(explore(solver, region, cost, x0, tol=None, **options))
    local = None if polish is True else polish
    polished = smooth.optimize(
        sign, f, found.state.x, local, args, bounds, gtol, has_aux, tol, None, False, False, None
    )
    return dataclasses.replace(
        polished,
        status=judged(polished.status, sign * polished.value, as_target(options["target"], cost)),
        num_steps=found.num_steps + polished.num_steps,
        num_evals=found.num_evals + polished.num_evals,
        history=found.history,
        state=found.state,
    )
