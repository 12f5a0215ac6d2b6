"""Functions with many minima or a narrow valley, each shifted and rotated at random. Every minimum is zero."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


def rastrigin(z, xp):
    return xp.sum(z**2 + 10 * (1 - xp.cos(2 * np.pi * z)), axis=-1)


def ackley(z, xp):
    radius, ripple = xp.sqrt(xp.mean(z**2, axis=-1)), xp.mean(xp.cos(2 * np.pi * z), axis=-1)
    return 20 + np.e - 20 * xp.exp(-0.2 * radius) - xp.exp(ripple)


def griewank(z, xp):
    return 1 + xp.sum(z**2, axis=-1) / 4000 - xp.prod(xp.cos(z / np.arange(1, z.shape[-1] + 1) ** 0.5), axis=-1)


def rosenbrock(z, xp):
    z = z + 1
    return xp.sum(100 * (z[..., 1:] - z[..., :-1] ** 2) ** 2 + (1 - z[..., :-1]) ** 2, axis=-1)


# Each with the half-width of its usual box.
FUNCTIONS = {
    "Rastrigin": (rastrigin, 5.12),
    "Ackley": (ackley, 32.768),
    "Griewank": (griewank, 600.0),
    "Rosenbrock": (rosenbrock, 5.0),
}


class Instance(NamedTuple):
    shift: Any
    rotation: Any
    start: Any


def instance(name, size, seed):
    rng, radius = np.random.default_rng([size, seed]), FUNCTIONS[name][1]
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return Instance(0.8 * radius * rng.uniform(-1, 1, size), rotation, radius * rng.uniform(-1, 1, size))


def value(x, name, instance, xp=jnp):
    return FUNCTIONS[name][0]((x - instance.shift) @ instance.rotation, xp)
