"""The Gaussian family."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import epsilon, pick, ratio, static, zeros_like
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import when
from jaxopt_lab.em import quadratic
from jaxopt_lab.em.family import Expect, Expectation, Family, Params
from jaxopt_lab.em.rows import Frame
from jaxopt_lab.linear.dense import eliminate, inverse_cholesky

_COVARIANCES = ("full", "tied", "diag", "spherical")
# The expanded E-step may always magnify rounding by the first factor, and never by more than the second.
_LEAST_CANCELLATION, _MOST_CANCELLATION = 16, 1024
# Beyond this many columns, one chunk of pairwise products would no longer fit in any cache.
_MAX_EXPANDED_COLUMNS = 96
# The rounding in a computed second moment, in units of eps.
_MOMENT_NOISE = 32


class _Prepared(NamedTuple):
    means: Array
    variances: Array  # (k, d)
    root: Array  # of the precision: (k, d, d), or (k, d) for a diagonal
    offset: Array  # (k,): the log density at the mean


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian(Family):
    """Normal distributions, with parameters `means` (k, d) and `covariances`.

    A variance is raised only where it falls to the rounding of the numbers that it comes from. So the floor
    has no units, and leaves every cluster that the dtype can resolve exactly as it is.

    Args:
        covariance: "full" (k, d, d), "tied" (d, d), "diag" (k, d) or "spherical" (k,).
    """

    covariance: str = static("full")
    location: ClassVar[str] = "means"

    def __post_init__(self) -> None:
        if self.covariance not in _COVARIANCES:
            raise ValueError(f"covariance must be one of {_COVARIANCES}, but got {self.covariance!r}.")

    @property
    def _dense(self) -> bool:
        return self.covariance in ("full", "tied")

    def shapes(self, k: int, d: int) -> dict[str, tuple[int, ...]]:
        shapes = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
        return {"means": (k, d), "covariances": shapes[self.covariance]}

    def num_columns(self, params: Params) -> int:
        return math.prod(params["means"].shape[1:])

    def num_parameters(self, k: int, d: int) -> int:
        pairs = d * (d + 1) // 2
        return k * d + {"full": k * pairs, "tied": pairs, "diag": k * d, "spherical": k}[self.covariance]

    def row_width(self, k: int, d: int) -> int:
        return quadratic.num_features(d, self._dense) if self._expands(d) else k * d

    def validate(self, params: dict[str, np.ndarray]) -> None:
        if "covariances" not in params:
            return
        given = np.asarray(params["covariances"], np.float64)
        variances = np.diagonal(given, axis1=-2, axis2=-1) if self._dense else given
        valid = bool(np.all(variances > 0))
        if valid and self._dense:
            scaled = given / np.sqrt(variances[..., None] * variances[..., None, :])
            valid = np.allclose(scaled, scaled.mT, atol=1e-4) and bool(np.linalg.eigvalsh(scaled).min() > 0)
        if not valid:
            raise ValueError("covariances must be symmetric and positive definite.")

    def start(self, centres: Array, spread: Array, frame: Frame) -> Params:
        k, d = centres.shape
        variances = jnp.maximum(spread, jnp.max(_floor(centres, frame), axis=0))
        one = jnp.diag(variances) if self._dense else variances if self.covariance == "diag" else jnp.mean(variances)
        return {"means": centres, "covariances": jnp.broadcast_to(one, self.shapes(k, d)["covariances"])}

    def prepare(self, params: Params, schedule: Schedule) -> _Prepared:
        means, covariances = params["means"], params["covariances"]
        k, d = means.shape
        variances = self._variances(params)
        if self._dense:
            root = jnp.broadcast_to(inverse_cholesky((covariances + covariances.mT) / 2, schedule), (k, d, d))
        else:
            root = jax.lax.rsqrt(variances)
        log_root = jnp.log(jnp.diagonal(root, axis1=1, axis2=2) if self._dense else root)
        return _Prepared(means, variances, root, jnp.sum(log_root, axis=1) - d / 2 * math.log(2 * math.pi))

    def log_density(self, prepared: _Prepared, x: Array) -> Array:
        deviations = x - prepared.means[:, :, None]
        root = prepared.root
        whitened = einsum("kij,kjn->kin", root, deviations) if self._dense else root[:, :, None] * deviations
        return prepared.offset[:, None] - jnp.sum(whitened**2, axis=1) / 2

    def statistics(self, prepared: _Prepared, x: Array, responsibilities: Array) -> tuple[Array, Array]:
        deviations = x - prepared.means[:, :, None]
        weighted = responsibilities[:, None] * deviations
        second = einsum("kin,kjn->kij", weighted, deviations) if self._dense else jnp.sum(weighted * deviations, axis=2)
        return jnp.sum(weighted, axis=2), second

    def expectation(self, prepared: _Prepared, frame: Frame, expect: Expect, slack: Array | None) -> Expectation:
        def centred() -> Expectation:
            return Family.expectation(self, prepared, frame, expect, None)

        means, variances, root, offset = prepared
        if slack is None or not self._expands(means.shape[1]):
            return centred()
        limit = jnp.clip(slack / epsilon(means.dtype), _LEAST_CANCELLATION, _MOST_CANCELLATION)
        unsafe = quadratic.cancellation(means, variances, root, frame) > limit
        blank = Expectation(offset[0], offset, (means, root)), limit
        fast, lost = when(
            ~unsafe,
            lambda: quadratic.expanded_expectation(means, root, offset, frame, expect),
            zeros_like(blank),
        )
        return when(unsafe | (lost > _MOST_CANCELLATION), centred, fast)

    def maximize(
        self, params: Params, counts: Array, statistics: tuple[Array, Array], frame: Frame
    ) -> tuple[Params, Array]:
        first, second = statistics
        eps = epsilon(counts.dtype)
        used = (counts > 0)[:, None]
        shift = ratio(first, counts[:, None])
        means = params["means"] + shift
        floor = _floor(means, frame) + _MOMENT_NOISE * eps * shift**2
        scatter = second - (first[:, :, None] * shift[:, None] if self._dense else first * shift)
        if self.covariance == "tied":
            floor = jnp.max(pick(used, floor, 0), axis=0, keepdims=True)
            found, used = jnp.sum(scatter, axis=0, keepdims=True) / jnp.sum(counts), used[:1] | True
        else:
            found = ratio(scatter, jnp.expand_dims(counts, range(1, scatter.ndim)))
        if self.covariance == "spherical":
            found, floor = (
                jnp.mean(found, axis=1, keepdims=True),
                jnp.mean(pick(frame.constant & ~jnp.all(frame.constant), 0, floor), axis=1, keepdims=True),
            )

        if self._dense:
            found = (found + found.mT) / 2
            added = jax.lax.stop_gradient(eliminate(*jax.lax.stop_gradient((found, floor)), _MOMENT_NOISE * eps)[1])
            collapsed = used & (added > 0)
            # A column that the others determine is flat in every component. One common variance, well
            # above rounding, keeps it out of the comparison between them.
            common = eps**0.5 * jnp.max(jnp.diagonal(found, axis1=1, axis2=2), axis=0)
            added += pick(jnp.all(collapsed | ~used, axis=0), jnp.abs(common), 0)
            found = pick(
                used[:, :, None],
                found + added[:, None] * np.eye(means.shape[1], dtype=means.dtype),
                params["covariances"],
            )
        else:
            collapsed = used & (found < floor)
            found = pick(used, jnp.maximum(found, floor), params["covariances"].reshape(found.shape))
        covariances = found.reshape(params["covariances"].shape)
        fitted = {"means": means, "covariances": covariances}
        # After a long move the floor is only the rounding of that move, and the next step lifts it.
        return fitted, collapsed & (shift**2 <= self._variances(fitted))

    def sample(self, params: Params, key: Array, labels: Array) -> Array:
        means = params["means"]
        noise = jax.random.normal(key, (len(labels), means.shape[1]), means.dtype)
        if not self._dense:
            return means[labels] + jnp.sqrt(self._variances(params))[labels] * noise
        factors = jnp.linalg.cholesky(params["covariances"]).reshape(-1, *noise.shape[1:] * 2)

        def colour(drawn: Array, component: tuple[Array, Array]) -> tuple[Array, None]:
            index, factor = component
            return pick((labels % len(factors) == index)[:, None], einsum("ij,nj->ni", factor, noise), drawn), None

        return means[labels] + jax.lax.scan(colour, noise, (jnp.arange(len(factors)), factors))[0]

    def scales(self, params: Params) -> Params:
        deviations = jnp.sqrt(self._variances(params))
        products = deviations[:, :, None] * deviations[:, None]
        units = {"full": products, "tied": products[0]}.get(self.covariance, params["covariances"])
        return {"means": deviations, "covariances": units}

    def standardize(self, params: Params, prepared: _Prepared, collapsed: Array, change: Params) -> Params:
        root, flat = prepared.root, collapsed
        if self._dense:
            means = einsum("kij,kj->ki", root, change["means"])
            half = einsum("kij,kjl->kil", root, jnp.broadcast_to(change["covariances"], root.shape))
            covariances, flat = einsum("kil,kjl->kij", half, root), collapsed[:, :, None] | collapsed[:, None]
        else:
            means, covariances = root * change["means"], root * self._variances(change) * root
        # A direction that sits on its floor is as wide as rounding, and moves by as much.
        return {
            "means": pick(collapsed & (jnp.abs(means) < 2), 0, means),
            "covariances": pick(flat & (jnp.abs(covariances) < 0.9), 0, covariances),
        }

    def _expands(self, d: int) -> bool:
        return not self._dense or d <= _MAX_EXPANDED_COLUMNS

    def _variances(self, params: Params) -> Array:
        covariances, shape = params["covariances"], params["means"].shape
        if self._dense:
            return jnp.broadcast_to(jnp.diagonal(covariances, axis1=-2, axis2=-1), shape)
        return jnp.broadcast_to(covariances.reshape(shape[0], -1), shape)


def _floor(means: Array, frame: Frame) -> Array:
    """The least variance, (k, d): the spacing of floats at the mean and, at zero, a trace of the column's scale."""
    info = jnp.finfo(means.dtype)
    return (info.eps * means) ** 2 + (info.eps**1.5 * frame.scale) ** 2 + 16 * info.tiny
