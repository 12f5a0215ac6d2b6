"""Batches of dense systems in float32, with condition numbers from 10 to 1000."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl
from benchmarks.case import Case

TOL = 1e-4
# (systems, size, whether they share one matrix)
SIZES = {
    "cpu": [(16384, 16, False), (4096, 64, False), (256, 256, False), (4096, 64, True)],
    "odd": [(15001, 17, False), (4099, 61, False), (251, 259, False)],
    "gpu": [(100_000, 32, False), (10_000, 128, False), (100_000, 128, True)],
    "tiny": [(40, 5, False)],
}


def make(count, n, shared):
    rng = np.random.default_rng(0)
    # Making a GPU's worth of matrices would take the host longer than the whole benchmark, so there they repeat.
    matrices = 1 if shared else min(count, 2**25 // n**2)
    rotations = np.linalg.qr(rng.standard_normal((matrices, n, n), np.float32))[0]
    spectra = (10 ** rng.uniform(1, 3, (matrices, 1, 1))) ** np.linspace(0, 1, n)
    A = (rotations * spectra.astype(np.float32)) @ rotations.mT
    A = (A + A.mT) / 2
    A = A[0] if shared else A[np.arange(count) % matrices]
    return jnp.asarray(A), jnp.asarray(rng.standard_normal((count, n), np.float32))


def batched(solve, problem):
    return functools.partial(jax.jit(jax.vmap(solve, (None if problem[0].ndim == 2 else 0, 0))), *problem)


def ours(problem):
    def solve(A, b):
        result = jl.cg(A, b, tol=TOL)
        return jnp.where(result.success, result.x, jnp.nan)

    yield "", batched(solve, problem)


def jax_scipy(problem):
    yield "", batched(lambda A, b: jax.scipy.sparse.linalg.cg(A, b, tol=TOL)[0], problem)


def lineax(problem):
    import lineax as lx

    def solve(tol, A, b):
        operator = lx.MatrixLinearOperator(A, lx.positive_semidefinite_tag)
        return lx.linear_solve(operator, b, lx.CG(tol, tol, stabilise_every=None), throw=False).value

    # Its test is on each entry and on the step too, so a looser setting may already give our residual.
    for tol in (1e-3, 3e-4, 1e-4, 3e-5):
        yield f"tol {tol:g}", batched(functools.partial(solve, tol), problem)


def cholesky(problem):
    yield "", batched(lambda A, b: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(A), b), problem)


def work(problem):
    """A product with each matrix for each step."""
    products = np.sum(batched(lambda A, b: jl.cg(A, b, tol=TOL).num_evals, problem)(), dtype=float)
    return products * problem[0][0].nbytes, products * 2 * problem[0][0].size


def accurate(problem, x):
    A, b = map(np.asarray, problem)
    residuals = b - np.einsum("...ij,...j->...i", A, x, dtype=np.float64)
    # The peers test a recurrence, and rounding puts the true residual a little above it.
    return np.max(np.linalg.norm(residuals, axis=1) / np.linalg.norm(b, axis=1)) <= 2 * TOL


def agree(x, other):
    return np.max(np.linalg.norm(x - other, axis=1) / np.linalg.norm(x, axis=1)) < 1e-2


def cases(sizes):
    direct = {"Cholesky": cholesky}
    for count, n, shared in SIZES[sizes]:
        yield Case(
            "cg",
            f"CG, {count} systems of {n}" + ", shared matrix" * shared,
            functools.partial(make, count, n, shared),
            ours,
            {"jax.scipy": jax_scipy, "Lineax": lineax} | (direct if sizes == "gpu" else {}),
            accurate,
            agree,
            target=None if shared else 2,
            extras={} if sizes == "gpu" else direct,
            work=None if shared else work,
        )
