"""Descent on a tour by 2-opt, Or-opt and swaps of stretches, each priced in constant time from the roads it changes.

Only moves that join a city to one of its nearest are tried, and a city is looked at again only when its roads change.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import epsilon, pick
from jaxopt_lab.core.kernel import MAX_REDUCTION
from jaxopt_lab.core.schedule import current_schedule
from jaxopt_lab.core.tiles import run_tiled, when
from jaxopt_lab.heuristics.permutations import at
from jaxopt_lab.heuristics.pool import least

# The stretches of up to three cities that end at a given one, as the offset of their other end.
_STRETCHES = np.array([0, 1, 2, -1, -2], np.int32)


class Atlas(NamedTuple):
    roads: Array  # (n, n), finite
    nearest: Array  # (n, k)
    symmetric: Array  # if not, no move may reverse a stretch


class Tour(NamedTuple):
    order: Array
    places: Array  # of each city in `order`
    unchecked: Array  # for each city, whether a move from it might still help


class Exchange(NamedTuple):
    """From the place `start`, the `first` so many cities and the `second` so many change places round the tour."""

    start: Array
    first: Array
    second: Array
    reversing: Any  # the first stretch. With no second one, that is a 2-opt move.

    def applied(self, tour: Tour) -> Tour:
        n, both = len(tour.order), self.first + self.second
        was, now = _wrapped(tour.places - self.start, n), _wrapped(jnp.arange(n, dtype=np.int32) - self.start, n)
        goes = pick(was < self.first, pick(self.reversing, both - 1 - was, was + self.second), was - self.first)
        came = pick(now < self.second, now + self.first, pick(self.reversing, both - 1 - now, now - self.second))
        ends = (0, self.first - 1, self.first, both - 1, both, n - 1)
        return Tour(
            at(tour.order, _wrapped(self.start + pick(now < both, came, now), n)),
            _wrapped(self.start + pick(was < both, goes, was), n),
            functools.reduce(jnp.logical_or, (was == end for end in ends), tour.unchecked),
        )


def shortened(atlas: Atlas, tour: Tour) -> Tour:
    """A tour that no move from an unchecked city shortens."""
    if len(tour.order) <= 3:
        return tour
    schedule = current_schedule()
    return run_tiled(_descend, (atlas, tour), schedule.max_tile, schedule, sharing_pays=False)


def _descend(problem: tuple[Atlas, Tour]) -> Tour:
    atlas, cities = problem[0], jnp.arange(len(problem[1].order), dtype=np.int32)

    def next_city(tour: Tour) -> Array:
        marked = pick(tour.unchecked, cities, -1)
        parts = (marked[i : i + MAX_REDUCTION] for i in range(0, len(marked), MAX_REDUCTION))
        return functools.reduce(jnp.maximum, map(jnp.max, parts))

    def check(carry: tuple[Tour, Array]) -> tuple[Tour, Array]:
        tour, city = carry
        helps, exchange = _best_move(atlas, tour, jnp.maximum(city, 0))
        tour = tour._replace(unchecked=tour.unchecked & (cities != city))
        tour = when(helps, lambda: exchange.applied(tour), tour)
        return tour, next_city(tour)

    return lax.while_loop(lambda carry: carry[1] >= 0, check, (problem[1], next_city(problem[1])))[0]


def _wrapped(place: Array, n: int) -> Array:
    """`place % n` for one that is less than a lap out, without a division."""
    return pick(place < 0, place + n, pick(place >= n, place - n, place))


def _best_move(atlas: Atlas, tour: Tour, city: Array) -> tuple[Array, Exchange]:
    """The best move that puts `city` beside a near one. Axes are the kind of move, the side, and the near city."""
    n, here = len(tour.order), at(tour.places, city)
    side = np.arange(2, dtype=np.int32)[:, None]

    def city_at(place: Array) -> Array:
        return at(tour.order, _wrapped(place, n))

    def road(a: Array, b: Array) -> Array:
        return at(atlas.roads, *jnp.broadcast_arrays(a, b))

    def priced(added: list[Array], removed: list[Array], valid: Array) -> Array:
        # A gain must exceed its rounding, or the descent could go round for ever.
        doubt = 4 * epsilon(atlas.roads.dtype) * sum(map(jnp.abs, added + removed))
        return pick(valid, sum(added) - sum(removed) + doubt, 0)

    # The road that is cut leaves the near city on side 0, and arrives at it on side 1.
    cut = _wrapped(at(tour.places, at(atlas.nearest, city)) - side, n)
    left, right = city_at(cut), city_at(cut + 1)
    opened = road(left, right)

    own = here - side
    first, second = city_at(own), city_at(own + 1)
    span = _wrapped(cut - _wrapped(own, n), n)
    turns = priced(
        [road(first, left), road(second, right)], [road(first, second), opened], atlas.symmetric & (span > 1)
    )

    far = _STRETCHES[:, None, None]
    start, length = here + np.minimum(far, 0), np.abs(far) + 1
    before, after, other = city_at(start - 1), city_at(start + length), city_at(here + far)
    reversing = np.where(side == 0, far < 0, far > 0)
    passed = _wrapped(cut - _wrapped(start, n), n) + 1 - length
    shifts = priced(
        [road(left, pick(side == 0, city, other)), road(pick(side == 0, other, city), right), road(before, after)],
        [road(before, city_at(start)), road(city_at(start + length - 1), after), opened],
        (passed > 0) & (passed + length < n) & (atlas.symmetric | ~reversing),
    )

    # The city goes on to a near one, and the city that this frees to one near it: two stretches of any length swap.
    freed, onward = left[1][:, None], at(atlas.nearest, left[1])
    cut_again = _wrapped(at(tour.places, onward) - 1, n)
    last, follower = city_at(cut_again), city_at(here + 1)
    skipped, both = _wrapped(cut[1] - here, n)[:, None], _wrapped(cut_again - here, n)
    swaps = priced(
        [road(city, right[1][:, None]), road(freed, onward), road(last, follower)],
        [road(city, follower), opened[1][:, None], road(last, onward)],
        (skipped > 0) & (both > skipped),
    )

    def chosen(*of_each_kind: Any) -> Array:
        parts = (jnp.broadcast_to(part, kind.shape).ravel() for part, kind in zip(of_each_kind, (turns, shifts, swaps)))
        return at(jnp.concatenate(list(parts)), best)

    best = least(jnp.concatenate([turns.ravel(), shifts.ravel(), swaps.ravel()]))
    exchange = Exchange(
        _wrapped(chosen(own + 1, start, here + 1), n),
        chosen(span, length, skipped),
        chosen(np.int32(0), passed, both - skipped),
        chosen(True, reversing, False),
    )
    return chosen(turns, shifts, swaps) < 0, exchange
