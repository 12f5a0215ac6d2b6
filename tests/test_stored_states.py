"""States that a release has stored must open in every later one. Never regenerate a file in `stored/`."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_close, assert_trees_close, rosenbrock

import jaxopt_lab as jl

ROWS = np.r_[np.linspace(-1, 1, 9), np.linspace(0.5, 4, 12)]
RUNS = {
    "cg": lambda **options: jl.cg(np.diag(np.arange(1.0, 9)), np.ones(8), **options),
    "bfgs": lambda **options: jl.minimize(rosenbrock, [-1.2, 1], jl.BFGS(), **options),
    "lbfgs": lambda **options: jl.minimize(rosenbrock, [-1.2, 1], jl.LBFGS(memory=3), **options),
    "em": lambda **options: jl.em.fit(jl.em.GaussianMixture(2), ROWS, init={"means": [0, 2]}, **options),
}


@pytest.mark.parametrize("name", RUNS)
def test_format_1_resumes(name, x64):
    state = pickle.loads((Path(__file__).parent / "stored" / "format-1.pickle").read_bytes())[name]
    assert_trees_close(RUNS[name](state=state, max_steps=0).x, state.x)
    assert_close(RUNS[name](state=state).check().value, RUNS[name]().value, atol=1e-9)


SOLVERS = {
    "region": jl.TrustRegion(),
    "sr1": jl.SR1(),
    "conjugate": jl.NonlinearCG(),
    "adam": jl.Adam(0.05),
    "momentum": jl.Momentum(1e-3),
}


def trained(**options):
    def loss(w, rows):
        return ((w - rows) ** 2).mean()

    options |= {"batch_size": 4, "key": jax.random.key(0), "validation": ROWS, "patience": 5}
    return jl.train(loss, 0.0, ROWS, jl.Adam(0.1), **options)


@pytest.fixture
def later_layouts(x64):
    """Each solver's state after five steps on Rosenbrock's function, and `trained` after eight."""
    return pickle.loads((Path(__file__).parent / "stored" / "format-1-smooth.pickle").read_bytes())


@pytest.mark.parametrize("name", SOLVERS)
def test_the_other_solvers_resume(name, later_layouts):
    result = jl.minimize(rosenbrock, [-1.2, 1], SOLVERS[name], state=later_layouts[name]).check()
    assert_close(result.x, [1, 1], atol=1e-7)


def test_training_resumes(later_layouts):
    assert_close(trained(epochs=2, state=later_layouts["train"]).state.x, trained(epochs=3).state.x, rtol=1e-12)


ACCELERATED = {"em": RUNS["em"], "fixed_point": lambda **options: jl.fixed_point(jax.numpy.cos, [1.0, 3.0], **options)}


@pytest.mark.parametrize("name", ACCELERATED)
def test_states_with_secants_resume_from_a_pickle_or_nested_dicts(name, x64):
    """Each was stored after four steps."""
    state = pickle.loads((Path(__file__).parent / "stored" / "format-1-secants.pickle").read_bytes())[name]
    for stored in (state, state._asdict() | {"secants": state.secants._asdict()}):
        assert_trees_close(ACCELERATED[name](state=stored).check().x, ACCELERATED[name]().x, atol=1e-5)


def valley(x):
    return jax.numpy.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


RESIDUAL_RUNS = {
    "least_squares": (lambda **options: jl.least_squares(valley, [-1.2, 1], **options), [1, 1]),
    "broyden": (lambda **options: jl.root(valley, [-1.2, 1], jl.Broyden(), **options), [1, 1]),
    "bracket": (lambda **options: jl.root(jax.numpy.cos, bracket=(0, 3), **options), np.pi / 2),
}


@pytest.mark.parametrize("name", RESIDUAL_RUNS)
def test_states_of_least_squares_and_roots_resume_from_a_pickle_or_a_dict(name, x64):
    """Each was stored after two steps."""
    state = pickle.loads((Path(__file__).parent / "stored" / "format-1-residuals.pickle").read_bytes())[name]
    run, answer = RESIDUAL_RUNS[name]
    for stored in (state, state._asdict()):
        assert_close(run(state=stored, max_steps=0).x, state.x)
        assert_close(run(state=stored).check().x, answer, rtol=1e-9)


PACKING = {"A_ub": [[6, 4, 5], [1, 2, 3], [3, 1, 7]], "b_ub": [24, 8, 15.5]}
DISC = jl.Inequality(lambda x: x @ x - 2)
EXACT_RUNS = {
    "linprog": (lambda **options: jl.linprog([-5, -4, -1], **PACKING, **options), -22),
    "integer": (lambda **options: jl.linprog([-5, -4.5, -8], **PACKING, integrality=1, **options), -23.5),
    "constraints": (lambda **options: jl.minimize(jax.numpy.sum, [3, 0.5], constraints=DISC, **options), -2),
    "svm": (lambda **options: jl.svm([0, 1, 3, 4], [0, 0, 1, 1], kernel="linear", **options), 0.5),
    "values": (lambda **options: jl.dp.value_iteration([[2, 5], [1, 0]], [[0, 1], [1, 0]], 0.9, **options), 12),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", EXACT_RUNS)
def test_states_of_the_exact_methods_resume_from_a_pickle_or_a_dict(name, x64):
    """Each was stored after one step."""
    state = pickle.loads((Path(__file__).parent / "stored" / "format-1-exact.pickle").read_bytes())[name]
    run, value = EXACT_RUNS[name]
    as_dict = {field: part._asdict() if hasattr(part, "_asdict") else part for field, part in state._asdict().items()}
    for stored in (state, as_dict):
        assert_trees_close(run(state=stored, max_steps=0).state, state, rtol=1e-12)
        assert_close(run(state=stored).check().value, value, rtol=1e-9)


def bowl(x):
    return ((x - 2) ** 2).sum()


def in_box(solver):
    return lambda **options: jl.minimize(lambda p: bowl(p["a"]), {"a": [0, 1]}, solver, bounds=(-3, 3), **options)


BOX_SOLVERS = "CMAES DifferentialEvolution PSO SimulatedAnnealing HillClimbing GeneticAlgorithm HoneybeeMating"
SEARCHES = {name: in_box(getattr(jl, name)()) for name in BOX_SOLVERS.split()} | {
    "TabuSearch": lambda **options: jl.search(bowl, jl.Integers(0, 9, 3), jl.TabuSearch(), **options),
    "AntColony": lambda **options: jl.search(lambda x: bowl(x[:1]), jl.Permutations(4), jl.AntColony(), **options),
    "bits": lambda **options: jl.search(lambda x: bowl(x + 1), jl.Bits(9), **options),
    "tsp": lambda **options: jl.tsp(1 - np.roll(np.eye(7), 1, axis=1), **options),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SEARCHES)
def test_states_of_searches_resume(name, x64):
    """Each was stored after two steps."""
    state = pickle.loads((Path(__file__).parent / "stored" / "format-1-searches.pickle").read_bytes())[name]
    assert_trees_close(SEARCHES[name](state=state, max_steps=0).state[:5], state[:5], rtol=1e-12)
    assert SEARCHES[name](state=state, target=1e-9).check().value <= 1e-9
