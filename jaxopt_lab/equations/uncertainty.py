"""The covariance of a least-squares estimate."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import norm, pick, ratio
from jaxopt_lab.core.implicit import constant, differentiated_as
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import tiled
from jaxopt_lab.equations.losses import softened
from jaxopt_lab.equations.residuals import Residuals
from jaxopt_lab.linear.triangular import Triangle


def covariance_at(function: Residuals, x: Array, solved: Array, tile: int, schedule: Schedule) -> Array:
    operands = function, x, solved
    covariance = tiled(functools.partial(_covariance, schedule), tile)(constant(operands))
    return differentiated_as(functools.partial(_covariance, schedule), covariance, operands)


def _covariance(schedule: Schedule, operands: tuple[Residuals, Array, Array]) -> Array:
    function, x, solved = operands
    residuals, columns = dataclasses.replace(function, loss=None).with_columns(x, schedule)
    box = function.box
    free = jnp.ones(len(x), bool) if box is None else (box.lower < x) & (x < box.upper)
    factor = Triangle.of(jnp.concatenate([pick(free[:, None], columns, 0), residuals[None]]), schedule)
    count = jnp.sum(free, dtype=x.dtype)
    deviation = _deviation(function, residuals, count)
    root = factor.solve(jnp.diag(factor.independent.astype(x.dtype)), schedule).T * ratio(deviation, factor.norms[:-1])
    known = free & solved & jnp.all(factor.independent == free) & (len(residuals) > count)
    return pick(known & known[:, None], einsum("ki,kj->ij", root, root), jnp.nan)


def _deviation(function: Residuals, residuals: Array, count: Array) -> Array:
    """The deviation of the noise or, under a robust loss, Huber's counterpart of it."""
    rows = len(residuals)
    root = jnp.sqrt(jnp.maximum(rows - count, 1))
    if function.loss is None:
        return norm(residuals) / root
    soften = functools.partial(softened, function.loss, jnp.asarray(function.loss_scale))
    influence = jax.grad(lambda residuals: jnp.sum(soften(residuals) ** 2) / 2)
    pulls, stiffness = jax.jvp(influence, (residuals,), (jnp.ones_like(residuals),))
    mean = pick(jnp.mean(stiffness) > 0, jnp.mean(stiffness), jnp.nan)
    return (1 + count / rows * jnp.var(stiffness) / mean**2) * norm(pulls) / root / mean
