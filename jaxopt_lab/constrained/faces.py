"""A face of the feasible set: the rows and bounds that hold with equality. Its KKT conditions are linear."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.constrained.newton import factor
from jaxopt_lab.constrained.program import Program
from jaxopt_lab.core.arrays import epsilon, pick
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.schedule import Schedule

_MAX_CORRECTIONS = 30


class Face(NamedTuple):
    rows: Array
    at_lower: Array
    at_upper: Array

    @property
    def held(self) -> Array:
        return self.at_lower | self.at_upper

    def pinned(self, x: Array, lower: Any, upper: Any) -> Array:
        return pick(self.at_lower, lower, pick(self.at_upper, upper, x))

    def solve(
        self, program: Program, f: Array, g: Array, enough: Any, caution: Any, schedule: Schedule
    ) -> tuple[Array, Array, Array]:
        """(u, w) with `Pu + A'w = f` and `Au = g` on this face of a scaled program, and the size of the residual.

        Each correction is slightly damped, so that dependent rows and flat directions do no harm. If the equations
        contradict each other, the answer is long and points along the fault.
        """
        eps = epsilon(f.dtype)
        stiffness = min(1e6, eps**-0.5)
        weights = pick(program.is_equality, 1, stiffness * self.rows.astype(f.dtype))
        h = pick(self.held, eps**-2, jnp.full_like(f, eps * stiffness if program.P is None else eps))
        step = factor(program, weights, h, caution, schedule)

        def correct(carry: Any) -> Any:
            u, w, residuals, error, count, _ = carry
            du, dw = step(*residuals)
            u, w = u + pick(self.held, 0, du), w + dw
            dual = pick(self.held, 0, f - program.curvature(u) - matmul(w, program.A))
            primal = pick(self.rows, g - matmul(program.A, u), 0)
            left = jnp.sqrt(matmul(dual, dual) + matmul(primal, primal))
            return (
                u,
                w,
                (dual, primal),
                left,
                count + 1,
                (enough < left) & (left < 0.9 * error) & (count < _MAX_CORRECTIONS),
            )

        residuals = pick(self.held, 0, f), pick(self.rows, g, 0)
        first = jnp.zeros_like(f), jnp.zeros_like(g), residuals, jnp.array(jnp.inf, f.dtype), 0, True
        u, w, _, error, *_ = lax.while_loop(lambda carry: carry[-1], correct, first)
        return u, w, error
