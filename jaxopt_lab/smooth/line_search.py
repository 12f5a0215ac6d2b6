"""The one line search: a bracketing search for the strong Wolfe conditions, driven one trial at a time.

It never evaluates anything itself, so the loop around it holds a single copy of the user's function.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import pick

_DECREASE = 1e-4
_MAX_TRIALS = 60
# Cancellation inside f can hide a relative change this small, even in float64.
NEGLIGIBLE = 1e-12


class Sample(NamedTuple):
    """The function along the line, at one step length."""

    length: Array
    value: Array
    slope: Array


class Outcome(NamedTuple):
    """What a trial has shown."""

    value: Array
    slope: Array
    promised: Array  # the change of value, to first order
    bent: Any  # a bound has turned the path, so its slope may jump past zero


class Acceptance(NamedTuple):
    """Which steps a method takes."""

    flattening: float = 0.9  # the share of the first slope that may remain
    backtracks_only: Any = False  # any step that lowers the value enough
    takes_any: bool = False  # any step to a finite value


class Search(NamedTuple):
    length: Array  # to try next
    origin: Sample
    best: Sample
    bound: Sample  # a minimum lies between `best` and this, whose length is infinite until one is found
    pace: Array  # doubles with each trial, so that a step wrong by many powers of ten is mended soon
    settling: Array  # the search has given up, and the next trial is `best` again


def begin(value: Array, slope: Array) -> Search:
    zero = jnp.zeros_like(value)
    origin = Sample(zero, value, slope)
    return Search(zero + 1, origin, origin, Sample(zero + jnp.inf, value, slope), zero + 2, zero > 0)


def quantized(factor: Array) -> Array:
    """`factor` to 8 bits. A step length is then locally constant, which makes the derivative of a step exact."""
    return lax.reduce_precision(lax.stop_gradient(factor), jnp.finfo(factor.dtype).nexp, 8)


def rounding(value: Array, eps: float) -> Array:
    """How far apart two values may be from rounding alone."""
    return 4 * eps * jnp.abs(value)


def observe_noise(noise: Array, search: Search, value: Array, slope: Array) -> Array:
    """Update an estimate of the rounding in f, which cancellation can make far larger than `rounding`.

    A value that does not fall where both slopes say it must shows noise. A fall that they predict bounds it.
    """
    origin = search.origin
    rise, predicted = value - origin.value, search.length * (origin.slope + slope) / 2
    contradicts = (rise >= 0) & (slope < 0) & (slope > 2 * origin.slope)
    confirms = jnp.abs(rise - predicted) < -rise / 8
    return pick(
        contradicts,
        jnp.maximum(pick(rise > 0, rise, -predicted), noise / 4),
        pick(confirms, jnp.minimum(noise, -rise / 8), noise),
    )


def advance(
    search: Search, outcome: Outcome, resolution: Array, acceptance: Acceptance, eps: float
) -> tuple[Search, Array, Array]:
    """Take in the trial at `search.length`, and return the next search, `accepted` and `failed`.

    `resolution` is the change of length below which the point does not move. Where values differ by
    rounding alone the slopes decide, which finds x to full precision and not only to its square root.
    """
    origin, best, bound = search.origin, search.best, search.bound
    value, slope = outcome.value, outcome.slope
    trial = Sample(search.length, value, slope)
    slight = NEGLIGIBLE * jnp.abs(origin.value)
    noise = rounding(origin.value, eps) + pick(jnp.abs(outcome.promised) < slight, slight, 0)
    finite = jnp.isfinite(value) & jnp.isfinite(slope)
    better = finite & (value <= best.value + noise)
    decreases = (value <= origin.value + _DECREASE * outcome.promised + noise) | (value == origin.value)
    # From a concave start, it is the steepest slope so far that must ease.
    flattens = jnp.abs(slope) <= -acceptance.flattening * jnp.minimum(origin.slope, best.slope)
    good = better & decreases & (flattens | outcome.bent | acceptance.backtracks_only)
    accepted = good | (finite & (search.settling | acceptance.takes_any))

    overshot = slope * (bound.length - best.length) >= 0
    bound = Sample(*(pick(better, pick(overshot, b, old), t) for t, b, old in zip(trial, best, bound)))
    best = Sample(*(pick(better, t, b) for t, b in zip(trial, best)))
    bracketed = bound.length < jnp.inf
    pace, width = 2 * search.pace, bound.length - best.length
    beyond = jnp.maximum(2, 1 / jnp.maximum(1 - best.slope / origin.slope, 1 / pace))
    factor = pick(bracketed, _inner_fraction(best, bound, noise, pace), pick(beyond >= 2, beyond, pace))
    factor = quantized(factor)
    length = pick(bracketed, best.length + factor * width, best.length * factor)

    gives_up = (jnp.abs(width) <= resolution + eps * best.length) | (pace > 2.0**_MAX_TRIALS)
    settling = gives_up & (best.value < origin.value) & ~search.settling
    search = Search(pick(settling, best.length, length), origin, best, bound, pace, settling)
    return search, accepted, gives_up & ~(settling | accepted)


def _inner_fraction(best: Sample, bound: Sample, noise: Array, pace: Array) -> Array:
    """How far to go from `best` towards `bound`."""
    rise = bound.value - best.value
    promised = best.slope * (best.length - bound.length)
    from_values = 0.5 * promised / (rise + promised)
    from_slopes = best.slope / (best.slope - bound.slope)
    guess = pick(jnp.abs(rise) <= noise, from_slopes, from_values)
    # Where the two agree the function is a parabola, and a first guess may be as small as it likes.
    trusted = jnp.abs(from_slopes - guess) < 0.5 * guess
    least = pick(
        best.length > 0,
        0.3 * jnp.sqrt(best.length / (best.length + bound.length)),
        pick(trusted, 0, 0.4 / pace),
    )
    return pick(guess > least, jnp.minimum(guess, 0.7), least)
