"""`jl.least_squares`: nonlinear least squares."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pytree
from jaxopt_lab.core.compiling import jit_by_size
from jaxopt_lab.core.inputs import as_float_tree, is_traced, require_choice
from jaxopt_lab.core.loop import Controls, is_solved, non_negative
from jaxopt_lab.core.result import Result
from jaxopt_lab.core.staging import hoisted
from jaxopt_lab.equations.losses import LOSSES
from jaxopt_lab.equations.residuals import Residuals
from jaxopt_lab.equations.solvers import GaussNewton, LevenbergMarquardt, ResidualSolver, ResidualState
from jaxopt_lab.equations.solving import controls_for, floor_tol, in_structure, is_tiny, solve_flat, tile_for
from jaxopt_lab.equations.uncertainty import covariance_at
from jaxopt_lab.heuristics.multistart import MultiStart
from jaxopt_lab.smooth.bounds import Box
from jaxopt_lab.smooth.derivatives import differentiable
from jaxopt_lab.smooth.objective import Objective


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class LeastSquaresResult(Result):
    """A `Result` whose `value` is half the sum of the squared residuals, or of their losses.

    Attributes:
        covariance: `s^2 (J'J)^-1`, with the parameters in the order of `jax.flatten_util.ravel_pytree`. The variance
            `s^2` is estimated from the residuals.
        standard_errors: The square roots of its diagonal, in the structure of `x`.

    Both are None after a matrix-free solve. They are NaN after a failed one, for a parameter on a bound, and
    if the residuals are too few or the parameters redundant.
    """

    covariance: Array | None = None
    standard_errors: PyTree = None


def least_squares(
    residual: Callable[..., Any],
    x0: PyTree,
    solver: Any = None,
    *,
    args: Any = (),
    bounds: Any = None,
    loss: str | None = None,
    loss_scale: Any = 1.0,
    key: Any = None,
    has_aux: bool = False,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: ResidualState | None = None,
) -> LeastSquaresResult:
    """Find a local minimum of `sum(residual(x, *args) ** 2) / 2`.

    Args:
        residual: A differentiable JAX function that returns an array or a pytree of them.
        x0: The start: an array or any pytree, real or complex.
        solver: `LevenbergMarquardt()`, the default, or `GaussNewton()`, or a `MultiStart` of either.
        args: Further arguments of `residual`. New values of them compile nothing.
        bounds: As in `minimize`.
        loss: To resist outliers, replace each `r**2` by `loss_scale**2 rho(z)`, with `z = (r / loss_scale)**2`.
            "huber" is z up to 1 and `2 sqrt(z) - 1` beyond. "soft_l1" is `2 sqrt(1 + z) - 2`, "cauchy" is
            `log(1 + z)`, and "arctan" is `arctan(z)`.
        loss_scale: The size of residual at which outliers begin.
        key: A JAX random key, for `MultiStart`.
        has_aux: `residual` returns `(residuals, aux)`, and the result holds `aux` at the solution.
        tol: The bound on `error`, the estimated relative distance to the minimum. It and the other options are as
            in `minimize`.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> t, y = jnp.arange(5.0), jnp.array([5.1, 2.9, 1.9, 1.1, 0.7])
        >>> fit = jl.least_squares(lambda p: p["a"] * jnp.exp(-p["k"] * t) - y, {"a": 1.0, "k": 1.0})
        >>> print(f"k = {fit.x['k']:.2f} +- {fit.standard_errors['k']:.2f}")
        k = 0.51 +- 0.02
    """
    if isinstance(solver, MultiStart):
        problem = {"args": args, "bounds": bounds, "loss": loss, "loss_scale": loss_scale, "has_aux": has_aux}
        stopping = {"tol": tol, "max_steps": max_steps, "history": history, "progress": progress}
        solve = functools.partial(least_squares, residual, **problem, **stopping)
        return solver.best(solve, x0, bounds, key, state, sign=1, constrained=False)
    solver = LevenbergMarquardt() if solver is None else solver
    if not isinstance(solver, LevenbergMarquardt | GaussNewton):
        raise TypeError(f"solver must be LevenbergMarquardt() or GaussNewton(), but got {solver!r}.")
    require_choice("loss", loss, (None, *LOSSES))
    x0 = as_float_tree("x0", x0)
    function = Residuals.of("residual", residual, x0, args, has_aux, square=False)
    solver.is_matrix_free(function.rows, function.layout.size)
    if loss is not None:
        scale = non_negative("loss_scale", loss_scale)
        if not is_traced(scale) and not 0 < scale < np.inf:
            raise ValueError(f"loss_scale must be positive and finite, but got {loss_scale}.")
        if any(dtype.kind == "c" for dtype in function.image.dtypes):
            raise TypeError("A robust loss needs real residuals. Return the real and imaginary parts.")
        function = dataclasses.replace(function, loss=loss, loss_scale=scale.astype(function.layout.dtype))
    controls = controls_for(function, tol, max_steps, history, progress)
    return _solve(solver, function, Box.of(bounds, x0), x0, state, controls, tiny=is_tiny(function, controls))


@jit_by_size
def _solve(
    solver: ResidualSolver, function: Residuals, box: Box | None, x0: PyTree, state: Any, controls: Controls
) -> LeastSquaresResult:
    layout, schedule, function = function.layout, controls.schedule, function.within(box)
    result = solve_flat(solver, function, x0, state, controls)
    solved = is_solved(result, floor_tol(function))

    def value(x: PyTree) -> tuple[Array, PyTree]:
        residuals, aux = function.with_aux(layout.flatten(x))
        return jnp.sum(residuals * residuals) / 2, aux

    objective = Objective(hoisted(value, layout.unflatten(result.x)), layout, has_aux=True, box=function.box)
    if function.has_aux:
        result = dataclasses.replace(result, aux=jax.lax.stop_gradient(objective(result.x)[1]))
    result = differentiable(result, solved, objective, schedule)
    covariance = errors = None
    if not solver.is_matrix_free(function.rows, layout.size):
        covariance = covariance_at(function, result.x, solved, tile_for(function, False, controls), schedule)
        errors = layout.unflatten(jnp.sqrt(jnp.diagonal(covariance)))
    return LeastSquaresResult(**vars(in_structure(result, function)), covariance=covariance, standard_errors=errors)
