"""The user's function, seen as a function of one flat real vector."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree, epsilon, static
from jaxopt_lab.core.staging import Staged, stage


class Point(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    aux: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    function: Staged
    layout: Layout = static()
    has_aux: bool = static()

    @classmethod
    def of(cls, f: Callable[..., Any], x: PyTree, args: Any, has_aux: bool) -> Self:
        """Stage `f`, and check that it returns one real number."""
        if not callable(f):
            raise TypeError(f"f must be a function, but got {type(f).__name__}.")
        function = stage(f, x, args if isinstance(args, tuple) else (args,))
        output = function.program.output
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError("With has_aux=True, f must return a pair (value, aux).")
        value = output[0] if has_aux else output
        if getattr(value, "size", None) != 1 or not jnp.issubdtype(value.dtype, jnp.floating):
            hint = " If it returns (value, aux), pass has_aux=True." if isinstance(value, tuple) else ""
            raise TypeError(f"f must return one real floating-point number, but returns {value}.{hint}")
        return cls(function, Layout.of(x), has_aux)

    @property
    def eps(self) -> float:
        """The rounding of the coarsest dtype in play, which limits the accuracy."""
        output = self.function.program.output
        dtypes = (*self.layout.dtypes, (output[0] if self.has_aux else output).dtype)
        return max(map(epsilon, dtypes))

    def __call__(self, x: Array) -> tuple[Array, PyTree]:
        output = self.function(self.layout.unflatten(x))
        value, aux = output if self.has_aux else (output, None)
        return value.reshape(()).astype(x.dtype), aux

    def at(self, x: Array) -> Point:
        (value, aux), gradient = jax.value_and_grad(self, has_aux=True)(x)
        return Point(x, value, gradient, aux)

    def blank(self, x: Array) -> Point:
        """A stand-in for the point at `x`, before it is evaluated."""
        aux = self.function.program.output[1] if self.has_aux else None
        aux = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), aux)
        return Point(x, jnp.array(np.inf, x.dtype), jnp.zeros_like(x), aux)

    def hessian(self, x: Array) -> Array:
        return jax.hessian(lambda x: self(x)[0])(x)
