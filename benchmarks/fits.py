"""Many fits of a Gaussian peak on a baseline, each from a start up to a fifth off."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl
from benchmarks.case import Case

# (fits, points)
SIZES = {"cpu": [(20_000, 64)], "odd": [(17_011, 75)], "gpu": [(1_000_000, 64)], "tiny": []}
NOISE = 0.05


def peak(p, points, xp=jnp):
    t = xp.linspace(-4, 4, points, dtype=p.dtype)
    return p[0] * xp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3]


def residual(p, y):
    return peak(p, len(y)) - y


def make(count, points):
    rng = np.random.default_rng(0)
    truth = rng.uniform([1, -1.5, 0.5, -0.5], [3, 1.5, 1.2, 0.5], (count, 4))
    y = peak(truth.T[..., None], points, np) + NOISE * rng.normal(size=(count, points))
    starts = truth + 0.2 * rng.uniform(-1, 1, truth.shape) * truth[:, [0, 2, 2, 0]]
    return jnp.asarray(starts), jnp.asarray(y)


def batched(solve, problem):
    return functools.partial(jax.jit(jax.vmap(solve)), *problem)


def ours(problem, tols=(1e-4, 5e-5, 2e-5, 1e-5)):
    def solve(tol, start, y):
        result = jl.least_squares(residual, start, args=(y,), tol=tol)
        return jnp.where(result.success, result.x, jnp.nan)

    for tol in tols:
        yield f"tol {tol:g}" if tol else "", batched(functools.partial(solve, tol), problem)


def optimistix(method, problem):
    import optimistix as optx

    def solve(tol, start, y):
        return optx.least_squares(residual, getattr(optx, method)(tol, tol), start, y, throw=False).value

    for tol in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5):
        yield f"tol {tol:g}", batched(functools.partial(solve, tol), problem)


def jacobian(p, points):
    """On the last axis, for parameters on the first."""
    z = (np.linspace(-4, 4, points) - p[1]) / p[2]
    bell = np.exp(-z * z / 2)
    return np.stack([bell, p[0] * bell * z / p[2], p[0] * bell * z * z / p[2], np.ones_like(z)], axis=-1)


def scipy_loop(problem):
    import scipy.optimize

    starts, ys = (np.asarray(array, float) for array in problem)
    points = ys.shape[1]

    def solve(start, y):
        return scipy.optimize.leastsq(lambda p: peak(p, points, np) - y, start, Dfun=lambda p: jacobian(p, points))[0]

    yield "MINPACK, analytic Jacobian", lambda: np.stack([solve(*one) for one in zip(starts, ys)])


def accurate(problem, x):
    """Whether a Gauss-Newton step would move 99.9% of the fits by under a thousandth of the noise."""
    y, p = np.asarray(problem[1], float), np.asarray(x, float).T[..., None]
    basis = np.linalg.qr(np.nan_to_num(jacobian(p, y.shape[1])))[0]
    moves = np.linalg.norm(np.einsum("bmk,bm->bk", basis, peak(p, y.shape[1], np) - y), axis=1)
    return np.mean(moves < 1e-3 * NOISE) >= 0.999


def work(problem):
    """Each evaluation reads the points, and takes about 50 operations on each for the model and the step."""
    counts = batched(lambda start, y: jl.least_squares(residual, start, args=(y,), tol=1e-4).num_evals, problem)()
    return np.mean(counts) * problem[1].nbytes, np.mean(counts) * 50 * problem[1].size


def cases(sizes):
    for float64 in (False, True):
        for count, points in SIZES[sizes]:
            yield Case(
                "fits",
                f"{count} peak fits to {points} points, float{64 if float64 else 32}",
                functools.partial(make, count, points),
                ours,
                {
                    f"Optimistix {method}": functools.partial(optimistix, method)
                    for method in ("LevenbergMarquardt", "GaussNewton")
                },
                accurate,
                lambda x, other: np.mean(np.abs(x - other).max(axis=1) < 1e-3) >= 0.998,
                target=4,
                extras={"jaxopt_lab, default tol": functools.partial(ours, tols=[None])}
                | ({"SciPy loop": scipy_loop} if float64 and sizes != "gpu" else {}),
                float64=float64,
                work=None if float64 else work,
            )
