"""Testing a point that the solver believes to be a minimum, with evaluations near it.

A quasi-Newton model knows only the directions that it has travelled, and takes a soft, unexplored one for
a solved one. The audit measures for itself: it moves each coordinate downhill until that partial
derivative has changed many times over, which shows how far the coordinate is from its own minimum.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import pick, ratio

# A smooth partial derivative can change by any multiple of itself. Across a kink it changes by about two.
_CHANGE = 16
# Offsets are in balance when no coordinate adds less than this to the curvature, beside the largest.
_BALANCE = 1e-3


class Reading(NamedTuple):
    """What one probe of the audit shows."""

    diagonal: Array  # each coordinate's inverse curvature, or zero if unknown
    measured: Array  # every partial derivative changed enough to be trusted
    balanced: Array  # no coordinate's reading is swamped by the others' offsets
    offset: Array  # the next probe, which mends both


def first_offset(x: Array, gradient: Array, step: Array, eps: float) -> Array:
    """Where to probe first, given an estimate of the step that remains."""
    return -8 * _CHANGE * jnp.sign(gradient) * (jnp.abs(step) + eps * (jnp.abs(x) + eps**3))


def read(offset: Array, gradient: Array, probed: Array, longest: Any, eps: float) -> Reading:
    """`longest` marks the coordinates whose offset the bounds will not let grow."""
    size = jnp.abs(gradient)
    change = jnp.maximum(jnp.abs(probed - gradient), eps**0.5 * size)
    diagonal = ratio(jnp.abs(offset), change)
    shortfall = pick(longest, 0, ratio(_CHANGE * size, change))
    energy = jnp.abs(offset) * change
    imbalance = pick(longest, 0, ratio(jnp.max(energy), energy))
    growth = jnp.clip(jnp.maximum(4 * shortfall, jnp.sqrt(imbalance)), 1, eps**-0.5)
    return Reading(diagonal, jnp.max(shortfall) <= 1, jnp.max(imbalance) <= 1 / _BALANCE, offset * growth)
