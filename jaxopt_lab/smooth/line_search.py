"""The one line search: a bracketing search for the strong Wolfe conditions, driven one trial at a time.

It never evaluates anything itself, so the loop around it holds a single copy of the user's function.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import pick, ratio

_DECREASE = 1e-4
_CURVATURE = 0.9
_MAX_TRIALS = 60
# Once a lower point is known, this many trials inside a bracket are enough.
_MAX_REFINEMENTS = 12
# Interpolated factors keep this many bits. A step length is then locally constant in the problem's data,
# and treating it as constant gives the exact derivative of a step.
_BITS = 8


class Sample(NamedTuple):
    """The function along the line, at one step length."""

    length: Array
    value: Array
    slope: Array


class Search(NamedTuple):
    length: Array  # to try next
    origin: Sample
    best: Sample
    bound: Sample  # a minimum lies between `best` and this, whose length is infinite until one is found
    trials: Array
    refinements: Array
    settling: Array  # the search has given up, and the next trial is `best` again


def begin(value: Array, slope: Array) -> Search:
    zero = jnp.zeros_like(value)
    origin = Sample(zero, value, slope)
    return Search(zero + 1, origin, origin, Sample(zero + jnp.inf, value, slope), zero, zero, zero > 0)


def rounding(value: Array, eps: float) -> Array:
    """How far apart two values may be from rounding alone."""
    return 4 * eps * jnp.abs(value)


def advance(search: Search, value: Array, slope: Array, resolution: Array, eps: float) -> tuple[Search, Array, Array]:
    """Take in the trial at `search.length`, and return the next search, `accepted` and `failed`.

    `resolution` is the change of length below which the point does not move. Where values differ by
    rounding alone the slopes decide, which finds x to full precision and not only to its square root.
    """
    origin, best, bound = search.origin, search.best, search.bound
    trial = Sample(search.length, value, slope)
    noise = rounding(origin.value, eps)
    finite = jnp.isfinite(value) & jnp.isfinite(slope)
    better = finite & (value <= jnp.minimum(best.value, origin.value) + noise)
    decreases = value <= origin.value + _DECREASE * trial.length * origin.slope + noise
    # From a concave start, it is the steepest slope so far that must ease.
    flattens = jnp.abs(slope) <= -_CURVATURE * jnp.minimum(origin.slope, best.slope)
    accepted = (better & decreases & flattens) | (search.settling & finite)

    overshot = slope * (bound.length - best.length) >= 0
    bound = Sample(*(pick(better, pick(overshot, b, old), t) for t, b, old in zip(trial, best, bound)))
    best = Sample(*(pick(better, t, b) for t, b in zip(trial, best)))
    bracketed = bound.length < jnp.inf
    trials, refinements = search.trials + 1, search.refinements + (bracketed & (best.length > 0))
    width = bound.length - best.length
    inside = _inner_fraction(best, bound, noise, trials)
    beyond = jnp.clip(ratio(origin.slope, origin.slope - best.slope, jnp.inf), 2, 2 * jnp.exp2(trials))
    beyond = pick(best.slope <= origin.slope, 2 * jnp.exp2(trials), beyond)
    factor = lax.reduce_precision(pick(bracketed, inside, beyond), jnp.finfo(value.dtype).nexp, _BITS)
    length = pick(bracketed, best.length + factor * width, best.length * factor)

    gives_up = (jnp.abs(width) <= resolution) | (refinements >= _MAX_REFINEMENTS) | (trials >= _MAX_TRIALS)
    settling = gives_up & (best.value < origin.value) & ~search.settling
    search = Search(pick(settling, best.length, length), origin, best, bound, trials, refinements, settling)
    return search, accepted, gives_up & ~settling & ~accepted


def _inner_fraction(best: Sample, bound: Sample, noise: Array, trials: Array) -> Array:
    """How far to go from `best` towards `bound`."""
    width = bound.length - best.length
    # In units of the decrease that the slope at `best` promises over the bracket, so that squares stay in range.
    unit = -best.slope * width
    end_slope = bound.slope * width / unit
    rise = bound.value - best.value
    rise = pick(jnp.abs(rise) <= noise, (end_slope - 1) / 2, rise / unit)
    parabola = 0.5 / (rise + 1)
    bend, twist = 3 * rise + 2 - end_slope, end_slope - 1 - 2 * rise
    cubic = 1 / (bend + jnp.sqrt(jnp.maximum(bend * bend + 3 * twist, 0)))
    secant = 1 / (1 + end_slope)
    # Where all models agree the function is a parabola, and any fraction is safe. Otherwise shrink faster
    # with each trial, and never slower than the bisection of the logarithm.
    agree = (secant < 1.5 * parabola) & (parabola < 1.5 * secant)
    cautious = pick(cubic > 0, pick(parabola < 0.1, jnp.sqrt(cubic * parabola), cubic), 0)
    spread = jnp.sqrt(jnp.abs(best.length / bound.length))
    least = pick(best.length > 0, jnp.minimum(0.2, spread), 0.2 * jnp.exp2(-trials))
    guess = pick(agree & (best.length == 0), pick(cubic > 0, cubic, parabola), jnp.maximum(cautious, least))
    return pick(guess > 0, jnp.minimum(guess, 0.8), least)
