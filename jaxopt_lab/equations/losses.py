"""Robust losses, as a change of the residuals that leaves a sum of squares."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import epsilon, pick

# rho(z) for the squared residual z, in units of the scale. Each is accurate for small z, where it is about z.
LOSSES: dict[str, Callable[[Array], Array]] = {
    "huber": lambda z: pick(z <= 1, z, 2 * jnp.sqrt(jnp.maximum(z, 1)) - 1),
    "soft_l1": lambda z: 2 * z / (1 + jnp.sqrt(1 + z)),
    "cauchy": jnp.log1p,
    "arctan": jnp.arctan,
}


def softened(loss: str, scale: Array, residual: Array) -> Array:
    """The numbers of the same signs whose squares are `scale**2 rho((residual / scale)**2)`."""
    z = jnp.square(residual / scale)
    z = pick(z < epsilon(z.dtype), epsilon(z.dtype), z)
    # The derivative of a quotient by a large z would overflow.
    far = z > 1
    return pick(far, jnp.sign(residual) * scale, residual) * jnp.sqrt(LOSSES[loss](z) / pick(far, 1, z))
