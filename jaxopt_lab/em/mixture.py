"""The mixture structure: each row comes from one of k components, chosen independently."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import epsilon, pick, ratio, static
from jaxopt_lab.core.fixed_point import Update
from jaxopt_lab.core.inputs import as_array, is_traced, require_count, require_finite
from jaxopt_lab.core.schedule import Schedule, current_schedule
from jaxopt_lab.core.sharding import placed_by_compiler
from jaxopt_lab.em.family import Emit, Expectation, Family, Params
from jaxopt_lab.em.gaussian import Gaussian
from jaxopt_lab.em.rows import Frame, Rows, checked_data, chunk_rows, cut, map_chunks, sum_chunks
from jaxopt_lab.em.seeding import Clusters


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """The density `p(x) = sum_j weights[j] p_j(x)`, where the `p_j` belong to `family`.

    A model holds no parameters. Its methods take them as `params`, the `x` of a fit.
    """

    family: Family
    k: int = static()

    def __post_init__(self) -> None:
        require_count("k", self.k, 1)
        if not isinstance(self.family, Family):
            raise TypeError(f"family must be a family such as jl.em.Gaussian(), but got {self.family!r}.")

    def log_prob(self, params: Params, data: Any) -> Array:
        """The log density of each row, (n,)."""
        return self._by_row(_log_prob, params, data)

    def posterior(self, params: Params, data: Any) -> Array:
        """The probability of each component given each row, (n, k)."""
        return self._by_row(_posterior, params, data)

    def predict(self, params: Params, data: Any) -> Array:
        """The most probable component of each row, (n,)."""
        return self._by_row(_label, params, data)

    def log_likelihood(self, params: Params, data: Any, weights: Any = None) -> Array:
        """The weighted sum of `log_prob`."""
        return self._score(params, data, weights)[0]

    def bic(self, params: Params, data: Any, weights: Any = None) -> Array:
        """The Bayesian information criterion, where n is the sum of the weights. Lower is better."""
        value, n, d = self._score(params, data, weights)
        return self.num_parameters(d) * jnp.log(n) - 2 * value

    def aic(self, params: Params, data: Any, weights: Any = None) -> Array:
        """Akaike's information criterion. Lower is better."""
        value, _, d = self._score(params, data, weights)
        return 2 * self.num_parameters(d) - 2 * value

    def sample(self, params: Params, key: Array, n: int) -> tuple[Array, Array]:
        """Draw `n` rows, and return them (n, d) with their components (n,)."""
        require_count("n", n, 0)
        params = self.checked("params", params)
        return _sample(self, params, checked_key(key), n)

    def num_parameters(self, d: int) -> int:
        """The number of free parameters for data with `d` columns."""
        return self.k - 1 + self.family.num_parameters(self.k, d)

    # What follows serves `fit`.

    def shapes(self, d: int) -> dict[str, tuple[int, ...]]:
        return {"weights": (self.k,), **self.family.shapes(self.k, d)}

    def checked(self, name: str, params: Any, data: Any = None, partial: bool = False) -> Params:
        """`params` as arrays that suit `data`. For one column, the axes of length 1 may be left out."""
        names = list(self.shapes(1))
        if not isinstance(params, dict) or not (set(params) <= set(names) if partial else set(params) == set(names)):
            given = list(params) if isinstance(params, dict) else type(params).__name__
            raise ValueError(f"{name} must be a dict with {'some of ' * partial}the keys {names}, but got {given}.")
        arrays = {key: as_array(f"{name}[{key!r}]", value) for key, value in params.items()}
        d = self.family.num_columns(arrays) if data is None else data.shape[1]
        dtype = jnp.result_type(float, *arrays.values()) if data is None else data.dtype
        for key, array in arrays.items():
            shape = self.shapes(d)[key]
            if array.shape != shape and not (d == 1 and array.size == math.prod(shape)):
                raise ValueError(f"{name}[{key!r}] must have shape {shape} for {d} columns, but has {array.shape}.")
            require_finite(f"{name}[{key!r}]", array)
            arrays[key] = array if (array.shape, array.dtype) == (shape, dtype) else array.reshape(shape).astype(dtype)
        concrete = {key: np.asarray(array) for key, array in arrays.items() if not is_traced(array)}
        if "weights" in concrete and (concrete["weights"].min() < 0 or abs(concrete["weights"].sum() - 1) > 1e-3):
            raise ValueError(f"{name}['weights'] must be probabilities that sum to 1, but are {concrete['weights']}.")
        try:
            self.family.validate(concrete)
        except ValueError as error:
            raise ValueError(f"In {name}, {error}") from None
        return arrays

    def row_bytes(self, data: Array) -> int:
        return (self.family.row_width(self.k, data.shape[1]) + 2 * self.k) * data.dtype.itemsize

    def cut(self, data: Array, weights: Array | None, schedule: Schedule) -> Rows:
        return cut(data, weights, chunk_rows(len(data), self.row_bytes(data), schedule))

    def start(self, clusters: Clusters, frame: Frame) -> Params:
        # A centre that is nearest to no row still gets its chance.
        counts = pick(clusters.counts > 0, clusters.counts, jnp.mean(clusters.counts) / self.k)
        return {
            "weights": counts / jnp.sum(counts),
            **self.family.start(clusters.centres, clusters.spread, frame),
        }

    def scales(self, params: Params) -> Params:
        return {"weights": params["weights"], **self.family.scales(_of_family(params))}

    def log_joint(self, params: Params, schedule: Schedule) -> Callable[[Array], Array]:
        prepared, log_weights = self.family.prepare(_of_family(params), schedule), _log_weights(params)
        return lambda x: self.family.log_density(prepared, x) + log_weights

    def update(self, params: Params, rows: Rows, frame: Frame, schedule: Schedule, slack: Array | None) -> Update:
        """One E-step and M-step, fused chunk by chunk. The notes are the family's mask of collapse."""
        family, own, log_weights = self.family, _of_family(params), _log_weights(params)
        prepared = family.prepare(own, schedule)

        def expect(emit: Emit) -> Expectation:
            def in_chunk(x: Array, weights: Array) -> Expectation:
                log_densities, statistics = emit(x)
                log_joint = log_densities + log_weights
                peak = lax.stop_gradient(jnp.max(log_joint, axis=0))
                relative = jnp.exp(log_joint - peak)
                total = jnp.sum(relative, axis=0)
                responsibilities = relative * (weights / total)
                value = jnp.sum((peak + jnp.log(total)) * weights)
                return Expectation(value, jnp.sum(responsibilities, axis=1), statistics(responsibilities))

            return sum_chunks(in_chunk, rows)

        value, counts, statistics = family.expectation(prepared, frame, expect, slack)
        # The heaviest row weighs 1. A share far below its rounding cannot be told from none.
        counts = pick(counts < epsilon(counts.dtype) ** 2, 0, counts)
        fitted, collapsed = family.maximize(own, counts, statistics, frame)
        weights = counts / jnp.sum(counts)

        def standardize(change: Params) -> Array:
            parts = family.standardize(own, prepared, collapsed, _of_family(change))
            relative = ratio(change["weights"], jnp.maximum(weights, params["weights"]))
            return jnp.concatenate([relative, *(part.ravel() for part in parts.values())])

        return Update(value, {"weights": weights, **fitted}, collapsed, standardize)

    def _by_row(self, reduce: Callable[[Array], Array], params: Params, data: Any) -> Array:
        data, _ = checked_data(data, None)
        return _by_row(self, self.checked("params", params, data), data, reduce=reduce, schedule=current_schedule())

    def _score(self, params: Params, data: Any, weights: Any) -> tuple[Array, Array, int]:
        data, weights = checked_data(data, weights)
        return *_score(
            self, self.checked("params", params, data), data, weights, schedule=current_schedule()
        ), data.shape[1]


def GaussianMixture(k: int, covariance: str = "full") -> Mixture:
    """A mixture of `k` Gaussians with "full", "tied", "diag" or "spherical" covariances."""
    return Mixture(Gaussian(covariance), k)


def total_log_prob(log_joint: Callable[[Array], Array], rows: Rows) -> Array:
    return sum_chunks(lambda x, weights: jnp.sum(_log_prob(log_joint(x)) * weights), rows)


def checked_key(key: Any) -> Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not typed and (dtype != np.uint32 or np.ndim(key) != 1):
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), but got {key!r}.")
    return key


def _of_family(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != "weights"}


def _log_weights(params: Params) -> Array:
    return jnp.log(params["weights"] / jnp.sum(params["weights"]))[:, None]


def _log_prob(log_joint: Array) -> Array:
    return jax.nn.logsumexp(log_joint, axis=0)


def _posterior(log_joint: Array) -> Array:
    return jax.nn.softmax(log_joint, axis=0).T


def _label(log_joint: Array) -> Array:
    return jnp.argmax(log_joint, axis=0)


@functools.partial(jax.jit, static_argnames=("reduce", "schedule"))
@placed_by_compiler
def _by_row(
    model: Mixture, params: Params, data: Array, *, reduce: Callable[[Array], Array], schedule: Schedule
) -> Array:
    log_joint = model.log_joint(params, schedule)
    chunks = map_chunks(lambda x: reduce(log_joint(x)), model.cut(data, None, schedule).x)
    return chunks.reshape(-1, *chunks.shape[2:])[: len(data)]


@functools.partial(jax.jit, static_argnames="schedule")
@placed_by_compiler
def _score(
    model: Mixture, params: Params, data: Array, weights: Array | None, *, schedule: Schedule
) -> tuple[Array, Array]:
    rows = model.cut(data, weights, schedule)
    return total_log_prob(model.log_joint(params, schedule), rows), jnp.sum(rows.weights)


@functools.partial(jax.jit, static_argnums=3)
def _sample(model: Mixture, params: Params, key: Array, n: int) -> tuple[Array, Array]:
    label_key, row_key = jax.random.split(key)
    labels = jax.random.choice(label_key, model.k, (n,), p=params["weights"])
    return model.family.sample(_of_family(params), row_key, labels), labels
