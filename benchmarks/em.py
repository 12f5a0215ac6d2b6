"""Twenty plain EM steps on full-covariance Gaussian mixtures in float32, from one given start."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl
from benchmarks.case import Case

STEPS = 20
# (datasets, rows, columns, components, target)
SIZES = {
    "cpu": [(1, 100_000, 3, 8, 10), (1, 100_000, 16, 16, 10), (1, 20_000, 64, 16, 3), (1024, 512, 2, 3, 15)],
    "odd": [(1, 97_003, 3, 7, 10), (1, 103_991, 15, 17, 10), (1, 19_997, 61, 15, 3), (1001, 487, 2, 3, 15)],
    "gpu": [(1, 10_000_000, 16, 64, 5), (100_000, 512, 2, 3, 5)],
    "tiny": [(1, 300, 2, 2, None)],
}


def make(count, n, d, k):
    rng = np.random.default_rng(0)
    centres = 3 * rng.standard_normal((count, k, d), np.float32)
    labels = rng.integers(k, size=(count, n, 1))
    data = np.take_along_axis(centres, labels, axis=1) + rng.standard_normal((count, n, d), np.float32)
    means = centres + 0.5 * rng.standard_normal(centres.shape, np.float32)
    return tuple(jnp.asarray(array[0] if count == 1 else array) for array in (data, means))


def start(means):
    k, d = means.shape
    return np.full(k, 1 / k, np.float32), np.tile(np.eye(d, dtype=np.float32), (k, 1, 1))


def compiled(fit, problem):
    return functools.partial(jax.jit(fit if problem[0].ndim == 2 else jax.vmap(fit)), *problem)


def ours(problem):
    def fit(data, means):
        weights, covariances = start(means)
        init = {"weights": weights, "means": means, "covariances": covariances}
        model = jl.em.GaussianMixture(len(means))
        result = jl.em.fit(model, data, init=init, accelerate=False, tol=0, max_steps=STEPS)
        return jnp.where(result.num_steps == STEPS, result.x["means"], jnp.nan)

    yield "", compiled(fit, problem)


def textbook(problem):
    """EM as it is usually written, with an array of responsibilities."""

    def fit(data, means):
        def log_density(mean, covariance):
            factor = jnp.linalg.cholesky(covariance)
            whitened = (data - mean) @ jnp.linalg.inv(factor).T
            return -jnp.sum(whitened**2, axis=1) / 2 - jnp.sum(jnp.log(jnp.diagonal(factor)))

        def moments(shares):
            mean = shares @ data / shares.sum()
            return shares.mean(), mean, ((data - mean).T * shares) @ (data - mean) / shares.sum()

        # One component at a time, since rows x components x columns would not fit in memory.
        def step(_, params):
            log_joint = jnp.log(params[0])[:, None] + jax.lax.map(lambda one: log_density(*one), params[1:])
            return jax.lax.map(moments, jax.nn.softmax(log_joint, axis=0))

        weights, covariances = start(means)
        return jax.lax.fori_loop(0, STEPS, step, (weights, means, covariances))[1]

    yield "", compiled(fit, problem)


def gmmx(problem):
    from gmmx import EMFitter, GaussianMixtureModelJax

    def fit(data, means):
        weights, covariances = start(means)
        model = GaussianMixtureModelJax.from_squeezed(means, jnp.asarray(covariances), jnp.asarray(weights))
        return EMFitter(max_iter=STEPS, tol=0.0).fit(data, model).gmm.means.reshape(means.shape)

    yield "", compiled(fit, problem)


def scikit_learn(problem):
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore", ConvergenceWarning)
    data, means = map(np.array, problem)
    weights, precisions = start(means)
    model = GaussianMixture(
        len(means),
        max_iter=STEPS,
        tol=0,
        init_params="random_from_data",
        weights_init=weights / weights.sum(dtype=float),
        means_init=means,
        precisions_init=precisions,
    )
    yield "", lambda: model.fit(data).means_


def work(problem):
    """Each step reads the rows, and multiplies their quadratic features into the densities and the statistics."""
    data, (k, d) = problem[0], problem[1].shape[-2:]
    return STEPS * data.nbytes, STEPS * data.size / d * 2 * k * (d + 1) * (d + 2)


def cases(sizes):
    for count, n, d, k, target in SIZES[sizes]:
        on_host = count == 1 and sizes != "gpu"
        yield Case(
            "em",
            f"{'Mixture' if count == 1 else f'{count} mixtures'}, N={n}, D={d}, K={k}",
            functools.partial(make, count, n, d, k),
            ours,
            {"gmmx": gmmx, "textbook EM": textbook} | ({"scikit-learn": scikit_learn} if on_host else {}),
            lambda _, means: np.isfinite(means).all(),
            lambda means, other: np.abs(means - other).max() < 1e-2,
            target,
            work=work,
        )
