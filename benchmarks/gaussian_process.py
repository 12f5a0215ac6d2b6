"""A Gaussian-process solve: a squared-exponential kernel on points in the unit cube, plus noise, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.spatial

import jaxopt_lab as jl
from benchmarks.case import Case

TOL, NOISE = 1e-6, 0.1
# (points, dimensions, length scale, right-hand sides)
SIZES = {"cpu": [(5000, 3, 0.3, 16)], "odd": [(4507, 5, 0.4, 11)], "gpu": [(40_000, 3, 0.3, 16)], "tiny": []}


def make(n, dimensions, length, count):
    rng = np.random.default_rng(0)
    points = rng.uniform(size=(n, dimensions)) / length
    A = np.exp(-scipy.spatial.distance.cdist(points, points, "sqeuclidean") / 2) + NOISE * np.eye(n)
    return jnp.asarray(A), jnp.asarray(rng.normal(size=(n, count)))


def by_column(solve, problem):
    return functools.partial(jax.jit(jax.vmap(solve, (None, 1), 1)), *problem)


def ours(problem, preconditioned=True):
    def solve(A, b):
        result = jl.cg(A, b, preconditioner=jl.nystrom(A) if preconditioned else None, tol=TOL)
        return jnp.where(result.success, result.x, jnp.nan)

    yield "nystrom, built in the call" * preconditioned, functools.partial(jax.jit(solve), *problem)


def jax_scipy(problem):
    yield "", by_column(lambda A, b: jax.scipy.sparse.linalg.cg(A, b, tol=TOL)[0], problem)


def lineax(problem):
    import lineax as lx

    def solve(tol, A, b):
        operator = lx.MatrixLinearOperator(A, lx.positive_semidefinite_tag)
        return lx.linear_solve(operator, b, lx.CG(tol, tol, stabilise_every=None), throw=False).value

    for tol in (1e-5, 3e-6, 1e-6):
        yield f"tol {tol:g}", by_column(functools.partial(solve, tol), problem)


def cholesky(problem):
    yield "", by_column(lambda A, b: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(A), b), problem)


def accurate(problem, x):
    A, b = map(np.asarray, problem)
    return np.max(np.linalg.norm(b - A @ x, axis=0) / np.linalg.norm(b, axis=0)) <= 1.01 * TOL


def cases(sizes):
    for n, dimensions, length, count in SIZES[sizes]:
        yield Case(
            "gp",
            f"Gaussian process, n={n}, D={dimensions}, {count} right-hand sides",
            functools.partial(make, n, dimensions, length, count),
            ours,
            {"jax.scipy": jax_scipy, "Lineax": lineax},
            accurate,
            lambda x, other: np.linalg.norm(x - other) < 1e-4 * np.linalg.norm(x),
            target=3,
            extras={
                "jaxopt_lab, no preconditioner": functools.partial(ours, preconditioned=False),
                "Cholesky": cholesky,
            },
            float64=True,
        )
