"""Testing a point that the solver believes to be a minimum, with evaluations near it.

A quasi-Newton model knows only the directions that it has travelled, and takes a soft, unexplored one for
a solved one. The *audit* measures for itself: it moves each coordinate downhill until that partial
derivative has changed many times over, which shows how far the coordinate is from its own minimum.

The gradient says nothing on a saddle or a maximum. The *sweep* looks there for a direction that curves down.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import largest, pick, ratio

# A smooth partial derivative can change by any multiple of itself. Across a kink it changes by about two.
_CHANGE = 32
_MAX_GROWTH = 2.0**12
AUDIT_ROUNDS = 12
SWEEP_ROUNDS = 12


class Audit(NamedTuple):
    offset: Array  # the next probe, which is zero in the coordinates already measured
    distance: Array  # of each coordinate from its own minimum, or a lower bound on it


def begin_audit(x: Array, gradient: Array, step: Array, eps: float) -> Audit:
    guess = jnp.maximum(pick(jnp.isfinite(step), jnp.abs(step), 0), eps * jnp.abs(x))
    guess = pick(guess > 0, guess, eps * eps)
    return Audit(-4 * _CHANGE * jnp.sign(gradient) * guess, jnp.zeros_like(x))


def continue_audit(audit: Audit, gradient: Array, probed: Array) -> Audit:
    """Take in the gradient `probed` at the last offset."""
    change = ratio(jnp.abs(probed - gradient), jnp.abs(gradient))
    size = jnp.abs(audit.offset)
    distance = pick(size > 0, size / jnp.maximum(change, 1), audit.distance)
    growth = pick(change >= _CHANGE, 0, jnp.clip(ratio(4 * _CHANGE, change, jnp.inf), 4, _MAX_GROWTH))
    return Audit(audit.offset * growth, distance)


def sweep_radius(x: Array, eps: float) -> Array:
    """How far to look in each coordinate: enough for curvature to show in the value."""
    return eps**0.25 * pick(x == 0, 1, jnp.abs(x))


def first_sweep(size: int, dtype: np.dtype) -> Array:
    """A fixed direction with no symmetry that a problem is likely to share."""
    return jnp.sin(jnp.arange(1, size + 1, dtype=dtype) * 2.399963) + 0.1


def continue_sweep(direction: Array, bent: Array, rounds: Array) -> Array:
    """The next direction, given `bent`, the change of gradient along the last. Both are in units of the radius.

    The second probe mirrors the first. Later ones remove the part that curves up most.
    """
    bent = ratio(bent, largest(bent))
    remainder = direction - ratio(jnp.sum(direction * bent), jnp.sum(bent * bent)) * bent
    return pick(rounds == 1, -direction, ratio(remainder, largest(remainder)))
