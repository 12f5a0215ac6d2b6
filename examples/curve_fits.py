"""Two thousand curve fits in one call: the yearly swing of carbon dioxide, in every window of three years.

Data: weekly means at Mauna Loa, by C. D. Keeling and T. P. Whorf (2004), from statsmodels.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from statsmodels.datasets import co2

import jaxopt_lab as jl

series = co2.load().data["co2"].dropna()
years = np.array(series.index.year + series.index.day_of_year / 365.25)
times, levels = sliding_window_view(years, 156), sliding_window_view(series.to_numpy(), 156)
middles = times.mean(axis=1)


def residual(p, t, ppm):
    return p["level"] + p["slope"] * t + p["amplitude"] * jnp.cos(2 * jnp.pi * (t - p["peak"]) / p["period"]) - ppm


def fit_window(t, ppm, middle):
    # The air holds the most in spring, so the start puts a peak at the nearest one.
    peak = jnp.round(middle - 0.3) + 0.3 - middle
    start = {"level": ppm.mean(), "slope": 0.0, "amplitude": 1.0, "peak": peak, "period": 1.1}
    return jl.least_squares(residual, start, args=(t, ppm))


fits = jax.vmap(fit_window)(times - middles[:, None], levels, middles).check()
amplitude, error = fits.x["amplitude"], fits.standard_errors["amplitude"]
print(fits)
print(f"The period lies between {fits.x['period'].min():.3f} and {fits.x['period'].max():.3f} years.")
print(f"The amplitude grows by {10 * np.polyfit(middles, amplitude, 1)[0]:.2f} ppm in a decade.")

figure = Figure(figsize=(8, 3), layout="constrained")
axes = figure.subplots()
axes.plot(middles, amplitude)
axes.fill_between(middles, amplitude - error, amplitude + error, alpha=0.25)
axes.set(xlabel="middle of the window", ylabel="amplitude (ppm), ± its error")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "curve_fits.png", dpi=100)
