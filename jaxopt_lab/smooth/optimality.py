"""The measure of optimality for smooth problems, free of units.

Given an estimate of the step that remains, two relative measures exist: the step against x, and the
decrease it would bring against f (as a square root, to be of first order). Each can be fooled alone: the
first by a large offset in x, and the second by one in f. And each is useless where its reference is zero.
So a run goes on until their geometric mean is small, or until either falls to rounding level.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import largest, pick
from jaxopt_lab.core.loop import Controls


def default_tol(eps: float) -> float:
    return max(1e-9, 25 * eps)


def floor_tol(eps: float) -> float:
    return eps ** (1 / 3)


def controls(
    dtype: Any,
    defaults: tuple[float, float],
    tol: Any,
    gtol: Any,
    max_steps: Any,
    history: bool | str = False,
    progress: bool = False,
) -> Controls:
    """Read a call's options. `defaults` are its tolerance, and what passes at the floor of rounding."""
    if gtol is not None and tol is not None:
        raise ValueError("Pass either tol or gtol, not both.")
    return Controls.of(
        tol if gtol is None else gtol,
        max_steps,
        history,
        progress,
        dtype=dtype,
        default_tol=defaults[0],
        floor_tol=defaults[1],
        default_steps=10_000,
        tol_name="tol" if gtol is None else "gtol",
    )


def is_huge(x: Array, value: Array) -> Array:
    """Whether a run has gone so far that it is taken to go on for ever. The squares of larger numbers overflow."""
    huge = float(jnp.finfo(x.dtype).max) ** 0.47
    return (largest(x) > huge) | (value < -huge * huge)


def extended(reach: Array, x: Array) -> Array:
    return jnp.maximum(reach, jnp.minimum(jnp.abs(x), 1))


def relative_step(x: Array, step: Array, reach: Array, eps: float) -> Array:
    """The largest step relative to its coordinate. `reach` is how large each has been, capped at 1."""
    return jnp.max(jnp.abs(step) / (jnp.abs(x) + eps**0.5 * reach + jnp.finfo(x.dtype).tiny))


def relative_decrease(decrease: Array, reference: Array) -> Array:
    return jnp.sqrt(jnp.abs(decrease) / (jnp.abs(reference) + jnp.finfo(decrease.dtype).tiny))


def combined(in_x: Array, in_f: Array, eps: float) -> Array:
    least = jnp.minimum(in_x, in_f)
    return pick(least <= eps, least, jnp.sqrt(jnp.minimum(in_x, 1) * jnp.minimum(in_f, 1)))
