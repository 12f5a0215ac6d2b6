"""The user's function, seen as a float to minimize over a population."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pytree, static
from jaxopt_lab.core.inputs import as_args, at_least_single, require_function
from jaxopt_lab.core.staging import Staged, stage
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

    @property
    def aux(self) -> PyTree:
        """The shapes and dtypes of one point's."""
        return self.function.program.output[1] if self.has_aux else None
