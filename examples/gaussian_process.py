"""Gaussian-process regression by conjugate gradients: a forecast of carbon dioxide, with its uncertainty.

Data: weekly means at Mauna Loa, by C. D. Keeling and T. P. Whorf (2004), from statsmodels.
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure
from statsmodels.datasets import co2

import jaxopt_lab as jl

# The kernel matrix has a condition number beyond the reach of float32.
jax.config.update("jax_enable_x64", True)
series = co2.load().data["co2"].dropna()
years, ppm = np.array(series.index.year + series.index.day_of_year / 365.25), series.to_numpy()
past = years < 1996
t, y, ahead, noise = years[past], ppm[past], np.linspace(1996, 2002, 73), 0.15


def kernel(s, t):
    """A slow trend, a drift over a year or so, and a season. Their scales are set, not fitted."""
    lag = s[:, None] - t
    trend, drift = 60**2 * np.exp(-((lag / 60) ** 2) / 2), 0.7**2 * np.exp(-(lag**2) / 2)
    return trend + drift + 2.5**2 * np.exp(-((lag / 90) ** 2) / 2 - 2 * np.sin(np.pi * lag) ** 2 / 1.3**2)


K, cross = kernel(t, t) + noise * np.eye(len(t)), kernel(t, ahead)
# One solve serves all the columns: the first gives the mean, and each of the others a variance.
solved = jl.cg(K, np.c_[y - y.mean(), cross], preconditioner=jl.nystrom(K, rank=100)).check()
mean = y.mean() + cross.T @ solved.x[:, 0]
deviation = np.sqrt(kernel(ahead, ahead).diagonal() + noise - np.sum(cross * solved.x[:, 1:], axis=0))

plain = jl.cg(K, y - y.mean()).check()
print(f"{len(t)} points take {solved.num_steps[0]} steps with the preconditioner, and {plain.num_steps} without.")
miss = np.interp(ahead, years, ppm) - mean
print(f"Over six years the forecast is off by {np.sqrt(np.mean(miss**2)):.1f} ppm (root mean square).")

figure = Figure(figsize=(8, 3.5), layout="constrained")
axes = figure.subplots()
axes.plot(years[years > 1988], ppm[years > 1988], ".", color="0.3", markersize=2, label="measured")
axes.plot(ahead, mean, label="forecast")
axes.fill_between(ahead, mean - 2 * deviation, mean + 2 * deviation, alpha=0.25, label="two standard deviations")
axes.set(xlabel="year", ylabel="carbon dioxide (ppm)")
axes.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "gaussian_process.png", dpi=100)
