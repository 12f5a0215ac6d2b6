"""Best-subset regression as an integer quadratic program, checked against every subset.

The variables are the coefficients and a switch for each. A coefficient may be nonzero only if its switch is on.
"""

import itertools

import jax
import numpy as np

import jaxopt_lab as jl

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
samples, features, chosen = 60, 14, 4
X = rng.normal(size=(samples, features)) + rng.normal(size=(samples, 1))
y = X[:, [1, 4, 6, 11]] @ [1.5, -1, 1, 2] + rng.normal(size=samples)

# It must be at least as large as any coefficient of the best fit, and the search is faster the smaller it is.
limit = 2 * np.abs(jl.lstsq(X, y).x).max()
identity, zeros = np.eye(features), np.zeros((features, features))
result = jl.quadprog(
    np.block([[X.T @ X, zeros], [zeros, zeros]]),
    np.r_[-X.T @ y, np.zeros(features)],
    A_ub=np.block(
        [[identity, -limit * identity], [-identity, -limit * identity], [np.zeros(features), np.ones(features)]]
    ),
    b_ub=np.r_[np.zeros(2 * features), chosen],
    bounds=(np.repeat([-np.inf, 0], features), np.repeat([np.inf, 1], features)),
    integrality=np.repeat([0, 1], features),
).check()
coefficients, switches = np.split(np.asarray(result.x), 2)
print(f"Columns {np.flatnonzero(switches)} with coefficients {coefficients[switches == 1].round(2)}.")
print(result.message)

subsets = list(itertools.combinations(range(features), chosen))
best = min(subsets, key=lambda subset: np.linalg.lstsq(X[:, subset], y)[1][0])
print(f"Trying all {len(subsets)} subsets gives {best}.")
assert np.flatnonzero(switches).tolist() == list(best)
