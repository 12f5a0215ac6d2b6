"""The 35 sums of squares of Moré, Garbow and Hillstrom, with their data, standard starts and published minima.

Testing unconstrained optimization software, ACM Transactions on Mathematical Software 7 (1981).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

# fmt: off
_BARD = np.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
_GAUSSIAN = np.array([9, 44, 175, 540, 1295, 2420, 3521, 3989]) / 1e4
_MEYER = np.array([
    34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872.0,
])
_KOWALIK = np.array([
    [4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625],
    [0.1957, 0.1947, 0.1735, 0.16, 0.0844, 0.0627, 0.0456, 0.0342, 0.0323, 0.0235, 0.0246],
])
_OSBORNE_1 = np.array([
    844, 908, 932, 936, 925, 908, 881, 850, 818, 784, 751, 718, 685, 658, 628, 603, 580, 558, 538, 522, 506, 490,
    478, 467, 457, 448, 438, 431, 424, 420, 414, 411, 406,
]) / 1000
_OSBORNE_2 = np.array([
    1366, 1191, 1112, 1013, 991, 885, 831, 847, 786, 725, 746, 679, 608, 655, 616, 606, 602, 626, 651, 724, 649, 649,
    694, 644, 624, 661, 612, 558, 533, 495, 500, 423, 395, 375, 372, 391, 396, 405, 428, 429, 523, 562, 607, 653,
    672, 708, 633, 668, 645, 632, 591, 559, 597, 625, 739, 710, 729, 720, 636, 581, 428, 292, 162, 98, 54,
]) / 1000
# fmt: on


def steps(n):
    return np.arange(1.0, n + 1)


def grid(n):
    return steps(n) / (n + 1)


def rosenbrock(x):
    return jnp.concatenate([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


def freudenstein_roth(x):
    a, b = x
    return jnp.stack([-13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b])


def powell_badly_scaled(x):
    return jnp.stack([1e4 * x[0] * x[1] - 1, jnp.exp(-x[0]) + jnp.exp(-x[1]) - 1.0001])


def brown_badly_scaled(x):
    return jnp.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def beale(x):
    return jnp.array([1.5, 2.25, 2.625]) - x[0] * (1 - jnp.stack([x[1], x[1] ** 2, x[1] ** 3]))


def jennrich_sampson(x):
    return 2 + 2 * steps(10) - jnp.exp(steps(10) * x[0]) - jnp.exp(steps(10) * x[1])


def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0] < 0)
    return jnp.stack([10 * (x[2] - 10 * turn), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]])


def bard(x):
    u = steps(15)
    return _BARD - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])


def gaussian(x):
    return x[0] * jnp.exp(-x[1] * ((8 - steps(15)) / 2 - x[2]) ** 2 / 2) - np.r_[_GAUSSIAN, _GAUSSIAN[-2::-1]]


def meyer(x):
    return x[0] * jnp.exp(x[1] / (45 + 5 * steps(16) + x[2])) - _MEYER


def gulf(x):
    t = steps(99) / 100
    return jnp.exp(-(jnp.abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


def box_3d(x):
    t = steps(10) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return jnp.concatenate([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def wood(x):
    a, b, c, d = x
    return jnp.stack([10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def kowalik_osborne(x):
    u, y = _KOWALIK
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


def brown_dennis(x):
    t = steps(20) / 5
    return (x[0] + t * x[1] - jnp.exp(t)) ** 2 + (x[2] + x[3] * jnp.sin(t) - jnp.cos(t)) ** 2


def osborne_1(x):
    t = 10 * (steps(33) - 1)
    return _OSBORNE_1 - x[0] - x[1] * jnp.exp(-t * x[3]) - x[2] * jnp.exp(-t * x[4])


def biggs(x):
    t = steps(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y


def osborne_2(x):
    t = (steps(65) - 1) / 10
    peaks = jnp.exp(-((t[:, None] - x[8:]) ** 2) * x[5:8]) @ x[1:4]
    return _OSBORNE_2 - x[0] * jnp.exp(-t * x[4]) - peaks


def watson(x):
    powers = (steps(29)[:, None] / 29) ** np.arange(len(x))
    fit = powers[:, :-1] @ (steps(len(x) - 1) * x[1:]) - (powers @ x) ** 2 - 1
    return jnp.concatenate([fit, jnp.stack([x[0], x[1] - x[0] ** 2 - 1])])


def penalty_1(x):
    return jnp.append(1e-5**0.5 * (x - 1), x @ x - 0.25)


def penalty_2(x):
    i, grown = steps(len(x)), jnp.exp(x / 10)
    pairs = grown[1:] + grown[:-1] - np.exp(i[1:] / 10) - np.exp(i[:-1] / 10)
    ends = jnp.stack([x[0] - 0.2, i[::-1] @ x**2 - 1])
    return jnp.concatenate([ends, 1e-5**0.5 * pairs, 1e-5**0.5 * (grown[1:] - np.exp(-0.1))])


def variably_dimensioned(x):
    total = steps(len(x)) @ (x - 1)
    return jnp.concatenate([x - 1, jnp.stack([total, total**2])])


def trigonometric(x):
    return len(x) - jnp.sum(jnp.cos(x)) + steps(len(x)) * (1 - jnp.cos(x)) - jnp.sin(x)


def brown_almost_linear(x):
    return jnp.append(x[:-1] + jnp.sum(x) - len(x) - 1, jnp.prod(x) - 1)


def boundary_value(x):
    padded, t = jnp.pad(x, 1), grid(len(x))
    return 2 * x - padded[:-2] - padded[2:] + t[0] ** 2 * (x + t + 1) ** 3 / 2


def integral_equation(x):
    t = grid(len(x))
    return x + t[0] / 2 * (np.minimum.outer(t, t) - np.outer(t, t)) @ (x + t + 1) ** 3


def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def broyden_banded(x):
    band = np.tri(len(x), k=1) - np.tri(len(x), k=-6) - np.eye(len(x))
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


def linear_full_rank(x):
    return jnp.pad(x, (0, 20 - len(x))) - jnp.sum(x) / 10 - 1


def linear_rank_one(x):
    return steps(20) * (steps(len(x)) @ x) - 1


def linear_with_zeros(x):
    return np.r_[0, steps(18), 0] * (steps(len(x))[1:-1] @ x[1:-1]) - 1


def chebyquad(x):
    polynomials = [jnp.ones_like(x), 2 * x - 1]
    while len(polynomials) <= len(x):
        polynomials.append(2 * (2 * x - 1) * polynomials[-1] - polynomials[-2])
    integrals = np.array([0 if i % 2 else 1 / (1 - i * i) for i in range(1, len(x) + 1)])
    return jnp.mean(jnp.stack(polynomials[1:]), axis=1) - integrals


class Problem(NamedTuple):
    residual: Callable
    start: np.ndarray
    minimum: float  # of the sum of squares

    def value(self, x):
        return jnp.sum(self.residual(x) ** 2)


PROBLEMS = {
    f"{residual.__name__}-{len(start)}": Problem(residual, np.asarray(start, float), minimum)
    for residual, start, minimum in [
        (rosenbrock, [-1.2, 1], 0),
        (freudenstein_roth, [0.5, -2], 0),
        (powell_badly_scaled, [0, 1], 0),
        (brown_badly_scaled, [1, 1], 0),
        (beale, [1, 1], 0),
        (jennrich_sampson, [0.3, 0.4], 124.362),
        (helical_valley, [-1, 0, 0], 0),
        (bard, [1, 1, 1], 8.21487e-3),
        (gaussian, [0.4, 1, 0], 1.12793e-8),
        (meyer, [0.02, 4000, 250], 87.9458),
        (gulf, [5, 2.5, 0.15], 0),
        (box_3d, [0, 10, 20], 0),
        (powell_singular, [3, -1, 0, 1], 0),
        (wood, [-3, -1, -3, -1], 0),
        (kowalik_osborne, [0.25, 0.39, 0.415, 0.39], 3.07505e-4),
        (brown_dennis, [25, 5, -5, -1], 85822.2),
        (osborne_1, [0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5),
        (biggs, [1, 2, 1, 1, 1, 1], 0),
        (osborne_2, [1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2),
        (watson, [0] * 9, 1.39976e-6),
        (rosenbrock, [-1.2, 1] * 5, 0),
        (powell_singular, [3, -1, 0, 1] * 3, 0),
        (penalty_1, steps(10), 7.08765e-5),
        (penalty_2, [0.5] * 10, 2.93660e-4),
        (variably_dimensioned, 1 - steps(10) / 10, 0),
        (trigonometric, [0.1] * 10, 0),
        (brown_almost_linear, [0.5] * 10, 0),
        (boundary_value, grid(10) * (grid(10) - 1), 0),
        (integral_equation, grid(10) * (grid(10) - 1), 0),
        (broyden_tridiagonal, [-1] * 10, 0),
        (broyden_banded, [-1] * 10, 0),
        (linear_full_rank, [1] * 10, 10),
        (linear_rank_one, [1] * 10, 20 * 19 / (2 * 41)),
        (linear_with_zeros, [1] * 10, (20**2 + 3 * 20 - 6) / (2 * 37)),
        (chebyquad, grid(8), 3.51687e-3),
    ]
}
