"""Dynamic programming, against brute force."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from helpers import assert_close, central_difference, thorough
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lab as jl

seeds = st.integers(0, 10**6)
each_iteration = pytest.mark.parametrize("iterate", [jl.dp.value_iteration, jl.dp.policy_iteration])


@pytest.mark.quick
@given(seeds, st.booleans())
def test_a_finite_horizon_takes_the_best_of_all_action_sequences(seed, maximize):
    rng, sign = np.random.default_rng(seed), -1 if maximize else 1
    costs = np.where(rng.random((4, 5, 3)) < 0.3, np.inf, rng.normal(size=(4, 5, 3)))
    following, terminal = rng.integers(-1, 6, (4, 5, 3)), rng.normal(size=5)

    def play(actions):
        path, total = [2], 0
        for t, action in enumerate(actions):
            total += costs[t, path[-1], action]
            path.append(following[t, path[-1], action])
            if not 0 <= path[-1] < 5:
                return np.inf, path
        return total + terminal[path[-1]], path

    least = min(play(actions)[0] for actions in itertools.product(range(3), repeat=4))
    result = jl.dp.finite_horizon(sign * costs, following, start=2, terminal=sign * terminal, maximize=maximize)
    assert result.status == (jl.Status.CONVERGED if least < np.inf else jl.Status.INFEASIBLE)
    assert_close(sign * result.value, least, atol=1e-5)
    if result.success:
        assert_close(play(result.x.tolist())[0], least, atol=1e-5)
        assert play(result.x.tolist())[1] == result.path.tolist()


@given(seeds)
def test_a_random_finite_horizon_takes_the_best_of_all_policies(seed):
    rng = np.random.default_rng(seed)
    costs, moves = rng.normal(size=(3, 2)), rng.dirichlet(np.ones(3), (3, 2))

    def values(policy):
        return functools.reduce(lambda v, a: costs[range(3), a] + moves[range(3), a] @ v, policy[::-1], np.zeros(3))

    best = np.min([values(np.reshape(policy, (3, 3))) for policy in itertools.product(range(2), repeat=9)], axis=0)
    result = jl.dp.finite_horizon(costs, moves, horizon=3).check()
    assert_close([result.values[0], values(np.asarray(result.policy))], [best, best], atol=1e-5)


def test_a_finite_horizon_given_by_a_function_is_viterbi(x64):
    rng = np.random.default_rng(0)
    params = {"initial": np.ones(3) / 3, "transitions": rng.dirichlet(np.ones(3), 3), "rates": np.array([1.0, 3, 6])}
    counts = rng.poisson(3, 30)
    logs = scipy.stats.poisson.logpmf(counts[:, None], params["rates"])

    def stage(t, logs):
        return logs[t][:, None] + np.log(params["transitions"]), np.tile(np.arange(3), (3, 1))

    def decode(logs):
        return jl.dp.finite_horizon(stage, horizon=29, start=None, terminal=logs[-1], args=logs, maximize=True)

    path = decode(logs).check().path
    assert path.tolist() == jl.em.HMM(jl.em.Poisson(), 3).predict(params, counts).tolist()
    assert_close(jax.grad(lambda logs: decode(logs).value)(logs), np.eye(3)[path])


def process(seed, certain):
    rng = np.random.default_rng(seed)
    costs = np.where((rng.random((4, 3)) < 0.3) & [False, True, True], np.inf, rng.normal(size=(4, 3)))
    following = rng.integers(0, 4, (4, 3))
    moves = np.eye(4)[following] if certain else rng.dirichlet(np.full(4, 0.3), (4, 3))
    return costs, following if certain else moves, moves


@each_iteration
@pytest.mark.parametrize("certain", [False, *thorough(True)])
@given(seeds, st.sampled_from([0, 0.5, 0.99]))
def test_a_discounted_problem_takes_the_best_of_all_policies(iterate, certain, dtype, seed, discount):
    costs, transitions, moves = process(seed, certain)

    def values(policy):
        return np.linalg.solve(np.eye(4) - discount * moves[range(4), policy], costs[range(4), policy])

    allowed = [policy for policy in itertools.product(range(3), repeat=4) if np.isfinite(costs[range(4), policy]).all()]
    best, result = np.min([values(policy) for policy in allowed], axis=0), iterate(costs, transitions, discount).check()
    tol = np.abs(best).max() * (2e-4 if dtype is np.float32 else 1e-9)
    assert_close([result.values, values(result.policy.tolist())], [best, best], atol=tol)


@each_iteration
def test_a_dead_end_is_avoided_and_has_no_policy(iterate):
    result = iterate([[9, 1], [-np.inf, -np.inf], [5, -np.inf]], [[2, 0], [1, 1], [1, 2]], 0.5, maximize=True).check()
    assert_close(result.values, [2, -np.inf, -np.inf], rtol=1e-5)
    assert result.policy.tolist() == [1, -1, -1]


@pytest.mark.thorough
@pytest.mark.parametrize("certain", [False, True])
def test_discounted_values_have_derivatives_unless_the_solve_failed(certain, x64):
    costs, transitions, _ = process(1, certain)

    def total(t, **options):
        return jnp.sum(jl.dp.value_iteration(costs + t, transitions, t, **options).values ** 2)

    assert_close(jax.grad(total)(0.9), central_difference(total, 0.9), rtol=1e-5)
    assert_close(jax.hessian(total)(0.9), central_difference(jax.grad(total), 0.9), rtol=1e-5)
    assert np.isnan(jax.grad(total)(0.9, max_steps=0))


@pytest.mark.quick
@given(seeds)
def test_a_knapsack_is_the_best_of_all_subsets(seed):
    rng = np.random.default_rng(seed)
    values, weights = rng.normal(1, 1, 9), rng.integers(0, 25, 9)
    subsets = np.array(list(itertools.product([0, 1], repeat=9)))
    result = jl.dp.knapsack(values, weights, 20).check()
    assert_close([result.value, values @ result.x], np.max(subsets[subsets @ weights <= 20] @ values), atol=1e-5)
    assert weights @ result.x <= 20


def test_knapsacks_in_a_batch_with_large_values_and_with_no_items():
    results = jax.vmap(lambda w: jl.dp.knapsack([3.0, 4, 5], w, 5))(jnp.array([[2, 3, 4], [1, 1, 1], [0.5, 1, 1]]))
    assert results.value[:2].tolist() == [7, 12] and results.success.tolist() == [True, True, False]
    assert jl.dp.knapsack([10**8 + 1, 10**8], [1, 1], 1).x.tolist() == [True, False]
    assert jl.dp.knapsack([], [], 3).check().value == 0


@pytest.mark.parametrize("sparse", [False, *thorough(True)])
@given(seeds)
def test_shortest_paths_are_the_best_of_all_simple_paths(sparse, seed):
    rng = np.random.default_rng(seed)
    # Potentials make edges negative and leave cycles at zero or more.
    height = rng.normal(size=6)
    lengths = np.where(rng.random((6, 6)) < 0.4, rng.integers(0, 3, (6, 6)) + height - height[:, None], np.inf)
    np.fill_diagonal(lengths, np.inf)
    edges = np.nonzero(lengths < np.inf)
    result = jl.dp.shortest_paths(
        scipy.sparse.coo_array((lengths[edges], edges), (6, 6)) if sparse else lengths
    ).check()
    paths = [(0, *rest) for k in range(6) for rest in itertools.permutations(range(1, 6), k)]
    for target in range(6):
        least, path = min(lengths[p[:-1], p[1:]].sum() for p in paths if p[-1] == target), result.path(target)
        assert_close([result.x[target], lengths[path[:-1], path[1:]].sum() if path else np.inf], least, atol=1e-5)


def test_a_negative_cycle_counts_only_within_reach_and_distances_have_derivatives():
    lengths = np.array([[np.inf, 1, 5], [-2, np.inf, 1], [np.inf] * 3])
    results = jax.vmap(jl.dp.shortest_paths, (None, 0))(lengths, jnp.arange(3))
    assert results.status.tolist() == [jl.Status.UNBOUNDED, jl.Status.UNBOUNDED, jl.Status.CONVERGED]
    assert_close(jax.grad(lambda w: jl.dp.shortest_paths(w).x[2])(np.abs(lengths)), np.eye(3, k=1))


def every_edit(a, b, insert, delete, substitute):
    if not a or not b:
        return len(a) * delete + len(b) * insert
    rest = functools.partial(every_edit, insert=insert, delete=delete, substitute=substitute)
    return min(rest(a[1:], b) + delete, rest(a, b[1:]) + insert, rest(a[1:], b[1:]) + substitute * (a[0] != b[0]))


@pytest.mark.quick
@given(st.text("abé", max_size=6), st.text("abé", max_size=6), st.tuples(*[st.sampled_from([0.5, 1.0, 3.0])] * 3))
def test_an_edit_distance_is_the_best_of_all_edits(a, b, prices):
    result = jl.dp.edit_distance(a, b, **dict(zip(("insert", "delete", "substitute"), prices))).check()
    pairs = [(i, j) for i, j in enumerate(result.x.tolist()) if j >= 0]
    counts = len(b) - len(pairs), len(a) - len(pairs), sum(a[i] != b[j] for i, j in pairs)
    assert result.value == np.dot(counts, prices) == every_edit(a, b, *prices)
    assert np.all(np.diff([j for _, j in pairs]) > 0)


def test_edit_distances_of_words_and_of_a_padded_batch():
    assert jl.dp.edit_distance(["the", "cat", "sat"], ["the", "cat", "sat", "down"]).value == 1
    distance = jax.vmap(lambda a, lengths: jl.dp.edit_distance(a, jnp.array([1, 2, 3]), lengths=lengths).value)
    assert distance(jnp.array([[1, 3, 0, 0], [0, 1, 2, 9]]), jnp.array([[2, 3], [3, 2]])).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: jl.dp.finite_horizon([[1]], [[0]]), ValueError, "horizon"),
        (lambda: jl.dp.finite_horizon([[np.nan]], [[0]], horizon=1), ValueError, "costs holds NaN"),
        (lambda: jl.dp.finite_horizon([[1]], [[0]], horizon=1, start=1), ValueError, "start"),
        (lambda: jl.dp.finite_horizon([[1]], [[0]], horizon=1, terminal=[1, 2]), ValueError, "terminal"),
        (lambda: jl.dp.value_iteration([[1]], [[[0.5]]], 0.9), ValueError, "sum to 1"),
        (
            lambda: jl.dp.value_iteration(np.ones((3, 2)), np.ones((2, 3, 3)) / 3, 0.9),
            ValueError,
            "state, action, next",
        ),
        (lambda: jl.dp.policy_iteration([[1]], [[0]], 1), ValueError, "discount"),
        (lambda: jl.dp.knapsack([1], [0.5], 1), ValueError, "weights must be whole"),
        (lambda: jl.dp.knapsack([1], [1], 10**10), ValueError, "up to"),
        (lambda: jax.jit(jl.dp.knapsack)(jnp.ones(1), jnp.ones(1), 1), TypeError, "capacity"),
        (lambda: jl.dp.shortest_paths(np.ones((2, 3))), ValueError, "square"),
        (lambda: jl.dp.edit_distance("a", "b", insert=-1), ValueError, "insert"),
        (lambda: jl.dp.edit_distance(np.ones((2, 2)), "b"), TypeError, "vmap"),
    ],
)
def test_bad_input_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()
