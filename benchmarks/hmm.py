"""Twenty plain Baum-Welch steps on HMMs with full-covariance Gaussians, from one given start."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl
from benchmarks.case import Case

STEPS = 20
# (sequences, time, columns, states, target)
SIZES = {
    "cpu": [(256, 500, 4, 8, 5), (256, 500, 1, 8, 5), (1, 100_000, 4, 4, 3), (1, 100_000, 1, 4, 3)],
    "odd": [(301, 437, 3, 7, 5), (1, 117_003, 2, 5, 3)],
    "gpu": [(16_384, 500, 4, 8, None), (1, 10_000_000, 4, 4, None)],
    "tiny": [],
}


def make(count, time, d, k):
    rng = np.random.default_rng(0)
    centres = 3 * rng.standard_normal((k, d)) if d > 1 else 3 * np.arange(k)[:, None]
    jumps = rng.integers(1, k, (count, time)) * (rng.uniform(size=(count, time)) < 0.1)
    states = (rng.integers(k, size=(count, 1)) + np.cumsum(jumps, axis=1)) % k
    start = {
        "initial": np.full(k, 1 / k),
        "transitions": np.eye(k) / 2 + 0.5 / k,
        "means": centres + 0.5 * rng.standard_normal((k, d)),
        "covariances": np.tile(np.eye(d), (k, 1, 1)),
    }
    data = centres[states] + rng.standard_normal((count, time, d))
    return jax.tree.map(lambda array: jnp.asarray(array, np.float32), (data, start))


def ours(problem):
    @jax.jit
    def fit(data, start):
        model = jl.em.HMM(jl.em.Gaussian(), len(start["means"]))
        return jl.em.fit(model, data, init=start, accelerate=False, tol=0, max_steps=STEPS).x["means"]

    yield "", functools.partial(fit, *problem)


def dynamax_model(start):
    """The model, its parameters and their properties."""
    from dynamax.hidden_markov_model import GaussianHMM

    model = GaussianHMM(*start["means"].shape)
    return model, *model.initialize(
        initial_probs=start["initial"],
        transition_matrix=start["transitions"],
        emission_means=start["means"],
        emission_covariances=start["covariances"],
    )


def dynamax(problem):
    data, (model, params, properties) = problem[0], dynamax_model(problem[1])

    @jax.jit
    def fit(data, params):
        return model.fit_em(params, properties, data, num_iters=STEPS, verbose=False)[0].emissions.means

    yield "", functools.partial(fit, data, params)


def hmmlearn(problem):
    from hmmlearn.hmm import GaussianHMM

    data, start = jax.tree.map(lambda array: np.asarray(array, float), problem)
    count, time, d = data.shape

    def fit():
        options = {"n_iter": STEPS, "tol": -np.inf, "init_params": "", "implementation": "scaling"}
        model = GaussianHMM(len(start["means"]), "full", **options)
        model.startprob_, model.transmat_ = start["initial"], start["transitions"]
        model.means_, model.covars_ = start["means"], start["covariances"]
        return model.fit(data.reshape(-1, d), [time] * count).means_

    yield "", fit


def cases(sizes):
    for count, time, d, k, target in SIZES[sizes]:
        yield Case(
            "hmm",
            f"HMM, {count} x {time}, D={d}, K={k}",
            functools.partial(make, count, time, d, k),
            ours,
            {"dynamax": dynamax, "hmmlearn": hmmlearn},
            lambda _, means: np.isfinite(means).all(),
            lambda means, other: np.abs(means - other).max() < 1e-2,
            target,
        )
