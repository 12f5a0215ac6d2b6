"""Problems from Hock and Schittkowski, "Test examples for nonlinear programming codes" (1981), by their numbers.

Inequalities are written as in that collection, as values that must be zero or more.
"""

from collections.abc import Callable
from math import inf, pi, sqrt
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import cos, exp, log, sin

import jaxopt_lab as jl


class Problem(NamedTuple):
    """The functions take the variables one by one. Constraints return lists."""

    start: list
    optimum: float
    objective: Callable
    equalities: Callable | None = None
    inequalities: Callable | None = None
    lower: float | list = -inf
    upper: float | list = inf

    def value(self, x):
        return self.objective(*x)

    def rows(self, kind, x):
        return jnp.stack(getattr(self, kind)(*x))

    @property
    def bounds(self):
        return tuple(np.broadcast_to(np.array(side, float), len(self.start)) for side in (self.lower, self.upper))

    def violation(self, x):
        misses = [self.bounds[0] - x, x - self.bounds[1]]
        misses += [np.abs(self.rows("equalities", x))] if self.equalities else []
        misses += [-self.rows("inequalities", x)] if self.inequalities else []
        return float(np.concatenate(misses).max())

    def constraints(self):
        listed = [jl.Equality(lambda x: self.rows("equalities", x))] if self.equalities else []
        return listed + ([jl.Inequality(lambda x: -self.rows("inequalities", x))] if self.inequalities else [])

    def solve(self, **options):
        return jl.minimize(
            self.value, np.array(self.start, float), bounds=self.bounds, constraints=self.constraints(), **options
        )


def _rosenbrock(a, b):
    return 100 * (b - a**2) ** 2 + (1 - a) ** 2


def _mixture(*x):
    energies = [-6.089, -17.164, -34.054, -5.914, -24.721, -14.986, -24.1, -10.708, -26.662, -22.179]
    return sum(amount * (energy + log(amount / sum(x))) for amount, energy in zip(x, energies))


def _balances(a, b, c, d, e, f, g, h, i, j):
    return [a + 2 * b + 2 * c + f + j - 2, d + 2 * e + f + g - 1, c + g + h + 2 * i + j - 1]


def _power_flow(limit, optimum):
    return Problem(
        [0, 0, 0, 0],
        optimum,
        lambda a, b, c, d: 3 * a + 1e-6 * a**3 + 2 * b + 2e-6 / 3 * b**3,
        lambda a, b, c, d: [
            1000 * sin(-c - 0.25) + 1000 * sin(-d - 0.25) + 894.8 - a,
            1000 * sin(c - 0.25) + 1000 * sin(c - d - 0.25) + 894.8 - b,
            1000 * sin(d - 0.25) + 1000 * sin(d - c - 0.25) + 1294.8,
        ],
        lambda a, b, c, d: [d - c + limit, c - d + limit],
        [0, 0, -limit, -limit],
        [1200, 1200, limit, limit],
    )


def _on_the_sphere(a, b, c, d, e):
    return [a**2 + b**2 + c**2 + d**2 + e**2 - 10, b * c - 5 * d * e, a**3 + b**3 + 1]


PROBLEMS = {
    6: Problem([-1.2, 1], 0, lambda a, b: (1 - a) ** 2, lambda a, b: [10 * (b - a**2)]),
    7: Problem([2, 2], -sqrt(3), lambda a, b: log(1 + a**2) - b, lambda a, b: [(1 + a**2) ** 2 + b**2 - 4]),
    9: Problem([0, 0], -0.5, lambda a, b: sin(pi * a / 12) * cos(pi * b / 16), lambda a, b: [4 * a - 3 * b]),
    10: Problem([-10, 10], -1, lambda a, b: a - b, None, lambda a, b: [-3 * a**2 + 2 * a * b - b**2 + 1]),
    13: Problem([-2, -2], 1, lambda a, b: (a - 2) ** 2 + b**2, None, lambda a, b: [(1 - a) ** 3 - b], 0),
    14: Problem(
        [2, 2],
        9 - 2.875 * sqrt(7),
        lambda a, b: (a - 2) ** 2 + (b - 1) ** 2,
        lambda a, b: [a - 2 * b + 1],
        lambda a, b: [1 - a**2 / 4 - b**2],
    ),
    15: Problem([-2, 1], 306.5, _rosenbrock, None, lambda a, b: [a * b - 1, a + b**2], upper=[0.5, inf]),
    19: Problem(
        [20.1, 5.84],
        -6961.81387558,
        lambda a, b: (a - 10) ** 3 + (b - 20) ** 3,
        None,
        lambda a, b: [(a - 5) ** 2 + (b - 5) ** 2 - 100, 82.81 - (b - 5) ** 2 - (a - 6) ** 2],
        [13, 0],
        100,
    ),
    26: Problem(
        [-2.6, 2, 2], 0, lambda a, b, c: (a - b) ** 2 + (b - c) ** 4, lambda a, b, c: [(1 + b**2) * a + c**4 - 3]
    ),
    27: Problem([2, 2, 2], 0.04, lambda a, b, c: (a - 1) ** 2 / 100 + (b - a**2) ** 2, lambda a, b, c: [a + c**2 + 1]),
    29: Problem(
        [1, 1, 1], -16 * sqrt(2), lambda a, b, c: -a * b * c, None, lambda a, b, c: [48 - a**2 - 2 * b**2 - 4 * c**2]
    ),
    33: Problem(
        [0, 0, 3],
        sqrt(2) - 6,
        lambda a, b, c: (a - 1) * (a - 2) * (a - 3) + c,
        None,
        lambda a, b, c: [c**2 - b**2 - a**2, a**2 + b**2 + c**2 - 4],
        0,
        [inf, inf, 5],
    ),
    34: Problem(
        [0, 1.05, 2.9],
        -np.log(np.log(10)),
        lambda a, b, c: -a,
        None,
        lambda a, b, c: [b - exp(a), c - exp(b)],
        0,
        [100, 100, 10],
    ),
    39: Problem([2, 2, 2, 2], -1, lambda a, b, c, d: -a, lambda a, b, c, d: [b - a**3 - c**2, a**2 - b - d**2]),
    40: Problem(
        [0.8] * 4,
        -0.25,
        lambda a, b, c, d: -a * b * c * d,
        lambda a, b, c, d: [a**3 + b**2 - 1, a**2 * d - c, d**2 - b],
    ),
    43: Problem(
        [0, 0, 0, 0],
        -44,
        lambda a, b, c, d: a**2 + b**2 + 2 * c**2 + d**2 - 5 * a - 5 * b - 21 * c + 7 * d,
        None,
        lambda a, b, c, d: [
            8 - a**2 - b**2 - c**2 - d**2 - a + b - c + d,
            10 - a**2 - 2 * b**2 - c**2 - 2 * d**2 + a + d,
            5 - 2 * a**2 - b**2 - c**2 - 2 * a + b + d,
        ],
    ),
    49: Problem(
        [10, 7, 2, -3, 0.8],
        0,
        lambda a, b, c, d, e: (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6,
        lambda a, b, c, d, e: [a + b + c + 4 * d - 7, c + 5 * e - 6],
    ),
    55: Problem(
        [1, 2, 0, 0, 0, 2],
        19 / 3,
        lambda a, b, c, d, e, f: a + 2 * b + 4 * e + exp(a * d),
        lambda a, b, c, d, e, f: [a + 2 * b + 5 * e - 6, a + b + c - 3, d + e + f - 2, a + d - 1, b + e - 2, c + f - 2],
        None,
        0,
        [1, inf, inf, 1, inf, inf],
    ),
    61: Problem(
        [0, 0, 0],
        -143.6461422,
        lambda a, b, c: 4 * a**2 + 2 * b**2 + 2 * c**2 - 33 * a + 16 * b - 24 * c,
        lambda a, b, c: [3 * a - 2 * b**2 - 7, 4 * a - c**2 - 11],
    ),
    64: Problem(
        [1, 1, 1],
        6299.842428,
        lambda a, b, c: 5 * a + 50000 / a + 20 * b + 72000 / b + 10 * c + 144000 / c,
        None,
        lambda a, b, c: [1 - 4 / a - 32 / b - 120 / c],
        1e-5,
    ),
    71: Problem(
        [1, 5, 5, 1],
        17.0140173,
        lambda a, b, c, d: a * d * (a + b + c) + c,
        lambda a, b, c, d: [a**2 + b**2 + c**2 + d**2 - 40],
        lambda a, b, c, d: [a * b * c * d - 25],
        1,
        5,
    ),
    74: _power_flow(0.55, 5126.4981),
    75: _power_flow(0.48, 5174.4129),
    78: Problem([-2, 1.5, 2, -1, -1], -2.91970041, lambda a, b, c, d, e: a * b * c * d * e, _on_the_sphere),
    80: Problem(
        [-2, 2, 2, -1, -1],
        0.0539498478,
        lambda a, b, c, d, e: exp(a * b * c * d * e),
        _on_the_sphere,
        None,
        [-2.3, -2.3, -3.2, -3.2, -3.2],
        [2.3, 2.3, 3.2, 3.2, 3.2],
    ),
    100: Problem(
        [1, 2, 0, 4, 0, 1, 1],
        680.6300573,
        lambda a, b, c, d, e, f, g: (
            ((a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6)
            + (7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g)
        ),
        None,
        lambda a, b, c, d, e, f, g: [
            127 - 2 * a**2 - 3 * b**4 - c - 4 * d**2 - 5 * e,
            282 - 7 * a - 3 * b - 10 * c**2 - d + e,
            196 - 23 * a - b**2 - 6 * f**2 + 8 * g,
            -4 * a**2 - b**2 + 3 * a * b - 2 * c**2 - 5 * f + 11 * g,
        ],
    ),
    106: Problem(
        [5000, 5000, 5000, 200, 350, 150, 225, 425],
        7049.24802,
        lambda a, b, c, *_: a + b + c,
        None,
        lambda a, b, c, d, e, f, g, h: [
            1 - 0.0025 * (d + f),
            1 - 0.0025 * (e + g - d),
            1 - 0.01 * (h - e),
            a * f - 833.33252 * d - 100 * a + 83333.333,
            b * g - 1250 * e - b * d + 1250 * d,
            c * h - 1250000 - c * e + 2500 * e,
        ],
        [100, 1000, 1000, 10, 10, 10, 10, 10],
        [10000] * 3 + [1000] * 5,
    ),
    112: Problem([0.1] * 10, -47.76109086, _mixture, _balances, None, 1e-6),
}
