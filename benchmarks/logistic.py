"""One large logistic regression with a small ridge penalty."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special

import jaxopt_lab as jl
from benchmarks import smooth
from benchmarks.case import Case

SIZES = {"cpu": (100_000, 100), "odd": (93_007, 87), "gpu": (10_000_000, 100)}
PENALTY = 1e-4
GRADIENT = 1e-7


def loss(w, data):
    X, y = data
    return jnp.mean(jax.nn.softplus(-y * (X @ w))) + PENALTY * w @ w / 2


def make(rows, columns, correlated):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    if correlated:
        # Neighbouring columns correlate by 0.8, and their scales span a factor of 10.
        lags = np.abs(np.arange(columns)[:, None] - np.arange(columns))
        X = X @ np.linalg.cholesky(0.8**lags).T * np.geomspace(0.3, 3, columns)
    logits = X @ rng.normal(size=columns)
    y = np.sign(2 * logits / logits.std() + rng.logistic(size=rows))
    return loss, jnp.zeros(columns), (jnp.asarray(X), jnp.asarray(y))


def in_numpy(w, X, y):
    margins = -y * (X @ w)
    value = np.mean(np.maximum(margins, 0) + np.log1p(np.exp(-np.abs(margins)))) + PENALTY * w @ w / 2
    return value, (-y * scipy.special.expit(margins)) @ X / len(y) + PENALTY * w


def scipy_lbfgsb(jitted, problem):
    _, start, data = problem
    f, args = (jax.jit(jax.value_and_grad(loss)), (data,)) if jitted else (in_numpy, tuple(map(np.asarray, data)))

    def solve(gtol):
        options = {"gtol": gtol, "ftol": 0}
        return scipy.optimize.minimize(f, np.asarray(start), args, "L-BFGS-B", jac=True, options=options).x

    # Its test is on the largest component.
    for gtol in GRADIENT / np.array([1, 2, 4, 8, 16]):
        yield f"gtol {gtol:g}", functools.partial(solve, gtol)


def accurate(problem, x):
    return np.linalg.norm(in_numpy(x, *map(np.asarray, problem[2]))[1]) < GRADIENT


def cases(sizes):
    for correlated in (False, True) if sizes in SIZES else ():
        rows, columns = SIZES[sizes]
        yield Case(
            "logistic",
            f"Logistic regression, {rows} x {columns}, {'correlated' if correlated else 'independent'}",
            functools.partial(make, rows, columns, correlated),
            functools.partial(smooth.ours, None, False, gtol=GRADIENT),
            {
                "SciPy L-BFGS-B, NumPy": functools.partial(scipy_lbfgsb, False),
                "SciPy L-BFGS-B, jitted": functools.partial(scipy_lbfgsb, True),
                "optax L-BFGS": functools.partial(smooth.optax_lbfgs, gtol=GRADIENT),
                "Optimistix BFGS": functools.partial(smooth.optimistix, "BFGS", True, tols=smooth.TOLS),
                "Optimistix L-BFGS": functools.partial(smooth.optimistix, "LBFGS", True, tols=smooth.TOLS),
            },
            accurate,
            smooth.agree,
            target=2,
            extras={
                "jaxopt_lab, default tol": functools.partial(smooth.ours, None, False),
                "jaxopt_lab, LBFGS": functools.partial(smooth.ours, jl.LBFGS(), False, gtol=GRADIENT),
            },
            float64=True,
        )
