"""CG on a quadratic model that need not be convex, inside a radius."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import epsilon, largest, pick, ratio
from jaxopt_lab.core.implicit import Linear
from jaxopt_lab.core.reversible import repeat_at_most
from jaxopt_lab.linear.recurrence import Iterate, dot, is_active, power_of_two, recur

_LEAST_STEPS = 6


class Truncated(NamedTuple):
    x: Array
    whole: Array  # neither the radius, negative curvature nor the limit cut it short
    curvature: Array  # x'Ax
    num_products: Array


def truncated_cg(product: Linear, b: Array, radius: Array, tol: Array, limit: int, trips: int) -> Truncated:
    """Lower `x'Ax / 2 - b'x` from zero within `|x| <= radius`, which may be infinite.

    Negative curvature is followed to the boundary or, with none, as far as if it had the other sign.
    Derivatives are those of the steps taken.
    """
    eps, scale = epsilon(b.dtype), power_of_two(largest(lax.stop_gradient(b)))
    b, radius = b / scale, radius / scale
    squared = dot(b, b)

    def step(loop: Any) -> Any:
        iterate, count, active, stiffest, cut = loop
        direction, image = iterate.direction, product(iterate.direction)
        curvature, size = dot(direction, image), dot(direction, direction)
        # Where A is singular, the rounding in b would otherwise be divided by the rounding in A.
        flat = (curvature < 16 * eps * stiffest * size) & (curvature > -(eps**0.5) * stiffest * size) & (count > 0)
        full = ratio(iterate.weighted, jnp.abs(curvature))
        edge = pick(radius < jnp.inf, _to_boundary(iterate.x, direction, radius), full)
        leaves = ~flat & ((curvature <= 0) | (full > edge))
        # A few stiff directions can make up the whole of b, so an early fall of the residual proves little.
        target = pick(count < _LEAST_STEPS, eps**1.5, tol**2) * squared
        new = recur(None, np.False_, limit, target, loop[:3], image, (flat | leaves, pick(flat, 0, edge)))
        return *new, jnp.maximum(stiffest, ratio(curvature, size)), cut | (active & leaves)

    start = Iterate(jnp.zeros_like(b), b, b, squared, squared)
    loop = (start, jnp.int32(0), squared > 0, jnp.zeros_like(squared), jnp.array(False))
    end, count, _, _, cut = repeat_at_most(limit, step, is_active, loop, trips)
    curvature = dot(end.x, b - end.residual) * scale * scale
    return Truncated(end.x * scale, ~cut & (count < limit), curvature, count + (end.weighted < 0))


def _to_boundary(x: Array, direction: Array, radius: Array) -> Array:
    """The length along `direction` at which `|x|` reaches `radius`. It means nothing if that is infinite."""
    radius = pick(radius < jnp.inf, radius, 1)
    x = x / radius
    along, room = dot(x, direction), 1 - dot(x, x)
    square = along * along + room * dot(direction, direction)
    return radius * room / (along + jnp.sqrt(pick(square > 0, square, 1)))
