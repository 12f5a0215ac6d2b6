"""Families whose log density is linear in a few tallies of each column, so that a step is two matrix products."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import epsilon, pick, pytree, ratio, static
from jaxopt_lab.core.inputs import require_count
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.tiles import batch_maximum
from jaxopt_lab.em import probabilities, stirling
from jaxopt_lab.em.family import Family
from jaxopt_lab.em.frame import Frame
from jaxopt_lab.em.priors import Beta, Gamma
from jaxopt_lab.em.probabilities import MOST_SHRINKAGE, least_probability, safe_log, with_infinity
from jaxopt_lab.em.terms import Params, Shapes, Terms

# A start gets this much of an average event or trial, so that it rules nothing out.
_SMOOTHING = 0.25
_LEAST_RISE = 1.001


class Nonnegative(Family):
    """A family with one parameter, whose entries are never negative and may be frozen one by one."""

    name: ClassVar[str]
    confines: ClassVar = True

    def shapes(self, k: int, d: int) -> Shapes:
        return {self.name: (k,) if d == 1 else (k, d)}

    def marginalizing(self, gaps: int) -> Self:
        return self

    def checked_terms(self, terms: Terms, k: int, d: int) -> Terms:
        return terms

    def confine(self, target: Params, params: Params, terms: Terms) -> Params:
        return {self.name: probabilities.still_positive(target[self.name], params[self.name])}

    def standardize(self, params: Params, prepared: Any, collapsed: Array, change: Params) -> Params:
        return {self.name: probabilities.standardized(change[self.name], params[self.name])}

    def leap_units(self, params: Params) -> Params:
        return {self.name: probabilities.spread(params[self.name])}

    def fingerprints(self, prepared: Params, witnesses: Array) -> Array:
        return jnp.sqrt(self._matrix(prepared))

    def _matrix(self, params: Params) -> Array:
        return params[self.name].reshape(len(params[self.name]), -1)


class Tallied(Nonnegative):
    """Its statistics are sums of tallies, which are zero where a value is missing."""

    @abc.abstractmethod
    def tallies(self, x: Array, seen: Array) -> tuple[Array, ...]:
        """Arrays (d, n), for an `x` that is zero where it was not `seen`."""

    def statistics(self, prepared: Any, x: Array, responsibilities: Array) -> Array:
        return jnp.stack([einsum("dn,kn->kd", tally, responsibilities) for tally in self._tallies(x)])

    def row_width(self, k: int, d: int) -> int:
        return 4 * d

    def _tallies(self, x: Array) -> tuple[Array, ...]:
        return self.tallies(pick(jnp.isnan(x), 0, x), (~jnp.isnan(x)).astype(x.dtype))

    def _shaped(self, matrix: Array) -> Params:
        return {self.name: matrix.reshape(self.shapes(*matrix.shape)[self.name])}


def log_poisson(counts: Array, rates: Array, exposure: Array) -> Array:
    """Of `counts` (d, n) with means `rates` (k, d) times `exposure`: an array (k, n), less Stirling's remainder."""

    def direct() -> Array:
        return -jnp.sum(stirling.divergence(counts, rates[:, :, None] * exposure), axis=1)

    def expanded() -> Array:
        # Up to Stirling's part, this is the log probability of the counts at the rates that suit them best.
        best = jnp.sum(counts * jnp.log(pick(counts == 0, 1, ratio(counts, exposure, 1))) - counts, axis=0)
        return einsum("kd,dn->kn", safe_log(rates), counts) - einsum("kd,dn->kn", rates, exposure) - best

    # The expanded terms grow with the counts, and their difference does not.
    large = jnp.any(counts > epsilon(counts.dtype) ** (-1 / 3))
    return with_infinity(lax.cond(batch_maximum(large), direct, expanded))


class _Rates(Tallied):
    """The tallies are events, and the time in which they happened."""

    name: ClassVar = "rates"
    priors: ClassVar = {"rates": Gamma}
    support: ClassVar = "zero or more"

    def supports(self, x: Any) -> Any:
        return x >= 0

    def _events_and_time(self, params: Params, statistics: Array, terms: Terms) -> tuple[Array, Array]:
        events, time = statistics.reshape(2, *params["rates"].shape)
        if prior := terms.prior.get("rates"):
            return events + (prior.shape - 1) * terms.weight, time + prior.rate * terms.weight
        return events, time


@pytree
@dataclasses.dataclass(frozen=True)
class Poisson(_Rates):
    """Independent counts, with means `rates` (k, d), or (k,) for one column."""

    revivable: ClassVar = ("rates",)

    def validate(self, params: dict[str, np.ndarray]) -> None:
        if "rates" in params and params["rates"].min() < 0:
            raise ValueError("rates must be zero or more.")

    def tallies(self, x: Array, seen: Array) -> tuple[Array, ...]:
        return x, seen

    def start(self, centres: Array, spread: Array, frame: Frame) -> Params:
        return self._shaped(centres + _SMOOTHING * jnp.minimum(frame.centre, 1))

    def log_base(self, x: Array) -> Array:
        return -jnp.sum(stirling.remainder(self._tallies(x)[0]), axis=0)

    def log_density(self, prepared: Params, x: Array) -> Array:
        counts, seen = self._tallies(x)
        return log_poisson(counts, self._matrix(prepared), seen)

    def maximize(self, params: Params, counts: Array, statistics: Array, frame: Frame) -> tuple[Params, Array]:
        events, time = self._events_and_time(params, statistics, frame.terms)
        rates = ratio(events, time, lax.stop_gradient(params["rates"]))
        rates = pick(events > 0, jnp.maximum(rates, least_probability(rates.dtype)), rates)
        return {"rates": rates}, jnp.zeros(statistics.shape[1:], bool)

    def sample(self, params: Params, key: Array, labels: Array) -> Array:
        return jax.random.poisson(key, self._matrix(params)[labels])


@pytree
@dataclasses.dataclass(frozen=True)
class Exponential(_Rates):
    """Independent waiting times, with `rates` (k, d), or (k,) for one column. Their means are the reciprocals."""

    def validate(self, params: dict[str, np.ndarray]) -> None:
        if "rates" in params and params["rates"].min() <= 0:
            raise ValueError("rates must be positive.")

    def tallies(self, x: Array, seen: Array) -> tuple[Array, ...]:
        return seen, x

    def start(self, centres: Array, spread: Array, frame: Frame) -> Params:
        return self._shaped(1 / jnp.maximum(centres, pick(frame.centre > 0, frame.centre, 1) / 64))

    def log_density(self, prepared: Params, x: Array) -> Array:
        rates, (events, time) = self._matrix(prepared), self._tallies(x)
        return einsum("kd,dn->kn", jnp.log(rates), events) - einsum("kd,dn->kn", rates, time)

    def maximize(self, params: Params, counts: Array, statistics: Array, frame: Frame) -> tuple[Params, Array]:
        events, time = self._events_and_time(params, statistics, frame.terms)
        # On a time of exactly zero, the rate would grow without limit.
        least = events * (epsilon(time.dtype) ** 2 * frame.scale)
        collapsed = (time < least) & ~frame.terms.frozen.get("rates", np.False_)
        rates = pick(events > 0, ratio(events, jnp.maximum(time, least)), lax.stop_gradient(params["rates"]))
        return {"rates": rates}, collapsed.reshape(len(counts), -1)

    def confine(self, target: Params, params: Params, terms: Terms) -> Params:
        return {"rates": jnp.maximum(target["rates"], params["rates"] / MOST_SHRINKAGE)}

    def standardize(self, params: Params, prepared: Any, collapsed: Array, change: Params) -> Params:
        return Family.standardize(self, params, prepared, collapsed, change)

    def leap_units(self, params: Params) -> Params:
        return params

    def fingerprints(self, prepared: Params, witnesses: Array) -> Array:
        return jnp.log(self._matrix(prepared))

    def sample(self, params: Params, key: Array, labels: Array) -> Array:
        rates = self._matrix(params)[labels]
        return jax.random.exponential(key, rates.shape, rates.dtype) / rates


@pytree
@dataclasses.dataclass(frozen=True)
class Binomial(Tallied):
    """Independent numbers of successes in `trials`, with chances `probs` (k, d), or (k,) for one column.

    If the trials differ from row to row, give `Multinomial` the successes and the failures as two columns.
    """

    trials: int = static()
    name: ClassVar = "probs"
    priors: ClassVar = {"probs": Beta}
    revivable: ClassVar = ("probs",)
    support: ClassVar = "from 0 to the number of trials"

    def __post_init__(self) -> None:
        require_count("trials", self.trials, 1)

    def supports(self, x: Any) -> Any:
        return (x >= 0) & (x <= self.trials)

    def validate(self, params: dict[str, np.ndarray]) -> None:
        if "probs" in params and (params["probs"].min() < 0 or params["probs"].max() > 1):
            raise ValueError("probs must lie between 0 and 1.")

    def tallies(self, x: Array, seen: Array) -> tuple[Array, ...]:
        return x, self.trials * seen - x

    def start(self, centres: Array, spread: Array, frame: Frame) -> Params:
        probs = (centres + _SMOOTHING * frame.centre / self.trials) / (self.trials + _SMOOTHING)
        return self._shaped(_inside(probs, True, True))

    def log_base(self, x: Array) -> Array:
        if self.trials == 1:
            return super().log_base(x)
        successes, failures = self._tallies(x)
        whole, *parts = map(stirling.remainder, (successes + failures, successes, failures))
        return jnp.sum(whole - sum(parts), axis=0)

    def log_density(self, prepared: Params, x: Array) -> Array:
        probs, (successes, failures) = self._matrix(prepared), self._tallies(x)
        if self.trials == 1:
            return with_infinity(
                einsum("kd,dn->kn", safe_log(probs), successes) + einsum("kd,dn->kn", safe_log(1 - probs), failures)
            )
        trials = successes + failures
        return log_poisson(successes, probs, trials) + log_poisson(failures, 1 - probs, trials)

    def maximize(self, params: Params, counts: Array, statistics: Array, frame: Frame) -> tuple[Params, Array]:
        old, terms = params["probs"], frame.terms
        successes, failures = statistics.reshape(2, *old.shape)
        if prior := terms.prior.get("probs"):
            successes += (prior.a - 1) * terms.weight * (old > 0)
            failures += (prior.b - 1) * terms.weight * (old < 1)
        probs = _inside(ratio(successes, successes + failures, lax.stop_gradient(old)), successes > 0, failures > 0)
        # Beside 1, rounding can hide a steady rise in the chance of failure. It is then helped over the gap.
        hidden = (probs >= old) & (failures > (successes + failures) * (1 - old) * _LEAST_RISE)
        probs = pick(hidden, old - (1 - old) / 8, probs)
        return {"probs": probs}, jnp.zeros(statistics.shape[1:], bool)

    def confine(self, target: Params, params: Params, terms: Terms) -> Params:
        old = params["probs"]
        probs = jnp.minimum(super().confine(target, params, terms)["probs"], 1 - (1 - old) / MOST_SHRINKAGE)
        return {"probs": pick(old < 1, _inside(probs, old > 0, True), 1)}

    def standardize(self, params: Params, prepared: Any, collapsed: Array, change: Params) -> Params:
        probs, step = params["probs"], change["probs"]
        of_success, of_failure = probabilities.standardized(step, probs), probabilities.standardized(-step, 1 - probs)
        return {"probs": pick(probs < 0.5, of_success, -of_failure)}

    def leap_units(self, params: Params) -> Params:
        return {"probs": probabilities.spread(params["probs"] * (1 - params["probs"]) / self.trials)}

    def fingerprints(self, prepared: Params, witnesses: Array) -> Array:
        return jnp.arcsin(jnp.sqrt(self._matrix(prepared))) * self.trials**0.5

    def sample(self, params: Params, key: Array, labels: Array) -> Array:
        probs = self._matrix(params)[labels]
        return jax.random.binomial(key, self.trials, probs, dtype=probs.dtype).astype(int)


def Bernoulli() -> Binomial:
    """Independent zeros and ones, with `probs` (k, d) for a one, or (k,) for one column."""
    return Binomial(1)


def _inside(probs: Array, may_succeed: Any, may_fail: Any) -> Array:
    """Keep a possible outcome far enough from impossible that it can recover."""
    low, high = least_probability(probs.dtype), 1 - 4 * epsilon(probs.dtype)
    return pick(may_succeed & (probs < low), low, pick(may_fail & (probs > high), high, probs))
