"""Probabilistic latent semantic analysis."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, pick, pytree, ratio, static
from jaxopt_lab.core.inputs import require_count
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.em import probabilities, topics
from jaxopt_lab.em.cells import cut_cells, products, read_cells
from jaxopt_lab.em.data import Data
from jaxopt_lab.em.fitting import fit
from jaxopt_lab.em.frame import Frame, Summary, summarize
from jaxopt_lab.em.model import Arranged, Model, Step
from jaxopt_lab.em.probabilities import proportions
from jaxopt_lab.em.result import FitResult
from jaxopt_lab.em.rows import Rows
from jaxopt_lab.em.seeding import Draw
from jaxopt_lab.em.structure import coincide
from jaxopt_lab.em.terms import Params, Shapes, Terms


@pytree
@dataclasses.dataclass(frozen=True)
class PLSA(Model):
    """`p(x|y) = sum_z p(x|z) p(z|y)` over k topics z, for a matrix of counts with one row for each y.

    The parameters are `probs` (k, columns), which holds p(x|z), and `weights` (rows, k), which holds p(z|y).
    The counts may be dense, or sparse in any format of SciPy or JAX.

    Reference:
        Hofmann (1999), Probabilistic latent semantic analysis.
    """

    k: int = static()
    simplexes: ClassVar = ("weights", "probs")

    def __post_init__(self) -> None:
        require_count("k", self.k, 1)

    def fold_in(self, params: Params, counts: Any, **options: Any) -> FitResult:
        """Fit `weights` for new rows, with the topics held. Columns that no topic allows are left out.

        The options are those of `fit`.
        """
        data = self.read(counts, options.pop("weights", None), None, False)
        if not isinstance(params, dict) or "probs" not in params:
            raise ValueError("params must be a dict with the key 'probs', such as the x of a fit.")
        held = self.checked("params", {"probs": params["probs"]}, data.size, data.dtype, partial=True)
        possible = (held["probs"] > 0).any(axis=0)
        data = dataclasses.replace(data, weights=data.weights * jnp.asarray(possible)[data.x[:, 1]])
        return fit(self, data, init=held, frozen="probs", **options)

    def shapes(self, d: int, n: int = 1) -> Shapes:
        return {"weights": (n, self.k), "probs": (self.k, d)}

    def read(self, data: Any, weights: Any, lengths: Any, missing: bool) -> Data:
        if isinstance(data, Data):
            return data
        if lengths is not None or missing:
            raise ValueError("lengths and missing are not for PLSA, whose data are a matrix of counts.")
        return read_cells(data, weights)

    def within(self, chunk: Data, offset: int, size: tuple[int, int]) -> Data:
        return dataclasses.replace(chunk, x=chunk.x + np.array([offset, 0], np.int32), table=size[::-1])

    def tile_bytes(self, data: Data, arranged: Arranged) -> int:
        return 2 * self.k * arranged.rows.weights[0].size * data.dtype.itemsize

    def arrange(self, data: Data, schedule: Schedule) -> Arranged:
        cells, rows = cut_cells(data, self.k, schedule)
        return Arranged(cells, links=rows)

    def summarize(self, data: Arranged, heaviest: Any, missing: bool) -> Summary:
        counts = data.rows.weights.reshape(1, -1)
        return summarize(Rows(counts[:, None][:, :0], counts), heaviest, missing)

    def default_restarts(self, size: tuple[int, int]) -> int:
        return 1

    def sketch(self, total: Callable[..., Any], size: tuple[int, int], frame: Frame, schedule: Schedule) -> Any:
        return topics.embedded(total, self.k, size, frame, schedule)

    def start(self, sample: Any, frame: Frame, draw: Draw, init: Params, size: tuple[int, int]) -> Params:
        weights = jnp.full((size[1], self.k), 1 / self.k, frame.total.dtype)
        return {
            "weights": weights,
            "probs": init["probs"] if "probs" in init else topics.starting_topics(sample, frame, draw),
        }

    def prepare(self, params: Params, schedule: Schedule) -> tuple[Array, Array]:
        return proportions(params["weights"]), proportions(params["probs"]).T

    def expect(
        self, prepared: Any, data: Arranged, frame: Any, schedule: Schedule, slack: Array | None
    ) -> tuple[Array, PyTree]:
        """The statistics are the expected counts of each row and of each column in each topic."""

        def entries(counts: Array, chances: Array) -> tuple[Array, Array]:
            chances = pick(counts == 0, 1, chances)
            return ratio(counts, chances), counts * jnp.log(chances)

        down, across, value = products(data.rows, data.links, prepared[0], prepared[1], entries)
        return value, (prepared[0] * down, prepared[1] * across)

    def maximize(self, params: Params, prepared: Any, statistics: PyTree, frame: Frame) -> Step:
        counts = {"weights": statistics[0], "probs": statistics[1].T}
        fitted = {name: probabilities.fitted(name, counts[name], params[name], frame.terms) for name in counts}
        return Step(
            fitted,
            jnp.sum(statistics[0], axis=0),
            jnp.zeros((self.k, 1), bool),
            lambda change: self.standardize(params, change),
        )

    def pinned(self, terms: Terms) -> Any:
        if "probs" in terms.frozen and "probs" not in terms.prior:
            return jnp.all(terms.frozen["probs"], axis=1)
        return np.full(self.k, "probs" in terms.prior)

    def duplicates(self, params: Params, rows: Rows, schedule: Schedule) -> Array:
        return coincide(jnp.sqrt(params["probs"]))
