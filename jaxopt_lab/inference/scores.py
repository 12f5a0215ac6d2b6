"""A log-likelihood as a sum over observations, and the method that rests on their separate gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree, pytree
from jaxopt_lab.core.dataset import num_rows, slice_rows, sum_over_batches
from jaxopt_lab.core.placement import placed_by_compiler
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.schedule import Schedule, current_schedule
from jaxopt_lab.core.sharding import num_parts, sum_parts
from jaxopt_lab.core.staging import byte_size, hold_functions, stage
from jaxopt_lab.core.tiles import when
from jaxopt_lab.smooth.newton import downhill_step
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.searching import LineSearchSolver, Proposal, require_dense_size


@pytree
@dataclasses.dataclass(frozen=True)
class LogLikelihood:
    log_prob: Callable[..., Array]

    def __post_init__(self) -> None:
        hold_functions(self, "log_prob")

    def __call__(self, x: PyTree, data: PyTree, *args: Any) -> Array:
        return jnp.sum(jax.vmap(lambda row: self._of_row(x, row, args))(data))

    def outer_product(self, x: PyTree, data: PyTree, *args: Any) -> Array:
        """The sum of `s s'` over the scores s, which are the observations' flat gradients."""
        layout = Layout.of(x)
        flat = layout.flatten(x)

        def of_batch(batch: PyTree) -> Array:
            scores = jax.vmap(jax.grad(lambda x, row: self._of_row(layout.unflatten(x), row, args)), (None, 0))(
                flat, batch
            )
            return einsum("ni,nj->ij", scores, scores)

        size = max(256, current_schedule().chunk_bytes // byte_size(flat))
        return sum_parts(
            lambda part: sum_over_batches(of_batch, part, size, slice_rows), num_parts(data, num_rows(data)), data
        )

    def _of_row(self, x: PyTree, row: PyTree, args: tuple[Any, ...]) -> Array:
        value = self.log_prob(x, row, *args)
        if getattr(value, "size", None) != 1:
            shape = jax.tree.map(jnp.shape, value)
            raise TypeError(f"log_prob must return one number for one observation, but returns shape {shape}.")
        return value.reshape(())


@pytree
@dataclasses.dataclass(frozen=True)
class BHHH(LineSearchSolver):
    """For `jl.maximum_likelihood`: Newton's method with the outer product of the scores in place of the Hessian.

    With s_i the gradient of observation i's log-probability, the direction is

        (sum of s_i s_i')^-1 (sum of s_i).

    It needs first derivatives only, and is fast where the model fits the data. For up to 10,000 parameters.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> result = jl.maximum_likelihood(lambda a, k: k * a - jnp.exp(a), 0.0, [1, 2, 6], jl.BHHH())
        >>> print(f"{jnp.exp(result.x):.3f}")
        3.000

    Reference:
        Berndt, Hall, Hall and Hausman (1974).
    """

    @property
    def knows_distance(self) -> bool:
        # Under a wrong model the outer product may be far from the Hessian.
        return False

    def stage_parts(self, f: Callable[..., Any], x: PyTree, args: tuple[Any, ...]) -> Any:
        if not isinstance(f, LogLikelihood):
            raise TypeError("solver BHHH needs each observation's gradient, so it works in jl.maximum_likelihood only.")
        require_dense_size(self, Layout.of(x).size)
        return stage(outer_product_of, x, (f, *args))

    def blank_memory(self, x: Array) -> None:
        return None

    def direction(
        self, memory: None, objective: Objective, point: Point, wanted: Array, schedule: Schedule
    ) -> Proposal:
        def compute() -> Array:
            matrix = objective.decoupled(objective.parts(objective.layout.unflatten(point.x)))
            return downhill_step(matrix, point, objective.eps, wanted, schedule)

        return Proposal(when(wanted, compute, jnp.zeros_like(point.x)))


def outer_product_of(x: PyTree, likelihood: LogLikelihood, data: PyTree, *args: Any) -> Array:
    return placed_by_compiler(lambda x, data: likelihood.outer_product(x, data, *args))(x, data)
