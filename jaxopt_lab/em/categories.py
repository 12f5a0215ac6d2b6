"""Families whose `probs` sum to 1 over categories."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import pick, pytree, ratio, static
from jaxopt_lab.core.inputs import require_count
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.em import probabilities, seeding, stirling
from jaxopt_lab.em.counts import Nonnegative, Tallied, log_poisson
from jaxopt_lab.em.frame import Frame
from jaxopt_lab.em.priors import Dirichlet
from jaxopt_lab.em.probabilities import least_probability, proportions, safe_log, with_infinity
from jaxopt_lab.em.rows import Rows, rows_at, sum_chunks
from jaxopt_lab.em.terms import Params, Shapes, Terms

# Up to this many categories, products with a one-hot matrix beat a gather and a scatter.
_MAX_ONE_HOT = 32


class _Categories(Nonnegative):
    name: ClassVar = "probs"
    priors: ClassVar = {"probs": Dirichlet}
    revivable: ClassVar = ("probs",)

    def num_parameters(self, k: int, d: int) -> int:
        *leading, categories = self.shapes(k, d)["probs"]
        return math.prod(leading) * (categories - 1)

    def validate(self, params: dict[str, np.ndarray]) -> None:
        probabilities.validate("probs", params)

    def start(self, centres: Array, spread: Array, frame: Frame) -> Params:
        """`centres` are tallies, and `spread` those of all the data. An average draw is added, to rule nothing out."""
        overall = proportions(spread + jnp.mean(spread) / 100 + least_probability(spread.dtype))
        return {"probs": proportions(centres + overall)}

    def maximize(self, params: Params, counts: Array, statistics: Array, frame: Frame) -> tuple[Params, Array]:
        old = params["probs"]
        probs = probabilities.fitted("probs", statistics.reshape(old.shape), old, frame.terms)
        return {"probs": probs}, jnp.zeros((len(old), 1), bool)

    def confine(self, target: Params, params: Params, terms: Terms) -> Params:
        return {"probs": probabilities.confined("probs", target["probs"], params["probs"], terms)}


@pytree
@dataclasses.dataclass(frozen=True)
class Categorical(_Categories):
    """Independent symbols from 0 to `n - 1`, with `probs` (k, d, n), or (k, n) for one column."""

    n: int = static()
    support: ClassVar = "whole numbers from 0 to n - 1"

    def __post_init__(self) -> None:
        require_count("n", self.n, 1)

    def shapes(self, k: int, d: int) -> Shapes:
        return {"probs": (k, self.n) if d == 1 else (k, d, self.n)}

    def num_columns(self, params: Params) -> int:
        return math.prod(params["probs"].shape[1:-1])

    def row_width(self, k: int, d: int) -> int:
        return d * (self.n if self.n <= _MAX_ONE_HOT else k)

    def supports(self, x: Any) -> Any:
        return (x >= 0) & (x < self.n) & (x == x.round())

    def seed(self, sample: Rows, frame: Frame, draw: seeding.Draw, init: Params) -> tuple[Params, Array]:
        # Symbols have no distances to cluster by. Each component leans towards one row, and noise parts equal rows.
        k, d = len(draw.quantiles), sample.x.shape[1]
        overall = sum_chunks(lambda x, weights: self.statistics(None, x, weights[None]), *sample)
        quantiles = (draw.quantiles[:, 0] + np.arange(k, dtype=np.float32)) / k
        leanings = self.statistics(None, rows_at(sample, sample.weights, quantiles), jnp.eye(k, dtype=overall.dtype))
        noise = jax.random.exponential(draw.key, leanings.shape, np.float32)
        tallies = leanings * (1 - 1 / d) + noise * proportions(overall + least_probability(overall.dtype))
        probs = self.start(tallies, overall, frame)["probs"]
        return {"probs": probs.reshape(self.shapes(k, d)["probs"])}, jnp.ones(k, probs.dtype)

    def log_density(self, prepared: Params, x: Array) -> Array:
        logs = safe_log(proportions(prepared["probs"])).reshape(len(prepared["probs"]), -1)
        if self.n <= _MAX_ONE_HOT:
            return with_infinity(einsum("kc,cn->kn", logs, self._one_hot(x)))
        return with_infinity(jnp.sum(logs.T.at[self._cells(x)].get(mode="fill", fill_value=0), axis=0).T)

    def statistics(self, prepared: Any, x: Array, responsibilities: Array) -> Array:
        k, d = len(responsibilities), len(x)
        if self.n <= _MAX_ONE_HOT:
            return einsum("cn,kn->kc", self._one_hot(x), responsibilities).reshape(k, d, self.n)
        sums = jnp.zeros((d * self.n, k), x.dtype).at[self._cells(x)].add(responsibilities.T, mode="drop")
        return sums.T.reshape(k, d, self.n)

    def sample(self, params: Params, key: Array, labels: Array) -> Array:
        ends = jnp.cumsum(params["probs"], axis=-1).reshape(len(params["probs"]), -1, self.n)
        draws = 1 - jax.random.uniform(key, (len(labels), ends.shape[1]), ends.dtype)
        search = jax.vmap(lambda ends, draws: jnp.searchsorted(ends, draws * ends[-1]), (0, 1), 1)
        return jax.vmap(search, (0, None))(ends, draws)[labels, jnp.arange(len(labels))]

    def _one_hot(self, x: Array) -> Array:
        return (x[:, None] == np.arange(self.n, dtype=x.dtype)[:, None]).astype(x.dtype).reshape(-1, x.shape[1])

    def _cells(self, x: Array) -> Array:
        """Indices into the flat table of columns and symbols. A missing value points past its end."""
        offsets = self.n * np.arange(len(x), dtype=np.int32)[:, None]
        return pick(jnp.isnan(x), self.n * len(x), x.astype(np.int32) + offsets)


@pytree
@dataclasses.dataclass(frozen=True)
class Multinomial(_Categories, Tallied):
    """Rows of counts over d categories, with `probs` (k, d). Each row has its own total.

    Args:
        trials: The total of a row, which only sampling needs.
    """

    trials: int | None = static(None)
    support: ClassVar = "zero or more, in rows that are whole or wholly missing"

    def __post_init__(self) -> None:
        if self.trials is not None:
            require_count("trials", self.trials, 1)

    def shapes(self, k: int, d: int) -> Shapes:
        return {"probs": (k, d)}

    def supports(self, x: Any) -> Any:
        return (x >= 0) & (x == x).all(axis=0)

    def tallies(self, x: Array, seen: Array) -> tuple[Array, ...]:
        return (x,)

    def seed(self, sample: Rows, frame: Frame, draw: seeding.Draw, init: Params) -> tuple[Params, Array]:
        # Between the square roots of proportions, noise is about the same in every direction.
        counts = jnp.nan_to_num(sample.x)
        totals = jnp.sum(counts, axis=1, keepdims=True)
        roots = Rows(jnp.sqrt(ratio(counts, totals)), sample.weights * totals[:, 0])
        clusters = seeding.find_clusters(roots, frame._replace(scale=jnp.ones_like(frame.scale)), draw)
        return self.start(clusters.centres**2 * jnp.sum(frame.centre), frame.centre, frame), clusters.counts

    def log_base(self, x: Array) -> Array:
        (counts,) = self._tallies(x)
        return stirling.remainder(jnp.sum(counts, axis=0)) - jnp.sum(stirling.remainder(counts), axis=0)

    def log_density(self, prepared: Params, x: Array) -> Array:
        (counts,) = self._tallies(x)
        return log_poisson(counts, proportions(prepared["probs"]), jnp.broadcast_to(jnp.sum(counts, axis=0), x.shape))

    def sample(self, params: Params, key: Array, labels: Array) -> Array:
        if self.trials is None:
            raise ValueError("To sample, give the total of a row: Multinomial(trials).")
        probs = params["probs"][labels]
        return jax.random.multinomial(key, self.trials, probs, dtype=probs.dtype).astype(int)
