"""Least-squares test functions from Moré, Garbow and Hillstrom (1981), as (residual, standard start)."""

import jax.numpy as jnp
import numpy as np


def steps(n):
    return jnp.arange(1.0, n + 1)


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


def box_3d(x):
    t = steps(10) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (jnp.exp(-t) - jnp.exp(-10 * t))


def powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return jnp.concatenate([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def wood(x):
    a, b, c, d = x
    return jnp.stack([10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def brown_dennis(x):
    t = steps(20) / 5
    return (x[0] + t * x[1] - jnp.exp(t)) ** 2 + (x[2] + x[3] * jnp.sin(t) - jnp.cos(t)) ** 2


def watson(x):
    powers = (steps(29)[:, None] / 29) ** jnp.arange(len(x))
    fit = powers[:, :-1] @ (steps(len(x) - 1) * x[1:]) - (powers @ x) ** 2 - 1
    return jnp.concatenate([fit, jnp.stack([x[0], x[1] - x[0] ** 2 - 1])])


def penalty(x):
    return jnp.append(1e-5**0.5 * (x - 1), x @ x - 0.25)


def variably_dimensioned(x):
    total = steps(len(x)) @ (x - 1)
    return jnp.concatenate([x - 1, jnp.stack([total, total**2])])


def trigonometric(x):
    return len(x) - jnp.sum(jnp.cos(x)) + steps(len(x)) * (1 - jnp.cos(x)) - jnp.sin(x)


def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def linear_rank_one(x):
    return steps(10) * (steps(len(x)) @ x) - 1


PROBLEMS = {
    residual.__name__: (residual, np.asarray(start, float))
    for residual, start in [
        (rosenbrock, [-1.2, 1] * 3),
        (freudenstein_roth, [0.5, -2]),
        (powell_badly_scaled, [0, 1]),
        (brown_badly_scaled, [1, 1]),
        (beale, [1, 1]),
        (jennrich_sampson, [0.3, 0.4]),
        (helical_valley, [-1, 0, 0]),
        (box_3d, [0, 10, 20]),
        (powell_singular, [3, -1, 0, 1]),
        (wood, [-3, -1, -3, -1]),
        (brown_dennis, [25, 5, -5, -1]),
        (watson, [0] * 6),
        (penalty, range(1, 11)),
        (variably_dimensioned, 1 - np.arange(1, 11) / 10),
        (trigonometric, [0.1] * 10),
        (broyden_tridiagonal, [-1] * 10),
        (linear_rank_one, [1] * 5),
    ]
}
