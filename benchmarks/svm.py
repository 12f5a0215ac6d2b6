"""Support vector machines with an RBF kernel, on two classes that overlap."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl
from benchmarks.case import Case

# (samples, features, values of C, target)
SIZES = {
    "cpu": [(2000, 20, 16, 2), (10_000, 20, 1, None)],
    "odd": [(2345, 7, 13, 2)],
    "gpu": [(10_000, 20, 16, 2)],
    "tiny": [],
}
# The largest violation of the margins' conditions. It is scikit-learn's default, and its measure is ours.
TOL = 1e-3


def make(samples, features, count):
    from sklearn.datasets import make_classification

    X, y = make_classification(samples, features, n_informative=features // 2, flip_y=0.05, random_state=0)
    return X, y, np.logspace(-2, 2, count) if count > 1 else np.ones(1)


def ours(problem):
    X, y, prices = problem

    def fit():
        fits = jl.svm(X, y, prices, tol=TOL)
        return jnp.where(fits.success[:, None], fits.dual_coef, jnp.nan)

    yield f"tol {TOL:g}", fit


def svc_loop(precomputed, problem):
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.svm import SVC

    X, y, prices = problem

    def fit():
        rows, coefficients = rbf_kernel(X, gamma=gamma(X)) if precomputed else X, np.zeros((len(prices), len(X)))
        for C, row in zip(prices, coefficients):
            peer = SVC(C=C, kernel="precomputed" if precomputed else "rbf", tol=TOL, cache_size=2000).fit(rows, y)
            row[peer.support_] = peer.dual_coef_[0]
        return coefficients

    yield f"tol {TOL:g}", fit


def gamma(X):
    return 1 / (X.shape[1] * X.var())


def accurate(problem, coefficients):
    from sklearn.metrics.pairwise import rbf_kernel

    (X, y, prices), signs = problem, 2 * problem[1] - 1
    slopes, limits = signs - coefficients @ rbf_kernel(X, gamma=gamma(X)), prices[:, None] * (1 - 1e-9)
    rising, falling = coefficients < limits * y, coefficients > limits * (y - 1)
    violations = np.where(rising, slopes, -np.inf).max(axis=1) - np.where(falling, slopes, np.inf).min(axis=1)
    return np.isfinite(coefficients).all() and violations.max() < 1.1 * TOL


def cases(sizes):
    for samples, features, count, target in SIZES[sizes]:
        yield Case(
            "svm",
            f"SVM, N={samples}, D={features}, {count} value{'s' * (count > 1)} of C",
            functools.partial(make, samples, features, count),
            ours,
            {
                "SVC loop": functools.partial(svc_loop, False),
                "SVC loop, one kernel matrix": functools.partial(svc_loop, True),
            },
            accurate,
            lambda a, b: np.allclose(np.abs(a).sum(axis=1), np.abs(b).sum(axis=1), rtol=5e-3),
            target=target,
            float64=True,
        )
