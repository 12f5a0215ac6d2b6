"""`jl.minimize` and `jl.maximize`: functions of pytrees, by a local or a global method."""

import functools
from collections.abc import Callable
from typing import Any

from jaxopt_lab.constrained import nonlinear
from jaxopt_lab.constrained.constraints import as_constraints
from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.result import Result
from jaxopt_lab.heuristics import search
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.multistart import MultiStart
from jaxopt_lab.smooth import minimize as unconstrained
from jaxopt_lab.smooth.solver import Solver


def minimize(
    f: Callable[..., Any],
    x0: PyTree,
    solver: Any = None,
    *,
    args: Any = (),
    bounds: Any = None,
    constraints: Any = (),
    gtol: Any = None,
    key: Any = None,
    max_evals: Any = None,
    target: Any = None,
    polish: Any = False,
    has_aux: bool = False,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: Any = None,
) -> Result:
    """Find a local minimum of `f(x, *args)`, or search for the lowest one with a heuristic or `MultiStart`.

    Args:
        f: A JAX function that returns one real number. All solvers but the heuristics differentiate it.
        x0: The start: an array or any pytree, real or complex.
        solver: One of ours, or any optax optimizer. By default BFGS up to 100 variables and L-BFGS beyond.
        args: Further arguments of `f`. New values of them compile nothing.
        bounds: A tuple `(lower, upper)` of scalars, arrays or pytrees. None means no limit, at any depth.
        constraints: A list of `jl.Equality(h)` and `jl.Inequality(g)`. The method is then sequential quadratic
            programming, `error` measures the KKT conditions, and the result has `multipliers`.
        gtol: Stop at `|gradient|_2 <= gtol`, in place of `tol`.
        key: A JAX random key, for a heuristic or `MultiStart`. Other solvers draw nothing.
        max_evals, target: What stops a heuristic. For these, and for its `tol` and `max_steps`, see `search`.
        polish: Finish a heuristic's search with this local solver, or with the default one if True. The status, `tol`
            and `gtol` are then that solver's, and its evaluations come on top of `max_evals`.
        has_aux: `f` returns `(value, aux)`, and the result holds `aux` at the solution.
        tol: The bound on `error`, the estimated relative distance to the minimum. By default 3e-6 in
            float32 and 1e-9 in float64, or what rounding allows. Zero runs exactly `max_steps`.
        max_steps: By default 10,000, or 1,000 with constraints.
        history: True records `value` and `error` at each step, and "x" the iterates too.
        progress: Show a progress bar.
        state: The `state` of an earlier result or of `solver.step`, to resume from in place of `x0`.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> def rosenbrock(p, a):
        ...     return 100 * (p["y"] - p["x"] ** 2) ** 2 + (a - p["x"]) ** 2
        >>> result = jl.minimize(rosenbrock, {"x": -1.2, "y": 1.0}, args=(2.0,))
        >>> print(f"{result.x['x']:.2f} {result.x['y']:.2f}", result.success)
        2.00 4.00 True
    """
    stopping = {"tol": tol, "max_steps": max_steps, "history": history, "progress": progress, "state": state}
    searching = {"key": key, "max_evals": max_evals, "target": target, "polish": polish}
    problem = {"args": args, "bounds": bounds, "constraints": constraints, "has_aux": has_aux}
    return _optimize(1, f, x0, solver, gtol=gtol, **problem, **searching, **stopping)


def maximize(f: Callable[..., Any], x0: PyTree, solver: Any = None, **options: Any) -> Result:
    """Find a local maximum of `f(x, *args)`. The options are those of `minimize`, and `value` is that of `f`.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.maximize(lambda x: 5 - (x - 3) ** 2, 0.0, bounds=(None, 2))
        >>> print(result.x, result.value)
        2.0 4.0
    """
    return _optimize(-1, f, x0, solver, **(minimize.__kwdefaults__ or {}) | options)


def _optimize(sign: int, f: Callable[..., Any], x0: PyTree, solver: Any, constraints: Any, **options: Any) -> Result:
    if isinstance(x0, Solver | Heuristic | MultiStart):
        raise TypeError(f"x0 must be the start, but is {x0!r}. The solver comes after it.")
    constraints = as_constraints(constraints)
    if isinstance(solver, Heuristic):
        if constraints:
            raise TypeError(
                f"{type(solver).__name__} takes no constraints but bounds. Use jl.MultiStart(), or add a penalty to f."
            )
        return search.optimize(sign, f, x0, solver, **options)
    for name, unset in (("max_evals", None), ("target", None), ("polish", False)):
        if options.pop(name) is not unset:
            raise TypeError(f"{name} is for a heuristic, such as jl.CMAES(), but solver is {solver!r}.")
    key = options.pop("key")
    solve: Callable[..., Result] = functools.partial(_locally, sign=sign, f=f, constraints=constraints, **options)
    if isinstance(solver, MultiStart):
        return solver.best(solve, x0, options["bounds"], key, options["state"], sign, bool(constraints))
    return solve(x0, solver)


def _locally(
    x0: PyTree, solver: Any, *, sign: int, f: Callable[..., Any], constraints: Any, gtol: Any, **options: Any
) -> Result:
    if not constraints:
        return unconstrained.optimize(sign, f, x0, solver, gtol=gtol, **options)
    if solver is not None:
        raise TypeError("With constraints, leave solver out: sequential quadratic programming is the one method.")
    if gtol is not None:
        raise ValueError("With constraints, the gradient does not vanish at a solution. Pass tol in place of gtol.")
    return nonlinear.optimize(sign, f, x0, constraints, **options)
