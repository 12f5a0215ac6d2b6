"""Narrowing the bounds of integer variables at a node, with no loss of a better solution."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.constrained.program import Program
from jaxopt_lab.core.arrays import epsilon, pick
from jaxopt_lab.core.precision import matmul

_SWEEPS = 3


def by_rows(program: Program, whole: Array) -> Program:
    """With the bounds that each row implies, given the others. They cross if a row cannot be met."""
    p, eps = program.equalities, epsilon(program.q.dtype)
    A, b = jnp.concatenate([program.A, -program.A[:p]]), jnp.concatenate([program.b, -program.b[:p]])
    rising, falling = jnp.maximum(A, 0), jnp.maximum(-A, 0)

    def sweep(_: Array, limits: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, upper = limits
        low, high = (pick(jnp.isfinite(limit), limit, 0) for limit in limits)
        terms = matmul(rising, jnp.abs(low)) + matmul(falling, jnp.abs(high)) + jnp.abs(b)
        room = b - matmul(rising, low) + matmul(falling, high) + 8 * eps * terms
        open_ends = matmul(rising, jnp.isinf(lower).astype(A.dtype)) + matmul(falling, jnp.isinf(upper).astype(A.dtype))
        room = pick(open_ends > 0, jnp.inf, room)
        # The share of a row's room that one unit of a variable takes.
        per_room = 1 / jnp.maximum(room, jnp.finfo(A.dtype).tiny ** 0.5)[:, None]
        up, down = (jnp.floor((1 + 4 * eps) / jnp.max(side * per_room, axis=0)) for side in (rising, falling))
        new_upper = pick(whole & jnp.isfinite(lower), jnp.minimum(upper, lower + up), upper)
        new_lower = pick(whole & jnp.isfinite(upper), jnp.maximum(lower, upper - down), lower)
        return pick(jnp.any(room < 0), jnp.inf, new_lower), new_upper

    lower, upper = lax.fori_loop(0, _SWEEPS, sweep, (program.lower, program.upper))
    return dataclasses.replace(program, lower=lower, upper=upper)


def by_costs(program: Program, whole: Array, x: Array, reduced_costs: Array, room: Array) -> tuple[Array, Array]:
    """The bounds outside which the relaxation's value, at its solution `x`, would rise by more than `room`."""
    lower, upper = program.lower, program.upper
    reach = jnp.floor(1.001 * room / jnp.abs(reduced_costs))
    return (
        pick(whole & (x >= upper) & (reduced_costs < 0), jnp.maximum(lower, upper - reach), lower),
        pick(whole & (x <= lower) & (reduced_costs > 0), jnp.minimum(upper, lower + reach), upper),
    )
