"""Student's t: a Gaussian whose precision is scaled, row by row, by a hidden gamma variable."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import pick, pytree, ratio, static
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.em import stirling
from jaxopt_lab.em.frame import Frame
from jaxopt_lab.em.gaussian import Gaussian, Prepared, squared_distances
from jaxopt_lab.em.terms import Params, Shapes, Terms

# Where fitted degrees of freedom start, and their range. Gaussian data would drive them to infinity.
_FIRST_DOF, _LEAST_DOF, _MOST_DOF = 8.0, 0.5, 100.0
_NEWTON_STEPS = 6


class _Tails(NamedTuple):
    """For each component, and each number of entries that a row may show."""

    dof: Array  # (k, 1)
    log_factor: Array  # (k, d + 1): of the normalizing constant, over the Gaussian's
    log_bias: Array  # (k, d + 1): the log of the hidden scale's mean, less the mean of its log


@pytree
@dataclasses.dataclass(frozen=True)
class StudentT(Gaussian):
    """Heavy-tailed distributions, which outliers hardly move. `covariances` holds their scale matrices.

    Args:
        covariance: As for `Gaussian`.
        dof: The degrees of freedom. None fits them between 0.5 and 100, as a parameter `dof` (k,).
    """

    dof: float | None = static(4.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dof is not None and (isinstance(self.dof, str) or not 0 < self.dof < math.inf):
            raise ValueError(f"dof must be positive and finite, or None to fit it, but got {self.dof}.")

    def shapes(self, k: int, d: int) -> Shapes:
        return super().shapes(k, d) | ({} if self.dof else {"dof": (k,)})

    def num_parameters(self, k: int, d: int) -> int:
        return super().num_parameters(k, d) + (0 if self.dof else k)

    def validate(self, params: dict[str, np.ndarray]) -> None:
        super().validate(params)
        if "dof" in params and params["dof"].min() <= 0:
            raise ValueError("dof must be positive.")

    def start(self, centres: Array, spread: Array, frame: Frame) -> Params:
        tails = {} if self.dof else {"dof": jnp.full_like(centres[:, 0], _FIRST_DOF)}
        return super().start(centres, spread, frame) | tails

    def prepare(self, params: Params, schedule: Schedule) -> Prepared:
        dof = self._dof(params)[:, None]
        seen = np.arange(params["means"].shape[1] + 1, dtype=dof.dtype)
        shape = (dof + seen) / 2
        log_factor = stirling.remainder(shape) - stirling.remainder(dof / 2) + (shape - 1) * jnp.log1p(seen / dof)
        return super().prepare(params, schedule)._replace(tails=_Tails(dof, log_factor - seen / 2, _log_bias(shape)))

    def emit(self, prepared: Prepared, x: Array) -> tuple[Array, Callable[[Array], Any]]:
        rows, (dof, log_factor, log_bias) = self._completed(prepared, x), prepared.tails
        distances = squared_distances(prepared.root, rows.deviations)
        column = jnp.atleast_1d(jnp.asarray(rows.seen, np.int32))
        log_density = prepared.offset[:, None] + rows.log_volume + log_factor[:, column]
        scale = (dof + rows.seen) / (dof + distances)

        def statistics(responsibilities: Array) -> Any:
            mass = responsibilities * scale
            dispersion = jnp.sum(responsibilities * (scale - 1 - jnp.log(scale) + log_bias[:, column]), axis=1)
            return jnp.sum(mass, axis=1), *self._moments(rows, responsibilities, mass), dispersion

        return log_density - (dof + rows.seen) / 2 * jnp.log1p(distances / dof), statistics

    def maximize(self, params: Params, counts: Array, statistics: Any, frame: Frame) -> tuple[Params, Array]:
        mass, first, second, dispersion = statistics
        fitted, collapsed = self._fit(params, counts, mass, first, second, frame)
        if self.dof:
            return fitted, collapsed
        dof = _within_range(2 * _shape_with_bias(ratio(dispersion, counts, 1)), params["dof"])
        return fitted | {"dof": pick(counts > 0, dof, params["dof"])}, collapsed

    def confine(self, target: Params, params: Params, terms: Terms) -> Params:
        return target if self.dof else target | {"dof": _within_range(target["dof"], params["dof"])}

    def scales(self, params: Params) -> Params:
        return params | super().scales(params)

    def standardize(self, params: Params, prepared: Prepared, collapsed: Array, change: Params) -> Params:
        tails = {} if self.dof else {"dof": change["dof"] / params["dof"]}
        return super().standardize(params, prepared, collapsed, change) | tails

    def sample(self, params: Params, key: Array, labels: Array) -> Array:
        noise_key, scale_key = jax.random.split(key)
        noise = super().sample(params | {"means": jnp.zeros_like(params["means"])}, noise_key, labels)
        half = self._dof(params)[labels, None] / 2
        return params["means"][labels] + noise * jnp.sqrt(half / jax.random.gamma(scale_key, half, dtype=half.dtype))

    def _dof(self, params: Params) -> Array:
        return jnp.full_like(params["means"][:, 0], self.dof) if self.dof else params["dof"]

    def _expands(self, d: int) -> bool:
        return False


def _within_range(dof: Array, old: Array) -> Array:
    """A start outside the range widens it, since a forced move could lower the likelihood."""
    old = lax.stop_gradient(old)
    low, high = jnp.minimum(old, _LEAST_DOF), jnp.maximum(old, _MOST_DOF)
    return pick(dof < low, low, pick(dof > high, high, dof))


def _log_bias(shape: Array) -> Array:
    """`log(shape) - digamma(shape)`."""
    return 1 / shape - jax.jvp(stirling.remainder, (shape,), (jnp.ones_like(shape),))[1]


def _shape_with_bias(bias: Array) -> Array:
    """The inverse of `_log_bias`, by Newton's method on its reciprocal, which is nearly linear."""

    def improve(_: Array, shape: Array) -> Array:
        value, slope = jax.jvp(lambda shape: 1 / _log_bias(shape), (shape,), (jnp.ones_like(shape),))
        return shape - (value - 1 / bias) / slope

    return lax.fori_loop(0, _NEWTON_STEPS, improve, 0.5 / bias)
