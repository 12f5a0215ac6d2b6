"""`jl.minimize` and `jl.maximize`: smooth functions of pytrees, with constraints or without."""

from collections.abc import Callable
from typing import Any

from jaxopt_lab.constrained import nonlinear
from jaxopt_lab.constrained.constraints import as_constraints
from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.result import Result
from jaxopt_lab.smooth import minimize as unconstrained


def minimize(
    f: Callable[..., Any],
    x0: PyTree,
    solver: Any = None,
    *,
    args: Any = (),
    bounds: Any = None,
    constraints: Any = (),
    gtol: Any = None,
    has_aux: bool = False,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: Any = None,
) -> Result:
    """Find a local minimum of `f(x, *args)`.

    Args:
        f: A differentiable JAX function that returns one real number.
        x0: The start: an array or any pytree, real or complex.
        solver: One of ours, or any optax optimizer. By default BFGS up to 100 variables and L-BFGS beyond.
        args: Further arguments of `f`. New values of them compile nothing.
        bounds: A tuple `(lower, upper)` of scalars, arrays or pytrees. None means no limit, at any depth.
        constraints: A list of `jl.Equality(h)` and `jl.Inequality(g)`. The method is then sequential quadratic
            programming, `error` measures the KKT conditions, and the result has `multipliers`.
        gtol: Stop at `|gradient|_2 <= gtol`, in place of `tol`.
        has_aux: `f` returns `(value, aux)`, and the result holds `aux` at the solution.
        tol: The bound on `error`, the estimated relative distance to the minimum. By default 3e-6 in
            float32 and 1e-9 in float64, or what rounding allows. Zero runs exactly `max_steps`.
        max_steps: By default 10,000, or 1,000 with constraints.
        history: True records `value` and `error` at each step, and "x" the iterates too.
        progress: Show a progress bar.
        state: The `state` of an earlier result or of `solver.step`, to resume from in place of `x0`.

    Example:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> def rosenbrock(p, a):
        ...     return 100 * (p["y"] - p["x"] ** 2) ** 2 + (a - p["x"]) ** 2
        >>> result = jl.minimize(rosenbrock, {"x": -1.2, "y": 1.0}, args=(2.0,))
        >>> print(f"{result.x['x']:.2f} {result.x['y']:.2f}", result.success)
        2.00 4.00 True
    """
    stopping = {"tol": tol, "max_steps": max_steps, "history": history, "progress": progress, "state": state}
    return _optimize(1, f, x0, solver, constraints, gtol, args=args, bounds=bounds, has_aux=has_aux, **stopping)


def maximize(f: Callable[..., Any], x0: PyTree, solver: Any = None, **options: Any) -> Result:
    """Find a local maximum of `f(x, *args)`. The options are those of `minimize`, and `value` is that of `f`.

    Example:
        >>> import jaxopt_lab as jl
        >>> result = jl.maximize(lambda x: 5 - (x - 3) ** 2, 0.0, bounds=(None, 2))
        >>> print(result.x, result.value)
        2.0 4.0
    """
    return _optimize(-1, f, x0, solver, **(minimize.__kwdefaults__ or {}) | options)


def _optimize(
    sign: int, f: Callable[..., Any], x0: PyTree, solver: Any, constraints: Any, gtol: Any, **options: Any
) -> Result:
    constraints = as_constraints(constraints)
    if not constraints:
        return unconstrained.optimize(sign, f, x0, solver, gtol=gtol, **options)
    if solver is not None:
        raise TypeError("With constraints, leave solver out: sequential quadratic programming is the one method.")
    if gtol is not None:
        raise ValueError("With constraints, the gradient does not vanish at a solution. Pass tol in place of gtol.")
    return nonlinear.optimize(sign, f, x0, constraints, **options)
