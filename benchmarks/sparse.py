"""One large system in float64: the five-point Laplacian on a square grid, in its natural order or shuffled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jaxopt_lab as jl
from benchmarks.case import Case

TOL = 1e-6
# The side of the grid
SIZES = {"cpu": [316, 1000], "odd": [419], "gpu": [1000, 3000], "tiny": []}


def make(side, shuffled):
    rng = np.random.default_rng(0)
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    A = scipy.sparse.kronsum(line, line, format="csr")
    if shuffled:
        order = rng.permutation(side**2)
        A = A[order][:, order].sorted_indices()

    return A, rng.normal(size=side**2)


def ours(problem):
    yield "", lambda: jl.cg(*problem, tol=TOL).check().x


def kept(problem):
    yield "", functools.partial(jax.jit(lambda A, b: jl.cg(A, b, tol=TOL).x), jl.as_operator(problem[0]), problem[1])


def scipy_cg(problem):
    yield "", lambda: scipy.sparse.linalg.cg(*problem, rtol=TOL)[0]


def jax_scipy(problem):
    from jax.experimental.sparse import BCOO

    solve = jax.jit(lambda A, b: jax.scipy.sparse.linalg.cg(A, b, tol=TOL)[0])
    yield "", functools.partial(solve, BCOO.from_scipy_sparse(problem[0]), jnp.asarray(problem[1]))


def accurate(problem, x):
    A, b = problem
    return np.linalg.norm(b - A @ x) <= 1.01 * TOL * np.linalg.norm(b)


def cases(sizes):
    for shuffled in (False, True):
        for side in SIZES[sizes]:
            yield Case(
                "sparse",
                f"CG, Poisson, {side**2} unknowns" + ", shuffled" * shuffled,
                functools.partial(make, side, shuffled),
                ours,
                {"SciPy": scipy_cg, "jax.scipy BCOO": jax_scipy},
                accurate,
                lambda x, other: np.linalg.norm(x - other) < 1e-3 * np.linalg.norm(x),
                target=1.5 if shuffled else 3,
                extras={"jaxopt_lab, converted before": kept},
                float64=True,
            )
