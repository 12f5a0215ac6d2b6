"""Derivatives of a fit in its data and weights, from the fixed point of the EM update."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import Layout, epsilon, largest, norm, ratio
from jaxopt_lab.core.implicit import Linear, Optimality, constant, with_derivatives
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.em.family import Params
from jaxopt_lab.em.mixture import Mixture
from jaxopt_lab.em.rows import Frame

_KRYLOV_SIZE = 60
_KRYLOV_RESTARTS = 20


def differentiable(
    model: Mixture,
    params: Params,
    value: Array,
    solved: Array,
    data: Array,
    weights: Array | None,
    frame: Frame,
    schedule: Schedule,
) -> tuple[Params, Array]:
    """`params` and `value`, as functions of `data` and `weights`."""
    layout = Layout.of(params)
    # The unknown is the change of each parameter in its own unit, which keeps the linear system well scaled.
    units = layout.flatten(model.scales(params))
    units = jnp.where(solved, units, 1)
    problem = (model, constant((params, units, frame)), data, weights)
    rule = Optimality(functools.partial(_conditions, schedule), _solve)
    change, value, _ = with_derivatives(rule, (0 * units, value, None), solved, problem)
    return jax.tree.map(jnp.add, params, layout.unflatten(units * change)), value


def _conditions(schedule: Schedule, change: Array, problem: Any) -> tuple[Array, Array, None]:
    model, (params, units, frame), data, weights = problem
    layout = Layout.of(params)
    params = jax.tree.map(jnp.add, params, layout.unflatten(units * change))
    heaviest = 1 if weights is None else constant(jnp.max(weights))
    rows = model.cut(data, None if weights is None else weights / heaviest, schedule)
    update = model.update(params, rows, frame, schedule, None)
    return (layout.flatten(update.following) - layout.flatten(params)) / units, update.value * heaviest, None


def _solve(product: Linear, rhs: Array, *_: Any) -> tuple[Array, Array]:
    # The update's Jacobian is not symmetric, so this is no job for CG.
    eps, size = epsilon(rhs.dtype), largest(rhs)
    rhs = ratio(rhs, size)
    with jax.default_matmul_precision("highest"):
        solution, _ = jax.scipy.sparse.linalg.gmres(
            product,
            rhs,
            tol=eps**0.75,
            restart=_KRYLOV_SIZE,
            maxiter=_KRYLOV_RESTARTS,
            solve_method="incremental",
        )
    return solution * size, norm(product(solution) - rhs) <= eps ** (1 / 3) * norm(rhs)
