"""Branch and bound, and integer programs."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from helpers import assert_close, thorough
from hypothesis import given
from hypothesis import strategies as st
from programs import optima

import jaxopt_lab as jl
from benchmarks.mps import read_mps

seeds = st.integers(0, 10**6)
N = 7


def bound(node, costs):
    """Of an assignment whose first `depth` rows are made. Each other row takes its cheapest free column."""
    rows = jnp.arange(N)
    chosen = costs[rows, node["order"]]
    cheapest = jnp.min(jnp.where(rows >= node["depth"], costs[:, node["order"]], jnp.inf), axis=1)
    return jnp.where(rows < node["depth"], chosen, cheapest).sum(), node["order"], chosen.sum()


def branch(node, x, costs):
    def swapped(k):
        return {"order": x.at[k].set(x[node["depth"]]).at[node["depth"]].set(x[k]), "depth": node["depth"] + 1}

    return jax.vmap(swapped)(jnp.arange(N)), jnp.arange(N) >= node["depth"]


def assign(costs, **options):
    return jl.branch_and_bound(bound, branch, {"order": np.arange(N), "depth": 0}, args=costs, batch_size=8, **options)


def cheapest(costs):
    return costs[scipy.optimize.linear_sum_assignment(costs)].sum()


COSTS = np.random.default_rng(0).uniform(size=(N, N))


@pytest.mark.quick
@given(seeds)
def test_the_engine_finds_the_best_assignment(seed):
    costs = np.random.default_rng(seed).normal(size=(N, N))
    result = assign(costs).check()
    assert_close([result.value, result.bound, costs[np.arange(N), result.x].sum()], cheapest(costs), atol=1e-4)


def test_a_limit_is_no_success_and_loses_nothing():
    state, nodes = None, 0
    while (result := assign(COSTS, max_steps=5, state=state)).status == jl.Status.MAX_STEPS:
        assert result.num_steps == 5 and result.bound <= cheapest(COSTS) + 1e-6 <= result.value + 2e-6
        assert_close([result.gap, result.error * result.value], result.value - result.bound, atol=1e-6)
        state, nodes = pickle.loads(pickle.dumps(result.state)), nodes + 5
    assert 10 < nodes < 2 * assign(COSTS).num_steps
    assert_close(result.check().value, cheapest(COSTS), rtol=1e-6)
    late = assign(COSTS, time_limit=0)
    assert (late.status, late.success, late.bound) == (jl.Status.TIME_LIMIT, False, -np.inf)
    assert "No solution was found" in late.message


def test_a_loose_tolerance_can_be_tightened_and_another_problem_starts_afresh():
    loose = assign(COSTS, tol=0.9, history="x").check()
    assert (
        0 < loose.error <= 0.9 and loose.history.error[-1] == loose.error and np.all(np.diff(loose.history.value) <= 0)
    )
    assert_close(assign(COSTS, state=loose.state).check().value, cheapest(COSTS), rtol=1e-6)
    assert_close(assign(COSTS + 1, state=loose.state).check().value, cheapest(COSTS + 1), rtol=1e-6)


def test_a_leaf_with_no_bound_spoils_the_proof_and_no_solution_is_infeasible():
    def search(lower):
        return jl.branch_and_bound(
            lambda n, lower: (lower, n, jnp.inf), lambda n, *_: (n[None], [False]), 0, args=lower
        )

    assert (search(np.nan).status, search(1.0).status) == (jl.Status.STALLED, jl.Status.INFEASIBLE)


@pytest.mark.parametrize("name", thorough("flugpl", "p0033", "stein27"))
def test_miplib(name, data_dir, x64):
    problem = read_mps(data_dir / "miplib" / f"{name}.mps")
    result = jl.linprog(**problem).check()
    x = np.asarray(result.x)
    assert_close([result.value, result.bound, problem["c"] @ x], optima(data_dir)[name], rtol=1e-9)
    assert np.all(x[problem["integrality"] == 1] % 1 == 0) and np.all(problem["A_ub"] @ x <= problem["b_ub"] + 1e-7)


@pytest.mark.parametrize("precision", [np.float64, *thorough(np.float32)])
@given(seeds)
def test_a_mixed_program_agrees_with_highs(precision, seed):
    rng = np.random.default_rng(seed)
    c, A, b = rng.integers(-9, 9, 6), rng.integers(-5, 9, (5, 6)), rng.integers(-5, 20, 5) + 0.5
    whole = rng.random(6) < 0.7
    whole[0] = True
    blocks = {
        "A_ub": A[1:],
        "b_ub": b[1:],
        "A_eq": A[:1],
        "b_eq": b[:1] // 1,
        "bounds": (-2.5, 4),
        "integrality": whole,
    }
    with jax.enable_x64(precision is np.float64):
        result = jl.linprog(c, **blocks)
    # Without its presolve, HiGHS goes wrong on an integer variable whose bound is a fraction.
    blocks["bounds"] = [(-2 if flag else -2.5, 4) for flag in whole]
    peer = scipy.optimize.linprog(c, **blocks, options={"mip_rel_gap": 0, "presolve": False})
    assert result.status == (jl.Status.CONVERGED if peer.success else jl.Status.INFEASIBLE)
    assert_close(result.value, peer.fun if peer.success else np.inf, atol=1e-5 if precision is np.float64 else 1e-3)


@pytest.mark.thorough
@given(seeds)
def test_an_integer_quadratic_agrees_with_brute_force(x64, seed):
    rng = np.random.default_rng(seed)
    root, q = rng.normal(size=(4, 3)), 3 * rng.normal(size=4)
    grid = np.array([x for x in itertools.product(range(-3, 4), repeat=4) if sum(x) <= 2])
    result = jl.quadprog(root @ root.T, q, A_ub=np.ones(4), b_ub=2, bounds=(-3, 3), integrality=1).check()
    assert_close(result.value, np.min(np.sum((grid @ root) ** 2, axis=1) / 2 + grid @ q), atol=1e-7)
    assert (
        jl.quadprog(-root @ root.T, q, A_ub=np.ones(4), b_ub=2, bounds=(-3, 3), integrality=1).status
        == jl.Status.INDEFINITE
    )


@pytest.mark.thorough
def test_a_big_coefficient_lets_no_fraction_pass_and_unbounded_needs_a_solution(dtype):
    def solve(c, A, b, upper):
        return jl.linprog(c, A_ub=A, b_ub=b, bounds=(0, [np.inf, upper]), integrality=[0, 1])

    assert solve([0, 1], [[1, -1e7], [-1, 0]], [0, -1], 1).check().x[1] == 1
    assert solve([-1, 0], [[0, 1], [0, -1]], [2.5, -1.5], 9).status == jl.Status.UNBOUNDED
    assert solve([-1, 0], [[0, 1], [0, -1]], [1.7, -1.5], 9).status == jl.Status.INFEASIBLE


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: jax.jit(lambda c: jl.linprog(c, integrality=1))(jnp.ones(2)), TypeError, "from the host"),
        (lambda: jax.vmap(assign)(jnp.ones((2, N, N))), TypeError, "from the host"),
        (lambda: jl.linprog([1, 1], integrality=[0, 2]), ValueError, "integrality"),
        (lambda: assign(COSTS, time_limit=-1), ValueError, "time_limit"),
        (lambda: assign(COSTS, state=(1, 2)), TypeError, "state"),
        (lambda: jl.branch_and_bound(lambda n: n, branch, 0), TypeError, "bound must return"),
        (lambda: jl.branch_and_bound(lambda n: (n, n, n), lambda n, x: (n, [True]), 0), ValueError, "children"),
        (
            lambda: jl.branch_and_bound(lambda n: (n, n, n), lambda n, x: (n[None] / 2, [True]), 0),
            TypeError,
            "one dtype",
        ),
    ],
)
def test_bad_input_is_named(call, error, text):
    with pytest.raises(error, match=text):
        call()
