import jax
import numpy as np
import pytest
from helpers import assert_close, blobs
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans as Reference

import jaxopt_lab as jl
from jaxopt_lab.em import KMeans, fit


def assert_describes_itself(result, X, weights=1, rtol=1e-5):
    distances = cdist(np.reshape(X, (len(X), -1)), np.asarray(result.x["means"], float), "sqeuclidean")
    assert_close(distances[np.arange(len(X)), result.labels], distances.min(axis=1), rtol=rtol)
    assert_close(result.value, np.sum(weights * distances.min(axis=1)), rtol=rtol)


@pytest.mark.parametrize(
    ("n", "d", "k"),
    [(9001, 3, 8), (500, 7, 5), pytest.param(40_001, 16, 12, marks=pytest.mark.quick), (20_000, 2, 300)],
    ids=["narrow", "small", "with-margins", "many-centres"],
)
@pytest.mark.thorough
def test_plain_steps_equal_scikit_learn(n, d, k, x64):
    rng = np.random.default_rng(0)
    X, weights = blobs(rng, n, d, min(k, 8), 1.5)[0], rng.uniform(size=n)
    expected = Reference(k, init=X[:k], n_init=1, tol=0, max_iter=40).fit(X, sample_weight=weights)
    result = fit(KMeans(k), X, weights=weights, init={"means": X[:k]}, accelerate=False, tol=0, max_steps=40)
    assert_close(result.x["means"], expected.cluster_centers_, atol=1e-10)
    assert_close(result.value, expected.inertia_, rtol=1e-12)
    assert np.array_equal(result.labels, expected.labels_)


@pytest.mark.parametrize(("n", "d"), [(3000, 2), (30_000, 12)])
def test_float32_far_from_zero_and_tight_clusters_far_apart(n, d):
    rng, model = np.random.default_rng(0), KMeans(6)
    X, centres = blobs(rng, n, d, 6, 10)
    apart = 1e5 * (cdist(X, centres).argmin(axis=1)[:, None] % 2), 1e5 * (np.arange(6)[:, None] % 2)
    for offset, centre_offset in [(1e6, 1e6), apart]:
        data, start = np.float32(X + offset), np.float32(centres + centre_offset)
        result = fit(model, data, init={"means": start}).check()
        assert_describes_itself(result, data, rtol=1e-4)
        means = [data[np.asarray(result.labels) == j].mean(axis=0, dtype=float) for j in range(6)]
        assert_close(result.x["means"], means, rtol=2e-7, atol=2e-3)
        assert np.array_equal(model.predict(result.x, data), result.labels)
        assert_close(model.inertia(result.x, data), result.value, rtol=1e-5)


def test_sums_stay_exact_when_heavy_rows_change_cluster():
    rng = np.random.default_rng(0)
    X, weights = np.float32(blobs(rng, 30_000, 12, 3)[0]), 10.0 ** rng.choice([0, 7], 30_000, p=[0.999, 0.001])
    result = fit(KMeans(6), X, weights=weights, init={"means": X[:6]}).check()
    assert_describes_itself(result, X, weights)
    members = np.asarray(result.labels) == np.arange(6)[:, None]
    assert_close(result.x["means"], members * weights @ X / (members @ weights)[:, None], atol=1e-4)


def test_the_default_start_finds_a_tiny_far_cluster_in_many_rows():
    rng = np.random.default_rng(0)
    X = np.r_[rng.normal(size=(200_000, 2)) + 20 * rng.integers(2, size=(200_000, 1)), np.full((3, 2), 3000)]
    result = fit(KMeans(3), X).check()
    assert_close(np.sort(result.x["means"], axis=0), [[0, 0], [20, 20], [3000, 3000]], atol=0.02)


def test_duplicates_leave_a_centre_empty():  # C22
    result = fit(KMeans(3), [0, 0, 0, 5, 5]).check()
    assert result.value == 0 and result.num_steps < 3 and result.empty.sum() == 1
    assert_describes_itself(result, [0, 0, 0, 5, 5])


@pytest.mark.parametrize(("start", "inertia"), [([0, 10, 100], 0.5), ([7, 7, 7], 0.5)])
def test_an_empty_centre_is_moved(start, inertia):  # C22
    result = fit(KMeans(3), [0, 1, 10, 11], init={"means": start}).check()
    assert result.value == inertia and not result.empty.any()
    assert_describes_itself(result, [0, 1, 10, 11])


@given(st.integers(0, 10**6), st.sampled_from([2, 5, 1000]), st.sampled_from([1e-12, 1, 1e12]))
def test_no_step_raises_the_inertia_and_each_centre_ends_at_its_mean(seed, levels, scale):
    X = np.float32(scale * np.random.default_rng(seed).integers(levels, size=(40, 2)))
    result = fit(KMeans(5), X, key=jax.random.key(seed), restarts=1, max_steps=50, history=True).check()
    values = np.asarray(result.history.value[: result.num_steps + 1])
    assert np.all(np.diff(values) <= 1e-6 * values[1:])
    assert_describes_itself(result, X)
    for j in np.unique(result.labels):
        assert_close(result.x["means"][j], X[np.asarray(result.labels) == j].mean(axis=0), rtol=1e-5)


@pytest.mark.thorough
def test_a_padded_batch_and_its_derivatives(x64):
    X = np.array([[0, 1, 10, 11, 12], [3, 20, 22, np.nan, np.nan]])

    def centres(X, weights):
        return jax.numpy.sort(fit(KMeans(2), X, weights=weights).x["means"][:, 0])

    assert_close(jl.batch(centres)(X, ~np.isnan(X)), [[0.5, 11], [3, 21]], rtol=1e-12)
    assert_close(jax.jacobian(centres)(X[1], ~np.isnan(X[1])), [[1, 0, 0, 0, 0], [0, 0.5, 0.5, 0, 0]], atol=1e-12)


def test_missing_values_are_refused():
    with pytest.raises(ValueError, match="not for KMeans"):
        fit(KMeans(2), [0, np.nan, 1], missing=True)


@pytest.mark.thorough
def test_the_gpu_schedule_agrees_and_lowers_with_full_precision(x64):
    X = blobs(np.random.default_rng(0), 17_000, 8, 20)[0]

    def run(X):
        return fit(KMeans(20), X, init={"means": X[:20]}, accelerate=False, max_steps=10)

    with jl.schedule.use_schedule(jl.schedule.GPU):
        result, text = run(X), jax.jit(run).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    assert_close(result.x["means"], run(X).x["means"], atol=1e-11)
    assert all("HIGHEST, HIGHEST" in line for line in text.splitlines() if "dot_general" in line)
