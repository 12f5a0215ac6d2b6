"""Pictures of runs, fitted models and single steps. They need Matplotlib, which is imported on first use.

Each function draws on `ax`, or on a new pyplot figure without one, and returns the axes.
"""

from jaxopt_lab.plot.runs import convergence, paths, profiles
from jaxopt_lab.plot.solutions import ellipses, states, tour
from jaxopt_lab.plot.surrogates import em_surrogate, surrogate

__all__ = ["convergence", "ellipses", "em_surrogate", "paths", "profiles", "states", "surrogate", "tour"]
