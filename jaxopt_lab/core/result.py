"""What a solve returns."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree, pytree
from jaxopt_lab.core.inputs import is_traced


class Status(enum.IntEnum):
    """Why a run ended. `CONVERGED` and `COMPLETED` are the successes."""

    # Users store these numbers, so they never change.
    CONVERGED = 0
    COMPLETED = 1
    MAX_STEPS = 2
    STALLED = 3
    NONFINITE = 4
    INDEFINITE = 5
    INFEASIBLE = 6
    UNBOUNDED = 7
    DEGENERATE = 8
    ASYMMETRIC = 9
    NOT_A_ROOT = 10
    TIME_LIMIT = 11

    @property
    def message(self) -> str:
        """What happened, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The optimality test passed at x.",
    Status.COMPLETED: (
        "The run ended as asked, and nothing was tested. Training, heuristics and solves with tol=0 claim no optimum."
    ),
    Status.MAX_STEPS: (
        "The step limit came before the tolerance or target. Raise max_steps (or max_evals), or resume from state."
    ),
    Status.STALLED: (
        "No further progress was possible before the tolerance was met. Loosen tol or use float64, "
        "and check that the problem is smooth and its derivatives are right."
    ),
    Status.NONFINITE: (
        "A NaN or infinity arose. Check the data, start where the function is finite, and lower any learning rate."
    ),
    Status.INDEFINITE: (
        "A direction of zero or negative curvature was met. "
        "Check that the matrix and any preconditioner are positive definite. For quadprog, semidefinite is enough."
    ),
    Status.INFEASIBLE: "No point satisfies the constraints. Look for bounds or constraints that contradict each other.",
    Status.UNBOUNDED: "The objective improves without limit. Check its sign, or add a penalty that bounds it.",
    Status.DEGENERATE: (
        "The fit is finite but is not a proper maximum of the likelihood. "
        "Drop constant, redundant or perfectly separating columns. In a mixture, use fewer components or more restarts."
    ),
    Status.ASYMMETRIC: (
        "The matrix is not symmetric (or Hermitian), or the function is not a symmetric linear map. "
        "Check that both triangles are filled in, or use lstsq."
    ),
    Status.NOT_A_ROOT: (
        "x is not a root, and no step from it lowers the residual. "
        "Start elsewhere, or give a bracket in which the function is continuous and changes sign."
    ),
    Status.TIME_LIMIT: "The time limit came before the tolerance. Raise time_limit, or resume from state.",
}


class SolveError(RuntimeError):
    """Raised by `Result.check` when a problem did not succeed."""


@pytree
@dataclasses.dataclass(frozen=True)
class History:
    """A run step by step. Entry 0 is the start, and entries past `num_steps` are NaN."""

    value: Array
    error: Array
    x: PyTree = None


def mapped_iterates(history: History | None, function: Callable[[Array], PyTree]) -> History | None:
    if history is None or history.x is None:
        return history
    return dataclasses.replace(history, x=jax.vmap(function)(history.x))


def unflattened(history: History | None, layout: Layout) -> History | None:
    """`history`, with its flat iterates in the user's structure."""
    return mapped_iterates(history, layout.unflatten)


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The outcome of a solve, or of a batch of solves with one entry per problem.

    Attributes:
        x: The solution, or the point reached.
        value: The objective at `x`.
        error: The measure of optimality at `x` that `tol` bounds.
        status: A `Status`, held as an integer array.
        num_steps: Whole iterations taken by this call.
        num_evals: Evaluations of the function, products with the matrix, or passes over the data.
        aux: The function's second output at `x`, under `has_aux`.
        history: A `History`, when asked for.
        state: What to pass as `state=` to resume.
    """

    x: PyTree
    value: Array
    error: Array
    status: Array
    num_steps: Array
    num_evals: Array
    aux: PyTree = None
    history: History | None = None
    state: Any = None

    @property
    def success(self) -> Array:
        """Whether each problem succeeded. Works under `jit`."""
        return self.status <= int(Status.COMPLETED)

    @property
    def message(self) -> str:
        """What happened and what to try, with one line for each status in a batch."""
        counts = self._counts()
        if np.ndim(self.status) == 0:
            (status,) = counts
            return f"{status.name} after {self.num_steps} steps, error {self.error:.2e}. {status.message}"
        total = sum(counts.values())
        return "\n".join(f"{n} of {total} {status.name}. {status.message}" for status, n in counts.items())

    def check(self) -> Self:
        """Return this result if every problem succeeded, and raise `SolveError` otherwise."""
        if max(self._counts(), default=Status.CONVERGED) > Status.COMPLETED:
            raise SolveError(self.message)
        return self

    def _counts(self) -> dict[Status, int]:
        if isinstance(self.status, jax.core.Tracer):
            raise TypeError("message and check() need concrete values. Under jit or vmap, use success or status.")
        codes: Any = self.status
        if is_traced(codes):
            # Asking the other processes would hang unless all of them asked too.
            codes = np.concatenate(list({str(s.index): np.ravel(s.data) for s in codes.addressable_shards}.values()))
        return {Status(code): int(n) for code, n in zip(*np.unique(np.asarray(codes), return_counts=True))}

    def __repr__(self) -> str:
        name = type(self).__name__
        concrete = isinstance(self.status, Array | np.ndarray | np.integer)
        if not concrete or isinstance(self.status, jax.core.Tracer):
            return f"{name}(status={self.status!r})"
        if self.status.ndim:
            counts = "".join(f", {n} {status.name}" for status, n in self._counts().items())
            return f"{name}({self.status.size} problems{counts})"
        return (
            f"{name}({Status(int(self.status)).name}, value={self.value:.7g}, error={self.error:.1e}, "
            f"num_steps={self.num_steps}, num_evals={self.num_evals})"
        )
