"""Linear least squares in float64 on random data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jaxopt_lab as jl
from benchmarks.case import Case

# Dense shapes, with the batch first, and then a sparse one with six entries in a row
SIZES = {
    "cpu": ([(100_000, 100), (20_000, 64, 4)], [(200_000, 20_000)]),
    "odd": ([(3001, 457), (9001, 37, 11)], []),
    "gpu": ([(1_000_000, 200), (1_000_000, 64, 4)], []),
    "tiny": ([], []),
}


def make_dense(shape):
    rng = np.random.default_rng(0)
    return jnp.asarray(rng.normal(size=shape)), jnp.asarray(rng.normal(size=shape[:-1]))


def make_sparse(shape, decades):
    rng = np.random.default_rng(0)
    A = scipy.sparse.random_array(shape, density=6 / shape[1], rng=rng, format="csr")
    return A @ scipy.sparse.diags_array(10 ** rng.uniform(0, decades, shape[1])), rng.normal(size=shape[0])


def jitted(solve, problem):
    yield "", functools.partial(jax.jit(jax.vmap(solve) if problem[0].ndim == 3 else solve), *problem)


def numpy(problem):
    A, b = map(np.asarray, problem)
    if A.ndim == 2:
        yield "", lambda: np.linalg.lstsq(A, b)[0]
    else:
        yield "a loop", lambda: np.stack([np.linalg.lstsq(*one)[0] for one in zip(A, b)])


def ours_sparse(problem):
    yield "", lambda: jl.lstsq(*problem, tol=1e-9).check().x


def lsmr(problem):
    for tol in (1e-9, 1e-10, 1e-11, 1e-12, 1e-13):
        yield f"tol {tol:g}", lambda tol=tol: scipy.sparse.linalg.lsmr(*problem, atol=tol, btol=tol)[0]


def accurate(problem, x):
    A, b = problem
    if scipy.sparse.issparse(A):
        norms = scipy.sparse.linalg.norm(A, axis=0)
        return np.linalg.norm(A.T @ (A @ x - b) / norms) < 2e-9 * np.linalg.norm(A.T @ b / norms)
    A, b = np.asarray(A), np.asarray(b)[..., None]
    return np.linalg.norm(A.mT @ (A @ x[..., None] - b)) < 1e-12 * np.linalg.norm(A.mT @ b)


def agree(x, other):
    return np.linalg.norm(x - other) < 1e-6 * np.linalg.norm(x)


def cases(sizes):
    dense, sparse = SIZES[sizes]
    for shape in dense:
        yield Case(
            "lstsq",
            "lstsq, " + f"{shape[0]} of " * (len(shape) == 3) + f"{shape[-2]} x {shape[-1]}",
            functools.partial(make_dense, shape),
            functools.partial(jitted, lambda A, b: jl.lstsq(A, b).x),
            {"jax.numpy": functools.partial(jitted, lambda A, b: jnp.linalg.lstsq(A, b)[0]), "NumPy": numpy},
            accurate,
            agree,
            float64=True,
        )
    for shape in sparse:
        for decades, label in ((0, "like"), (1, "unlike")):
            make = functools.partial(make_sparse, shape, decades)
            name = f"lstsq, sparse {shape[0]} x {shape[1]}, {label} columns"
            yield Case("lstsq", name, make, ours_sparse, {"SciPy LSMR": lsmr}, accurate, agree, float64=True)
