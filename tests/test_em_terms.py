"""Frozen parameters, priors and the choice of k."""

import jax
import numpy as np
import pytest
from em_references import (
    FAMILIES,
    FULL,
    MEANS,
    assert_stationary,
    drawn,
    families,
    log_densities,
    mixture_likelihood,
    simplexes,
)
from helpers import assert_close, central_difference, thorough
from scipy import stats
from scipy.special import logsumexp
from test_hmm import likelihood as chain_likelihood

import jaxopt_lab as jl
from jaxopt_lab import em

WEIGHTS = {"weights": np.array([0.4, 0.6])}
ROWS = drawn(em.GaussianMixture(2), FAMILIES["gaussian"].params | WEIGHTS, 200)


@families("gaussian", "categorical")
def test_with_one_entry_frozen_the_rest_is_a_maximum(known, x64):
    model, truth = em.Mixture(known.family, 2), known.params | WEIGHTS
    X, name = drawn(model, truth, 400), next(iter(known.params))
    mask = np.zeros(truth[name].shape, bool)
    mask[(0,) if name == "means" else (0,) * mask.ndim] = True
    result = em.fit(model, X, init=truth, frozen={name: mask}).check()
    assert np.array_equal(result.x[name][mask], truth[name][mask])
    assert_stationary(lambda params: mixture_likelihood(known, params, X), result.x, simplexes(model), {name: mask})


def test_one_transition_is_frozen_and_the_rest_has_a_prior(x64):
    known, mask = FAMILIES["poisson"], np.arange(9).reshape(3, 3) == 1
    model = em.HMM(known.family, 3)
    start = {"initial": np.full(3, 1 / 3), "transitions": np.eye(3) * 0.4 + 0.2, "rates": 1 + 9 * np.eye(3)}
    X, prior = drawn(model, start, 150), {"transitions": em.Dirichlet(1 + 4 * np.eye(3)), "initial": em.Dirichlet(2)}
    result = em.fit(model, X, init=start, frozen={"transitions": mask}, prior=prior).check()

    def posterior(x):
        return (
            chain_likelihood(x, log_densities(known, x, X))
            + np.log(x["initial"] * np.diag(x["transitions"]) ** 4).sum()
        )

    assert result.x["transitions"][0, 1] == 0.2
    assert_close(result.x["transitions"].sum(axis=1), 1, rtol=1e-14)
    assert_stationary(posterior, result.x, model.simplexes, {"transitions": mask})


@pytest.mark.parametrize("covariance", ["full", *thorough("tied", "diag", "spherical")])
def test_gaussian_priors_give_the_posterior_mode(covariance, x64):
    shift, scale = 1000, FULL[0] if covariance in ("full", "tied") else 2.0
    prior = {
        "weights": em.Dirichlet([3, 9]),
        "means": em.Normal(shift + 1, [2, 5]),
        "covariances": em.InverseWishart(6, scale),
    }

    def parts(x):
        given = np.asarray(x["covariances"])
        matrices = {"full": given, "tied": [given] * 2}.get(covariance, [np.eye(3) * c for c in given[:2]])
        laws = [stats.multivariate_normal(mean, matrix) for mean, matrix in zip(x["means"], matrices)]
        value = (
            2.5 * logsumexp([np.log(w) + law.logpdf(ROWS + shift) for w, law in zip(x["weights"], laws)], axis=0).sum()
        )
        log_prior = np.log(x["weights"]) @ [2, 8]
        for mean, matrix, strength in zip(x["means"], matrices, [2, 5]):
            log_prior += stats.multivariate_normal(np.full(3, shift + 1), matrix / strength).logpdf(mean)
        if covariance in ("full", "tied"):
            return value, log_prior + sum(
                stats.invwishart(6, scale).logpdf(matrix) for matrix in given.reshape(-1, 3, 3)
            )
        return value, log_prior + stats.invgamma(3, scale=1).logpdf(given).sum()

    options = {"weights": np.full(200, 2.5), "init": {"means": MEANS + shift}, "history": "x", "max_steps": 200}
    result = em.fit(em.GaussianMixture(2, covariance), ROWS + shift, prior=prior, **options).check()
    assert_stationary(lambda x: sum(parts(x)), result.x, ("weights",))
    assert_close(result.value, parts(result.x)[0], rtol=1e-12)
    first = {name: np.asarray(value[0]) for name, value in result.history.x.items()}
    gain = result.history.value[result.num_steps] - result.history.value[0]
    assert_close(gain, sum(parts(result.x)) - sum(parts(first)), rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "prior", "mode"),
    [
        (em.Mixture(em.Poisson(), 1), {"rates": em.Gamma(3, 2)}, (6 + 2) / (4 + 2)),
        (em.Mixture(em.Exponential(), 1), {"rates": em.Gamma(3, 2)}, (4 + 2) / (6 + 2)),
        (em.Mixture(em.Binomial(5), 1), {"probs": em.Beta(3, 4)}, (6 + 2) / (20 + 5)),
        (em.Mixture(em.Categorical(3), 1), {"probs": em.Dirichlet([2, 3, 4])}, np.array([2, 2, 6]) / 10),
        (em.KMeans(1), {"means": em.Normal(10, 2)}, (6 + 20) / (4 + 2)),
    ],
    ids=["poisson", "exponential", "binomial", "categorical", "k-means"],
)
def test_one_component_has_the_closed_form_mode(model, prior, mode):
    result = em.fit(model, [0, 2], weights=[1, 3], prior=prior, restarts=1).check()
    assert_close(np.ravel(result.x[next(iter(prior))]), mode, rtol=1e-6)


def test_a_prior_or_a_frozen_variance_prevents_collapse():
    X, model = [0, 0, 0, 9, 10, 11], em.GaussianMixture(2, "diag")
    result = em.fit(model, X, init={"means": [0, 10]}, prior={"covariances": em.InverseWishart(1, 1)}).check()
    assert_close(result.x["covariances"].ravel(), [1 / 6, 3 / 6], rtol=1e-5)
    result = em.fit(
        model, X, init={"means": [0, 10], "covariances": [0.1, 1]}, frozen={"covariances": [True, False]}
    ).check()
    assert_close(result.x["covariances"].ravel(), [0.1, 2 / 3], rtol=1e-5)


def test_a_frozen_centre_stays_even_if_it_is_empty():
    result = em.fit(em.KMeans(3), [0, 1, 10, 11], init={"means": [3.3, 10, 100]}, frozen={"means": [True, False, True]})
    assert result.check().x["means"].ravel().tolist() == [np.float32(3.3), 10.5, 100]


@pytest.mark.thorough
def test_derivatives_in_frozen_values_and_priors(x64):
    @jax.jit
    def summary(t):
        start = {"weights": jax.numpy.array([0.3 + t, 0.7 - t]), "means": MEANS + t}
        terms = {
            "frozen": {"weights": True, "means": [True, False]},
            "prior": {"covariances": em.InverseWishart(5, 1 + t)},
        }
        result = em.fit(em.GaussianMixture(2, "diag"), ROWS, init=start, tol=1e-11, **terms)
        return sum((leaf**2).sum() for leaf in result.x.values()) + result.value

    assert_close(jax.grad(summary)(0.0), central_difference(summary, 0.0), rtol=1e-6)


@pytest.mark.parametrize("make", [em.GaussianMixture, *thorough(em.KMeans)])
@pytest.mark.thorough
def test_bic_chooses_the_true_number_of_clusters(make):
    X = np.random.default_rng(3).normal(size=(300, 2)) + 8 * (np.arange(300) < 100)[:, None]
    chosen = em.select(make, X, range(1, 4))
    assert chosen.k == chosen.model.k == min(chosen.bic, key=chosen.bic.get) == 2
    assert_close(chosen.result.bic, chosen.model.bic(chosen.result.x, X), rtol=1e-5)


@pytest.mark.thorough
def test_bic_passes_over_a_collapsed_fit():
    chosen = em.select(em.GaussianMixture, [0, 0, 0, 9, 10, 11], [1, 2], restarts=1)
    assert chosen.k == 1 and chosen.bic[2] < chosen.bic[1] and chosen.results[2].status == jl.Status.DEGENERATE


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frozen": ["mean"]}, ValueError, "frozen must name"),
        ({"frozen": ["weights"]}, ValueError, r"init must give .* lacks \['weights'\]"),
        ({"frozen": {"means": [0, 1]}}, ValueError, "must be booleans"),
        ({"frozen": {"means": np.eye(2, 3, dtype=bool)}}, ValueError, "hold each one whole"),
        ({"prior": {"means": em.Dirichlet(2)}}, TypeError, "'means': jl.em.Normal"),
        ({"prior": {"weights": em.Dirichlet(0.5)}}, ValueError, "at least 1"),
        ({"prior": {"weights": em.Dirichlet([1, 2, 3])}}, ValueError, "must broadcast"),
        ({"prior": {"covariances": em.InverseWishart(4, -1)}}, ValueError, "positive definite"),
    ],
)
def test_bad_terms_are_named(options, error, message):
    with pytest.raises(error, match=message):
        em.fit(em.GaussianMixture(2), ROWS, init={"means": MEANS}, **options)
