"""A regularization weight is learned by gradient descent through the solver that it regularizes.

The inner problem fits a logistic regression. The outer one minimizes its loss on held-out rows, over five folds.

Data: Breast Cancer Wisconsin (Diagnostic), by W. H. Wolberg, W. N. Street and O. L. Mangasarian, from scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxopt_lab as jl

X, y = load_breast_cancer(return_X_y=True)
X, folds = scale(X), np.arange(len(y)) % 5 == np.arange(5)[:, None]


def misfit(params, rows):
    return jnp.sum(rows * jax.nn.softplus((1 - 2 * y) * (X @ params["w"] + params["b"])))


def penalized(params, rows, penalty):
    return misfit(params, rows) + penalty / 2 * params["w"] @ params["w"]


def held_out_loss(log_penalty):
    def of_fold(held_out):
        start = {"w": jnp.zeros(X.shape[1]), "b": 0.0}
        # The derivative of the solution comes from its optimality condition, so no step is stored.
        return misfit(jl.minimize(penalized, start, args=(~held_out, jnp.exp(log_penalty))).x, held_out)

    return jnp.sum(jax.vmap(of_fold)(folds)) / len(y)


result = jl.minimize(held_out_loss, np.log(100.0), history="x").check()
for step in range(result.num_steps + 1):
    print(f"penalty {np.exp(result.history.x[step]):8.4f}: held-out loss {result.history.value[step]:.6f}")
print(result)
