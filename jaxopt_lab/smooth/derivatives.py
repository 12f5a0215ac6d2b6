"""The derivatives of a minimum, from its gradient being zero in the variables that are not on a bound."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick
from jaxopt_lab.core.implicit import Linear, Optimality, with_derivatives
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.result import Result
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.linear.dense import equilibrate, inverse_cholesky
from jaxopt_lab.linear.recurrence import cg_controls, conjugate_gradient
from jaxopt_lab.smooth.objective import Objective
from jaxopt_lab.smooth.searching import SMALL

Sides = tuple[Array, Array] | None  # the variables on their lower bound, and on their upper


def differentiable(result: Result, solved: Array, objective: Objective, schedule: Schedule) -> Result:
    """A flat `result` whose `x`, `value` and `aux` depend on `objective`."""
    box = objective.box
    sides = box and (solved & (result.x <= box.lower), solved & (result.x >= box.upper))
    rule = Optimality(_conditions, functools.partial(_solve_with_hessian, schedule))
    x, value, aux = with_derivatives(rule, (result.x, result.value, result.aux), solved, (objective, sides))
    return dataclasses.replace(result, x=_pinned(x, objective, sides), value=value, aux=aux)


def _pinned(x: Array, objective: Objective, sides: Sides) -> Array:
    """`x`, with each variable on a bound taken from that bound."""
    if objective.box is None or sides is None:
        return x
    return pick(sides[0], objective.box.lower, pick(sides[1], objective.box.upper, x))


def _conditions(x: Array, problem: tuple[Objective, Sides]) -> tuple[Array, Array, PyTree]:
    objective, sides = problem
    point = objective.at(_pinned(objective.clip(x), objective, sides))
    return point.gradient if sides is None else pick(sides[0] | sides[1], x, point.gradient), point.value, point.aux


def _solve_with_hessian(schedule: Schedule, product: Linear, rhs: Array, x: Array, _: Any) -> tuple[Array, Array]:
    """CG on the Hessian. A small one is factored too, which makes the solve independent of the units."""
    controls = dataclasses.replace(cg_controls(len(x), x.dtype), schedule=schedule)
    if len(x) > SMALL:
        result = conjugate_gradient(product, rhs, None, None, controls)
        return result.x, result.success
    hessian, scale = equilibrate(jax.vmap(product)(jnp.eye(len(x), dtype=x.dtype)))
    shift = 8 * len(x) * jnp.finfo(x.dtype).eps * jnp.eye(len(x), dtype=x.dtype)
    root = inverse_cholesky(hessian + shift, schedule)
    result = conjugate_gradient(
        lambda v: einsum("ij,j->i", hessian, v),
        scale * rhs,
        None,
        lambda v: einsum("i,ij->j", einsum("ij,j->i", root, v), root),
        controls,
    )
    return scale * result.x, result.success
