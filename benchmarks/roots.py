"""Batches of equations in float64: Kepler's in a bracket, and Broyden's tridiagonal system."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl
from benchmarks.case import Case

# (Kepler equations, systems, their size)
SIZES = {"cpu": [(200_000, 20_000, 6)], "odd": [(170_003, 5003, 15)], "gpu": [(10**7, 10**6, 6)], "tiny": []}


def kepler(x, orbit, xp=jnp):
    return x - orbit[..., 0] * xp.sin(x) - orbit[..., 1]


def tridiagonal(x, load, xp=jnp):
    padded = xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)])
    return (3 - 2 * x) * x - padded[..., :-2] - 2 * padded[..., 2:] + load


def make(lower, upper, shape):
    return jnp.asarray(np.random.default_rng(0).uniform(lower, upper, shape))


def batched(solve, problem):
    yield "", functools.partial(jax.jit(jax.vmap(solve)), problem)


def bisection(orbit):
    import optimistix as optx

    solver, ends = optx.Bisection(1e-9, 1e-9, flip=False), {"lower": 0.0, "upper": np.pi}
    return optx.root_find(kepler, solver, jnp.array(1.0), orbit, ends, throw=False).value


def scipy_elementwise(problem):
    from scipy.optimize.elementwise import find_root

    def f(x, eccentricity, anomaly):
        return x - eccentricity * np.sin(x) - anomaly

    yield "", lambda: find_root(f, (0, np.pi), args=tuple(np.array(problem.T)), tolerances={"xrtol": 1e-9}).x


def newton(load):
    import optimistix as optx

    return optx.root_find(tridiagonal, optx.Newton(1e-4, 1e-4), -jnp.ones_like(load), load, throw=False).value


def accurate(f, problem, x):
    return np.abs(f(x, np.asarray(problem), np)).max() < 1e-8


def cases(sizes):
    common = {"agree": lambda x, other: np.abs(x - other).max() < 1e-6, "float64": True}
    for orbits, systems, n in SIZES[sizes]:
        yield Case(
            "root",
            f"{orbits} bracketed roots",
            functools.partial(make, [0, 0.01], [0.9, 3.1], (orbits, 2)),
            functools.partial(batched, lambda orbit: jl.root(kepler, bracket=(0, np.pi), args=(orbit,)).x),
            {"Optimistix bisection": functools.partial(batched, bisection), "SciPy elementwise": scipy_elementwise},
            functools.partial(accurate, kepler),
            **common,
        )
        yield Case(
            "root",
            f"{systems} systems of {n} equations",
            functools.partial(make, 0.5, 1.5, (systems, n)),
            functools.partial(
                batched, lambda load: jl.root(tridiagonal, -jnp.ones_like(load), args=(load,), tol=1e-5).x
            ),
            {"Optimistix Newton": functools.partial(batched, newton)},
            functools.partial(accurate, tridiagonal),
            **common,
        )
