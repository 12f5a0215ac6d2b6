"""What mixtures and hidden Markov models share: k components of one family."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, epsilon, pick, static
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.inputs import require_count
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.em.data import Data, checked_key, known_rows
from jaxopt_lab.em.family import Family
from jaxopt_lab.em.frame import Frame
from jaxopt_lab.em.model import Model, Step, as_params
from jaxopt_lab.em.priors import Prior
from jaxopt_lab.em.rows import Rows, rows_at, sum_chunks
from jaxopt_lab.em.seeding import Draw
from jaxopt_lab.em.terms import Params, Terms

# Components are compared on this many rows to see whether they coincide.
_WITNESS_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Structure(Model):
    """Its prepared form is the parameters, and the family's prepared form."""

    family: Family
    k: int = static()

    def __post_init__(self) -> None:
        require_count("k", self.k, 1)
        if not isinstance(self.family, Family):
            raise TypeError(f"family must be a family such as jl.em.Gaussian(), but got {self.family!r}.")

    def sample(self, params: Params, key: Array, n: int) -> tuple[Array, Array]:
        """Draw `n` rows, and return them (n, d) with their components (n,). An HMM's rows are one sequence."""
        require_count("n", n, 0)
        arrays = as_params("params", params, list(self.shapes(1)))
        size, dtype = (self.family.num_columns(arrays), n), jnp.result_type(float, *arrays.values())
        return _sample(self, self.checked("params", arrays, size, dtype), checked_key(key), n)

    def num_parameters(self, d: int, n: int = 1) -> int:
        own = sum((self.k - 1) * self.k ** (len(self.shapes(d)[name]) - 1) for name in self.simplexes)
        return own + self.family.num_parameters(self.k, d)

    def score(self, params: Params, data: Data, schedule: Schedule) -> tuple[Array, Array]:
        weights = data.weights_or_ones()
        terms = pick(weights == 0, 0, self.log_probs(params, data, schedule)) * pick(weights < 0, jnp.nan, weights)
        return jnp.sum(terms), jnp.sum(weights)

    @abc.abstractmethod
    def log_probs(self, params: Params, data: Data, schedule: Schedule) -> Array:
        """Each row's term of the log-likelihood."""

    @abc.abstractmethod
    def sample_labels(self, params: Params, key: Array, n: int) -> Array: ...

    @abc.abstractmethod
    def start_own(self, shares: Array, draw: Draw) -> Params:
        """Starting values for the structure's own parameters."""

    @abc.abstractmethod
    def fit_own(self, params: Params, counts: Array, tallies: PyTree, terms: Terms) -> Params:
        """Their M-step."""

    @property
    def location(self) -> str | None:
        return self.family.location

    @property
    def confines(self) -> bool:
        return self.family.confines

    @property
    def priors(self) -> Mapping[str, type[Prior]]:
        return {**super().priors, **self.family.priors}

    def of_family(self, params: Params) -> Params:
        return {name: value for name, value in params.items() if name not in self.simplexes}

    def supported(self, data: Data) -> Data:
        """`data`, unless it is concrete and the family rules it out."""
        family = self.suited_to(data).family
        rows = known_rows(data.x, data.weights) if family.support else None
        if rows is not None and (wrong := ~family.supports(rows.T) & ~np.isnan(rows.T)).any():
            raise ValueError(f"data for {self.family} must be {family.support}, but holds {rows.T[wrong][0]:g}.")
        return data

    def suited_to(self, data: Data) -> Self:
        return dataclasses.replace(self, family=self.family.marginalizing(data.gaps)) if data.gaps else self

    def validate(self, params: dict[str, np.ndarray]) -> None:
        super().validate(params)
        self.family.validate(params)

    def checked_terms(self, terms: Terms, d: int) -> Terms:
        return self.family.checked_terms(terms, self.k, d)

    def row_bytes(self, data: Data) -> int:
        return (self.family.row_width(self.k, data.x.shape[1]) + 2 * self.k) * data.dtype.itemsize

    def log_base(self, x: Array, missing: bool) -> Array:
        """NaN for a row that `supported` would have refused."""
        if not self.family.support:
            return self.family.log_base(x)
        possible = self.family.supports(x) & jnp.isfinite(x) | jnp.isnan(x) & missing
        return pick(jnp.all(possible, axis=0), self.family.log_base(x), jnp.nan)

    def total_base(self, rows: Rows, missing: bool) -> Any:
        if not self.family.support and type(self.family).log_base is Family.log_base:
            return 0
        return sum_chunks(lambda x, weights: jnp.sum(self.log_base(x, missing) * weights), *rows)

    def start(self, sample: Rows, frame: Frame, draw: Draw, init: Params, size: tuple[int, int]) -> Params:
        params: Params = {}
        counts = jnp.ones(self.k, sample.weights.dtype)
        if self.location in init or not set(self.family.shapes(self.k, size[0])) <= set(init):
            params, counts = self.family.seed(sample, frame, draw, init)
        # A centre that is nearest to no row still gets its chance.
        counts = pick(counts > 0, counts, jnp.mean(counts) / self.k)
        return params | self.start_own(counts / jnp.sum(counts), draw)

    def prepare(self, params: Params, schedule: Schedule) -> tuple[Params, Any]:
        return params, self.family.prepare(self.of_family(params), schedule)

    def maximize(self, params: Params, prepared: Any, statistics: PyTree, frame: Frame) -> Step:
        counts, tallies, of_components = statistics
        # The heaviest row weighs 1. A share far below its rounding cannot be told from none.
        counts = pick(counts < epsilon(counts.dtype) ** 2, 0, counts)
        components = self.of_family(params)
        fitted, collapsed = self.family.maximize(components, counts, of_components, frame)
        own = self.fit_own(params, counts, tallies, frame.terms)

        def standardize(change: Params) -> Params:
            parts = self.family.standardize(components, prepared[1], collapsed, self.of_family(change))
            return self.standardize_own(params, own, {name: change[name] for name in own}) | parts

        return Step(own | fitted, counts, collapsed, standardize)

    def standardize_own(self, params: Params, following: Params, change: Params) -> Params:
        return self.standardize(params, change)

    def log_prior(self, params: Params, prepared: Any, frame: Frame) -> Any:
        return super().log_prior(params, prepared, frame) + self.family.log_prior(prepared[1], frame.terms.prior)

    def revivable(self) -> tuple[str, ...]:
        return self.simplexes + self.family.revivable

    def confine(self, target: Params, params: Params, terms: Terms) -> Params:
        components = self.family.confine(self.of_family(target), self.of_family(params), terms)
        return super().confine(target, params, terms) | components

    def scales(self, params: Params) -> Params:
        return super().scales(params) | self.family.scales(self.of_family(params))

    def leap_units(self, params: Params, step: Step) -> Params:
        return super().leap_units(params, step) | self.family.leap_units(self.of_family(params))

    def pinned(self, terms: Terms) -> Any:
        pinned, larger = np.ones(self.k, bool), self.family.shapes(self.k + 1, 1)
        for name, shape in self.family.shapes(self.k, 1).items():
            # Other components settle a parameter that all of them share.
            if name not in terms.prior and shape != larger[name]:
                pinned = pinned & (
                    jnp.all(terms.frozen[name].reshape(self.k, -1), axis=1) if name in terms.frozen else False
                )
        return pinned

    def duplicates(self, params: Params, rows: Rows, schedule: Schedule) -> Array:
        quantiles = jnp.asarray((np.arange(_WITNESS_ROWS) + 0.5) / _WITNESS_ROWS, rows.x.dtype)
        # A row with no entries looks the same to every component.
        telling = rows.weights * ~jnp.all(jnp.isnan(rows.x), axis=1)
        return coincide(self.family.fingerprints(self.prepare(params, schedule)[1], rows_at(rows, telling, quantiles)))


def coincide(fingerprints: Array) -> Array:
    """Which pairs of rows agree, as far as a converged fit can tell."""
    squares = jax.lax.map(lambda row: jnp.sum((fingerprints - row) ** 2, axis=1), fingerprints, batch_size=8)
    return squares < 4 * epsilon(fingerprints.dtype) ** (2 / 3)


@functools.partial(jit_by_type, static_argnums=3)
def _sample(model: Structure, params: Params, key: Array, n: int) -> tuple[Array, Array]:
    label_key, row_key = jax.random.split(key)
    labels = model.sample_labels(params, label_key, n)
    return model.family.sample(model.of_family(params), row_key, labels), labels
