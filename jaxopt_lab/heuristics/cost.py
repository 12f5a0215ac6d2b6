"""The user's function, seen as a float to minimize over a population."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pytree, static
from jaxopt_lab.core.implicit import failing_loudly
from jaxopt_lab.core.inputs import as_args, at_least_single, require_function
from jaxopt_lab.core.products import with_products
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.staging import Staged, stage
from jaxopt_lab.linear.dense import outer_sum
from jaxopt_lab.smooth.objective import split_output


@pytree
@dataclasses.dataclass(frozen=True)
class Cost:
    function: Staged
    dtype: Any = static()
    has_aux: bool = static()
    sign: int = static()  # -1 to maximize

    @classmethod
    def of(cls, name: str, f: Callable[..., Any], point: PyTree, args: Any, has_aux: bool, sign: int = 1) -> Self:
        require_function(name, f)
        try:
            function = stage(f, point, as_args(args))
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"JAX cannot trace {name}. Write it with jax.numpy, or drive the solver by its ask and tell."
            ) from error
        value, _ = split_output(name, function.program.output, "aux" if has_aux else None, whole=True)
        is_float = jnp.issubdtype(value.dtype, jnp.floating)
        return cls(function, at_least_single(value.dtype) if is_float else jnp.result_type(float), has_aux, sign)

    def __call__(self, points: PyTree) -> tuple[Array, PyTree]:
        output = jax.vmap(self.function)(points)
        values, aux = output if self.has_aux else (output, None)
        return self.sign * values.reshape(-1).astype(self.dtype), aux

    def for_kernel(self, schedule: Schedule, points: PyTree) -> tuple[Array, PyTree]:
        """The same, with small products of matrices in a form that a whole-loop kernel can hold."""
        return with_products(functools.partial(_as_outer_sum, schedule), self, points)

    @property
    def aux(self) -> PyTree:
        """The shapes and dtypes of one point's."""
        return self.function.program.output[1] if self.has_aux else None


def without_derivatives(outputs: PyTree, problem: PyTree) -> PyTree:
    """`outputs`, whose derivatives in `problem` are NaN, since a search meets no condition that could give them."""

    def marked(leaf: Array) -> Array:
        return failing_loudly(leaf, jnp.array(False), problem) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(marked, outputs)


def _as_outer_sum(schedule: Schedule, equation: Any) -> Any:
    (summed, batch), operands = equation.params["dimension_numbers"], [var.aval for var in equation.invars]
    plain = all(a.ndim == 2 and a.size and a.dtype == equation.outvars[0].aval.dtype for a in operands)
    if not (plain and operands[0].dtype in (np.float32, np.float64) and len(summed[0]) == 1 and not batch[0]):
        return equation

    def product(*matrices: Array) -> Array:
        left, right = (jnp.moveaxis(matrix, axis, 0) for matrix, axis in zip(matrices, summed))
        return outer_sum(left, right, schedule)

    (call,) = jax.make_jaxpr(jax.jit(product))(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
