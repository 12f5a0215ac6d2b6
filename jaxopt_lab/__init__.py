"""The optimization methods of machine learning, on JAX."""

from jaxopt_lab import em
from jaxopt_lab.core import schedule
from jaxopt_lab.core.batch import batch
from jaxopt_lab.core.result import History, Result, SolveError, Status
from jaxopt_lab.linear.cg import cg
from jaxopt_lab.smooth.bfgs import BFGS
from jaxopt_lab.smooth.lbfgs import LBFGS
from jaxopt_lab.smooth.minimize import minimize
from jaxopt_lab.smooth.newton import Newton

__version__ = "0.1.0"

__all__ = [
    "BFGS",
    "LBFGS",
    "History",
    "Newton",
    "Result",
    "SolveError",
    "Status",
    "batch",
    "cg",
    "em",
    "minimize",
    "schedule",
]
