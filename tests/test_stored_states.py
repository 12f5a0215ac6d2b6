"""States that a release has stored must open in every later one. Never regenerate a file in `stored/`."""

import pickle
from pathlib import Path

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
