"""Gradient descent, Newton's method and EM each replace the objective by a simpler function, and minimize that.

All three start from one point of one problem: the mean of the second of two Gaussians, with everything else known.
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxopt_lab as jl

model = jl.em.GaussianMixture(2, "spherical")
truth = {"weights": [0.6, 0.4], "means": [[0.0], [2.0]], "covariances": [1.0, 1.0]}
data, _ = model.sample(truth, jax.random.key(0), 200)
start, span = 2.7, (0.7, 3.3)


def with_mean(mean):
    return truth | {"means": mean * np.array([[0], [1]])}


def misfit(mean):
    return -model.log_likelihood(with_mean(mean), data)


figure = Figure(figsize=(10, 3.5), layout="constrained")
left, middle, right = figure.subplots(1, 3, sharey=True)
# No curvature of this objective exceeds the number of rows, so this rate makes the parabola an upper bound.
jl.plot.surrogate(misfit, start, jl.GradientDescent(1 / len(data)), span=span, ax=left)
frozen = {"weights": True, "covariances": True, "means": [True, False]}
jl.plot.em_surrogate(model, with_mean(start), data, frozen=frozen, span=span, ax=right)
# Its parabola dips lowest, and the last call sets the range that the panels share.
jl.plot.surrogate(misfit, start, jl.Newton(pure=True), span=span, ax=middle)

left.set(title="Gradient descent: a fixed curvature", ylabel="negative log-likelihood")
middle.set(title="Newton: the curvature at the point")
right.set(title="EM: a bound from the posterior")
for axes in figure.axes:
    axes.set_xlabel("mean of the second component")
for axes in (middle, right):
    axes.get_legend().remove()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "surrogates.png", dpi=100)
print(f"From {start}, the minimum is at {jl.minimize(misfit, start).check().x:.3f}.")
