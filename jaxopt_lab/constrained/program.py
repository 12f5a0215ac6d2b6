"""A convex quadratic program in the one form that the solvers take."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import pick, pytree, static
from jaxopt_lab.core.precision import matmul


@pytree
@dataclasses.dataclass(frozen=True)
class Program:
    """Minimize `x'Px / 2 + q'x` subject to `Ax <= b` and `lower <= x <= upper`. The first rows hold with equality.

    `P` is symmetric, or None. A bound is None if no variable has it. A row whose `b` is infinite is absent.
    """

    P: Any
    q: Any
    A: Any
    b: Any
    lower: Any
    upper: Any
    equalities: int = static(0)

    @property
    def is_equality(self) -> Array:
        return jnp.arange(len(self.b)) < self.equalities

    @property
    def limits(self) -> tuple[Any, Any]:
        infinite = np.full((), np.inf, self.q.dtype)
        return -infinite if self.lower is None else self.lower, infinite if self.upper is None else self.upper

    def clip(self, x: Array) -> Array:
        return jnp.clip(x, self.lower, self.upper)

    def curvature(self, x: Array) -> Array:
        return jnp.zeros_like(x) if self.P is None else matmul(self.P, x)

    def value(self, x: Array) -> Array:
        return matmul(x, self.q + self.curvature(x) / 2)

    def reduced_costs(self, x: Array, y: Array) -> Array:
        """The gradient of the Lagrangian, bounds aside."""
        return self.curvature(x) + self.q + matmul(y, self.A)

    def weighted(self, weight: Array) -> Self:
        """With the objective times `weight`."""
        return dataclasses.replace(self, P=None if self.P is None else weight * self.P, q=weight * self.q)

    def at_infinity(self, far: Array) -> Self:
        """If `far`, with zero for `q` and for each finite limit. Rays and Farkas vectors solve that program."""
        q, b, lower, upper = jax.tree.map(
            lambda v: pick(far & jnp.isfinite(v), 0, v), (self.q, self.b, self.lower, self.upper)
        )
        return dataclasses.replace(self, q=q, b=b, lower=lower, upper=upper)

    def absolute(self) -> Self:
        return jax.tree.map(jnp.abs, self)
