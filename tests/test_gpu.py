"""The GPU path of the calls that tests/test_contract.py lacks, and what only a large batch or data set shows."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_trees_close, on_gpu_and_cpu, spd
from test_contract import KINDS, METHODS

import jaxopt_lab as jl
from jaxopt_lab.core.staging import equations

rng = np.random.default_rng(0)
KEY = jax.random.key(0)
ROWS = rng.normal(size=(240, 3)) + np.repeat(4 * np.eye(3), 80, axis=0)
COUNTS = rng.poisson(np.repeat([[1, 9, 3], [8, 2, 3]], 120, axis=0))
MATRIX, TABLE = spd(rng, 12, 30), rng.uniform(1, 2, (6, 6))
WIDE = rng.normal(size=(50, 30))
CHAIN = jl.em.HMM(jl.em.Gaussian("diag"), 3)


def ridge(w, rows):
    return jnp.mean((rows @ w - 1) ** 2) + w @ w


def with_optax(t):
    optimizer, w = jl.as_optax(jl.LBFGS()), jnp.zeros(3)
    value, gradient = jax.value_and_grad(ridge)(w, t * ROWS)
    options = {"value": value, "grad": gradient, "value_fn": lambda w: ridge(w, t * ROWS)}
    return optax.apply_updates(w, optimizer.update(gradient, optimizer.init(w), w, **options)[0])


def preconditioned(build):
    return lambda t: jl.cg(t * MATRIX, MATRIX[0], preconditioner=build(t * MATRIX)).x


def mixture(family, rows, **options):
    model = jl.em.Mixture(family, 2)

    def run(t):
        result = jl.em.fit(model, rows, weights=t ** ROWS[:, 0], restarts=1, **options)
        return result.value, model.posterior(result.x, rows, **options)

    return run


def chain(t):
    params = jl.em.fit(CHAIN, t * ROWS.reshape(4, 60, 3), restarts=1).x
    long = jnp.tile(t * ROWS, (3, 1))
    return params, CHAIN.viterbi(params, long), CHAIN.posterior(params, long)


# Each is a function of one number near 1.
CALLS = {
    "maximize": lambda t: jl.maximize(lambda w: -ridge(w, t * ROWS), np.zeros(3)).x,
    "train": lambda t: jl.train(ridge, np.zeros(3), t * ROWS, batch_size=50, epochs=2, key=KEY).x,
    "as_optax": with_optax,
    "classify": lambda t: jl.classify(lambda x: x @ (t * MATRIX) @ x, np.zeros(12)).kind,
    "covariance": lambda t: jl.least_squares(lambda w: t * ROWS @ w - 1, np.zeros(3)).covariance,
    "wide-fit": lambda t: jl.least_squares(lambda w: jnp.sinh(WIDE @ w) - t, np.zeros(30)).x,
    "wide-program": lambda t: jl.quadprog(WIDE.T @ WIDE, t * WIDE[0], bounds=(0, 1)).x,
    "jacobi": preconditioned(jl.jacobi),
    "block_jacobi": preconditioned(lambda A: jl.block_jacobi(A, 5)),
    "nystrom": preconditioned(lambda A: jl.nystrom(A, 4)),
    "kmeans": lambda t: jl.em.fit(jl.em.KMeans(3), t * ROWS).x,
    "gaussians": mixture(jl.em.Gaussian(), ROWS),
    "gaps": mixture(jl.em.Gaussian(), np.where(ROWS > 5, np.nan, ROWS), missing=True),
    "student": mixture(jl.em.StudentT(), ROWS),
    "poisson": mixture(jl.em.Poisson(), COUNTS),
    "hmm": chain,
    "plsa": lambda t: jl.em.fit(jl.em.PLSA(2), t + COUNTS[::10]).value,
    "finite_horizon": lambda t: jl.dp.finite_horizon(t * TABLE, TABLE.argsort(), horizon=4).value,
    "knapsack": lambda t: jl.dp.knapsack(t * TABLE[0], np.arange(1, 7), 9).x,
    "shortest_paths": lambda t: jl.dp.shortest_paths(t * TABLE**9, 0).x,
    "edit_distance": lambda t: jl.dp.edit_distance(COUNTS[:9, 0], COUNTS[:7, 2], substitute=t).value,
    "search": lambda t: jl.search(lambda x: x @ (TABLE[0] - 1.2 * t), jl.Bits(6), key=KEY, max_steps=20).value,
    "tsp": lambda t: jl.tsp(t * (TABLE + TABLE.T), key=KEY, max_steps=5).value,
    "MultiStart": lambda t: (
        jl.minimize(ridge, np.zeros(3), jl.MultiStart(), args=(t * ROWS,), key=KEY, bounds=(-2, 2)).x
    ),
}
# These are driven from the host, so there is no one program to lower.
HOST_CALLS = {
    "integer": lambda t: jl.linprog(-t * TABLE[0], A_ub=TABLE[1:], b_ub=np.full(5, 7.0), integrality=1).check().value,
    "stream": lambda t: jl.em.fit(jl.em.GaussianMixture(3), lambda: iter(np.split(t * ROWS, 2)), restarts=1).value,
}


def each(calls):
    marks = {name: [pytest.mark.thorough] * (name != "train") for name in calls}
    return pytest.mark.parametrize("call", [pytest.param(calls[name], id=name, marks=marks[name]) for name in calls])


def traced_for_gpu(function, *shapes):
    with jl.schedule.use_schedule(jl.schedule.GPU):
        return jax.jit(function).trace(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


def test_every_public_solver_is_covered():
    source = "".join((Path(__file__).parent / name).read_text() for name in ("test_gpu.py", "test_contract.py"))
    public = {name for module in (jl, jl.dp) for name in module.__all__ if inspect.isfunction(getattr(module, name))}
    missing = {name for name in public if not re.search(rf"jl\.(dp\.)?{name}\b", source)}
    # The tree search of `branch_and_bound` is that of an integer program.
    assert {name for name in missing if not name.startswith(("to_", "from_"))} <= {"batch", "branch_and_bound"}


@each(CALLS | HOST_CALLS)
def test_the_gpu_schedule_gives_the_same_answers(call, x64):
    with jl.schedule.use_schedule(jl.schedule.GPU):
        forced = call(1.25)
    assert_trees_close(forced, call(1.25), rtol=1e-4, atol=1e-5)


@each(CALLS | {name: METHODS[name].solve for name in KINDS})
def test_a_batch_lowers_for_cuda_with_no_callback_no_rough_product_and_no_loop_over_its_problems(call):
    traced = traced_for_gpu(jl.batch(call), (977,))
    lengths = [equation.params.get("length") for equation in equations(traced.jaxpr.jaxpr)]
    assert 977 not in lengths
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    # A training loop leaves the precision of the user's products alone.
    if call not in (CALLS["train"], with_optax):
        assert [line for line in text.splitlines() if "dot_general" in line and "HIGHEST" not in line] == []


@pytest.mark.parametrize(
    "model",
    [
        jl.em.KMeans(64),
        jl.em.GaussianMixture(64),
        jl.em.GaussianMixture(64, "diag"),
        jl.em.Mixture(jl.em.Poisson(), 64),
    ],
    ids=["kmeans", "full", "diag", "poisson"],
)
@pytest.mark.thorough
def test_em_makes_no_array_of_rows_by_components(model):
    def fit_and_derivative(rows):
        return jax.value_and_grad(lambda rows: jl.em.fit(model, rows).value)(rows)

    n, d = 100_000_000, 16
    jaxpr = traced_for_gpu(fit_and_derivative, (n, d)).jaxpr.jaxpr
    assert max(var.aval.size for equation in equations(jaxpr) for var in equation.outvars) < 1.05 * n * d


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS | HOST_CALLS)
def test_gpu_and_cpu_agree(name, x64):
    answers = on_gpu_and_cpu(
        lambda: jl.batch(CALLS[name])(jnp.linspace(1, 1.25, 50)) if name in CALLS else HOST_CALLS[name](1.25)
    )
    assert_trees_close(*answers, rtol=1e-4, atol=1e-5)
