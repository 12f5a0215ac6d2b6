"""A hidden Markov model finds the calm and the turbulent years in the growth of the US economy.

Data: real GDP from 1959 to 2009, from FRED at the Federal Reserve Bank of St. Louis, by way of statsmodels.
"""

import itertools
import sys

import numpy as np
from statsmodels.datasets import macrodata

import jaxopt_lab as jl

table = macrodata.load().data
growth = 400 * np.diff(np.log(table["realgdp"]))  # percent a year
years = np.array(table["year"] + (table["quarter"] - 1) / 4)[1:]

choice = jl.em.select(lambda k: jl.em.HMM(jl.em.Gaussian(), k), growth, [1, 2, 3])
model, fit = choice.model, choice.result.check()
print(f"BIC prefers {choice.k} states.")
for j in range(model.k):
    mean, spread = fit.x["means"][j, 0], np.sqrt(fit.x["covariances"][j, 0, 0])
    stay = 1 / (1 - fit.x["transitions"][j, j])
    print(f"State {j}: growth of {mean:.1f}% give or take {spread:.1f}, for {stay:.0f} quarters on average")

path = np.asarray(model.predict(fit.x, growth))
for state, spell in itertools.groupby(zip(path, years.astype(int)), key=lambda quarter: quarter[0]):
    spanned = [year for _, year in spell]
    print(f"{spanned[0]} to {spanned[-1]}: state {state}")

axes = jl.plot.states(model, fit.x, growth, times=years)
axes.set(xlabel="year", ylabel="growth of real GDP (% a year)")
axes.figure.set_size_inches(8, 3)
axes.figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "regimes.png", dpi=100)
