"""All the gradient methods race on one logistic regression, each at the best of 25 learning rates.

Data: Breast Cancer Wisconsin (Diagnostic), by W. H. Wolberg, W. N. Street and O. L. Mangasarian, from scikit-learn.
"""

import sys

import jax
import jax.numpy as jnp
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxopt_lab as jl

# The best runs come closer to the minimum than float32 can show.
jax.config.update("jax_enable_x64", True)
X, y = load_breast_cancer(return_X_y=True)
data, penalty = (scale(X), y), 1e-3
start, rates, steps = jnp.zeros(X.shape[1]), jnp.logspace(-3, 3, 25), 200


def loss(w, data):
    X, y = data
    return jnp.mean(jax.nn.softplus((1 - 2 * y) * (X @ w))) + penalty / 2 * w @ w


def at_best_rate(method):
    # A rate is a leaf of its solver, so the sweep is one batch. With no batch_size, an epoch is one step.
    sweep = jax.vmap(lambda rate: jl.train(loss, start, data, method(rate), epochs=steps))(rates)
    best = jnp.nanargmin(sweep.value)
    return f"{method.__name__}({rates[best]:.2g})", jax.tree.map(lambda leaf: leaf[best], sweep)


methods = jl.GradientDescent, jl.Momentum, jl.Nesterov, jl.AdaGrad, jl.AdaDelta, jl.RMSprop, jl.Adam, jl.Nadam
runs = dict(map(at_best_rate, methods))
runs["LBFGS()"] = jl.minimize(loss, start, jl.LBFGS(), args=(data,), max_steps=steps, history=True).check()
least = jl.minimize(loss, start, jl.Newton(), args=(data,)).check().value
for name, run in sorted(runs.items(), key=lambda item: item[1].value):
    print(f"{name:22} {abs(run.value - least):.0e} from the minimum after {run.num_steps} steps")

axes = jl.plot.convergence(runs, optimum=least)
axes.set(ylim=(1e-12, 10), xlim=(0, steps), xlabel="step")
axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
axes.figure.set_size_inches(8, 4)
axes.figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "gradient_race.png", dpi=100)
