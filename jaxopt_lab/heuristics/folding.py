"""A smooth map from all of space onto a box, under which a minimum on a bound is an ordinary one."""

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import pick, ratio
from jaxopt_lab.heuristics.region import Region

# Within this share of the width from a bound the map is a parabola, and further inside it is the identity.
_MARGIN = 0.05


def folded(region: Region, u: Array) -> Array:
    margin = _MARGIN * region.width
    low, high = region.lower - margin, region.upper + margin
    period = 2 * (high - low)
    turns = jnp.floor((u - low) * ratio(1, period) + 0.25)
    # With no finite period, `turns` is zero or NaN.
    u = pick(jnp.abs(turns) > 0, u - turns * period, u)
    u = pick(u < low, 2 * low - u, pick(u > high, 2 * high - u, u))
    bend = ratio(0.25, margin)
    near_upper = pick(u > region.upper - margin, region.upper - (high - u) * ((high - u) * bend), u)
    return pick(u < region.lower + margin, region.lower + (u - low) * ((u - low) * bend), near_upper)


def unfolded(region: Region, x: Array) -> Array:
    margin = _MARGIN * region.width
    above, below = x - region.lower, region.upper - x
    near_upper = pick(below < margin, region.upper + margin - 2 * jnp.sqrt(margin) * jnp.sqrt(below), x)
    return pick(above < margin, region.lower - margin + 2 * jnp.sqrt(margin) * jnp.sqrt(above), near_upper)


def overshoot(region: Region, u: Array) -> Array:
    """How far each entry lies beyond the place where the map turns back."""
    return jnp.maximum(jnp.maximum(region.lower - u, u - region.upper) - _MARGIN * region.width, 0)
