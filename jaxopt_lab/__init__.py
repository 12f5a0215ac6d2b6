"""The optimization methods of machine learning, on JAX."""

from jaxopt_lab.core.batch import batch
from jaxopt_lab.core.result import History, Result, SolveError, Status
from jaxopt_lab.linear.cg import cg
from jaxopt_lab.smooth.bfgs import BFGS
from jaxopt_lab.smooth.lbfgs import LBFGS
from jaxopt_lab.smooth.minimize import minimize
from jaxopt_lab.smooth.newton import Newton
