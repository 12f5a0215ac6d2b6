"""Conjugate priors. Their fields broadcast against the parameter, so each component may have its own."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import pick, pytree
from jaxopt_lab.core.inputs import as_real, is_traced, require_finite


@dataclasses.dataclass(frozen=True)
class Prior:
    # Below these values a field would leave the posterior without a maximum.
    least: ClassVar[dict[str, float]]

    def log_density(self, value: Array) -> Array:
        """Up to a constant. A prior that involves two parameters is left to their family."""
        return jnp.zeros((), value.dtype)

    def shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """What each field must broadcast to, for a parameter of this shape."""
        return dict.fromkeys(vars(self), shape)

    def checked(self, name: str, shape: tuple[int, ...], dtype: Any) -> Self:
        fields = {}
        for field, full in self.shapes(shape).items():
            label = f"{name}.{field}"
            value = fields[field] = as_real(label, getattr(self, field)).astype(dtype)
            require_finite(label, value)
            if value.ndim > len(full) or any(a not in (1, b) for a, b in zip(value.shape[::-1], full[::-1])):
                raise ValueError(f"{label} must broadcast to shape {full}, but has shape {value.shape}.")
            if not is_traced(value) and np.asarray(value).min() < self.least.get(field, -np.inf):
                raise ValueError(f"{label} must be at least {self.least[field]}, or the posterior has no maximum.")
        return type(self)(**fields)


def _sum_of_logs(powers: Array, values: Array) -> Array:
    """A probability that is zero is no part of the model."""
    return jnp.sum(powers * jnp.log(pick(values == 0, 1, values)))


@pytree
@dataclasses.dataclass(frozen=True)
class Dirichlet(Prior):
    """For probabilities that sum to 1. It adds `concentration - 1` to each count."""

    concentration: Any
    least: ClassVar = {"concentration": 1}

    def log_density(self, value: Array) -> Array:
        return _sum_of_logs(self.concentration - 1, value)


@pytree
@dataclasses.dataclass(frozen=True)
class Beta(Prior):
    """For the chance of a success. It adds `a - 1` successes and `b - 1` failures."""

    a: Any
    b: Any
    least: ClassVar = {"a": 1, "b": 1}

    def log_density(self, value: Array) -> Array:
        return _sum_of_logs(self.a - 1, value) + _sum_of_logs(self.b - 1, 1 - value)


@pytree
@dataclasses.dataclass(frozen=True)
class Gamma(Prior):
    """For a rate. It adds `shape - 1` events in a time of `rate`."""

    shape: Any
    rate: Any
    least: ClassVar = {"shape": 1, "rate": 0}

    def log_density(self, value: Array) -> Array:
        return _sum_of_logs(self.shape - 1, value) - jnp.sum(self.rate * value)


@pytree
@dataclasses.dataclass(frozen=True)
class Normal(Prior):
    """For means: normal about `mean`, with the component's covariance over `strength`, which counts as rows."""

    mean: Any
    strength: Any
    least: ClassVar = {"strength": 0}

    def shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"mean": shape, "strength": shape[:1]}


@pytree
@dataclasses.dataclass(frozen=True)
class InverseWishart(Prior):
    """For covariances, with its mode at `scale / (dof + p + 1)`. Here p is d for a matrix and 1 for a variance.

    For a matrix, a `scale` that is a number or a vector is its diagonal.
    """

    dof: Any
    scale: Any
    least: ClassVar = {"dof": 0}

    def shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"dof": (), "scale": shape}
