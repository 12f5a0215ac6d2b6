"""The solvers for least squares and roots. They differ in how they shorten a step and where their Jacobian is from."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import Layout, PyTree, epsilon, pick, pytree, static
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.inputs import as_float_tree, require_choice, require_range
from jaxopt_lab.core.schedule import Schedule, current_schedule
from jaxopt_lab.equations.residuals import Residuals
from jaxopt_lab.equations.stepping import ResidualStepInfo, take_step
from jaxopt_lab.smooth.bounds import Box
from jaxopt_lab.smooth.solver import require_settings

# By default a Jacobian is formed up to these numbers of columns and entries, and on request up to the last.
_DENSE_COLUMNS, _DENSE_ENTRIES, _MAX_DENSE_COLUMNS = 1000, 2**27, 10_000
# Once Newton's step has been shortened so many times over, damping takes its place.
_SHORTEST, _LEAST_DAMPING = 1000.0, 1e-6
# Levenberg-Marquardt takes undamped steps for as long as they bring this share of the predicted fall.
_BOLD = 0.9


class ResidualState(NamedTuple):
    """A solver's position, and what it has learned on the way."""

    x: PyTree
    caution: Array  # how much the next step is damped or shortened
    scale: Array  # the recent norms of the Jacobian's columns
    last_step: Array
    jacobian: Array | None  # Broyden's estimate, by columns, or zeros if there is none yet


class ResidualSolver(abc.ABC):
    matrix_free: bool | None
    updates_jacobian = False
    takes_any = False

    @abc.abstractmethod
    def shortening(self, caution: Array) -> tuple[Array | None, Array]:
        """The damping of a step, and the factor on its length."""

    @abc.abstractmethod
    def after_success(self, caution: Array, quality: Array, onward: Array) -> Array:
        """`quality` is the fall over the predicted one. `onward` says that the step went the way of the last."""

    @abc.abstractmethod
    def after_failure(self, caution: Array, failures: Array) -> Array:
        """`failures` counts the earlier ones since the last step."""

    def least_quality(self, caution: Array) -> Array:
        """The share of the predicted fall for which a step is taken."""
        return jnp.full_like(caution, 1e-4)

    def first_state(self, x0: PyTree) -> ResidualState:
        layout = Layout.of(x0)
        n, dtype = layout.size, layout.dtype
        jacobian = jnp.zeros((n, n), dtype) if self.updates_jacobian else None
        return ResidualState(x0, jnp.zeros((), dtype), jnp.zeros(n, dtype), jnp.zeros(n, dtype), jacobian)

    def init(self, f: Callable[..., Any], x0: PyTree, args: Any = ()) -> ResidualState:
        """The state before the first `step`."""
        x0 = jax.tree.map(jnp.asarray, as_float_tree("x0", x0))
        self.is_matrix_free(1, Layout.of(x0).size)
        return self.first_state(x0)

    def step(
        self, f: Callable[..., Any], state: ResidualState, args: Any = (), *, has_aux: bool = False, bounds: Any = None
    ) -> tuple[ResidualState, ResidualStepInfo]:
        """One whole iteration on the residuals `f(x, *args)`, with its retries. Pure, and differentiable."""
        if not isinstance(state, ResidualState):
            raise TypeError(f"state must come from init or step, but got {type(state).__name__}.")
        function = Residuals.of("f", f, state.x, args, has_aux, square=self.updates_jacobian)
        return _step(self, function, Box.of(bounds, state.x), state, current_schedule())

    def is_matrix_free(self, rows: int, columns: int) -> bool:
        require_settings(self)
        if self.matrix_free is None:
            return columns > _DENSE_COLUMNS or rows * columns > _DENSE_ENTRIES
        if not self.matrix_free and columns > _MAX_DENSE_COLUMNS:
            raise ValueError(
                f"{type(self).__name__} forms a Jacobian for at most {_MAX_DENSE_COLUMNS} variables, but x0 has "
                f"{columns}. The default solver needs no matrix, and nor does fixed_point."
            )
        return self.matrix_free


@pytree
@dataclasses.dataclass(frozen=True)
class LevenbergMarquardt(ResidualSolver):
    """Gauss-Newton steps, damped towards the gradient as far as the model proves poor:

        (J'J + damping D^2) step = -J'r.

    D holds the recent norms of J's columns, so the path does not depend on the variables' units. Where J is badly
    conditioned, the step is found by QR.

    Args:
        damping: Where damping begins, once an undamped step has fallen short of its prediction.
        matrix_free: Find steps by CG from products with J. By default beyond 1,000 variables or 134M entries.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> print(f"{jl.least_squares(lambda x: jnp.log(x) + 3, 1.0, jl.LevenbergMarquardt()).x:.5f}")
        0.04979

    Reference:
        Madsen, Nielsen and Tingleff (2004), Methods for non-linear least squares problems.
    """

    damping: Any = 1e-2
    matrix_free: bool | None = static(None)

    def __post_init__(self) -> None:
        require_range("damping", self.damping)
        require_choice("matrix_free", self.matrix_free, (None, True, False))

    def least_quality(self, caution: Array) -> Array:
        return pick(caution == 0, _BOLD, super().least_quality(caution))

    def shortening(self, caution: Array) -> tuple[Array | None, Array]:
        return caution, jnp.ones_like(caution)

    def after_success(self, caution: Array, quality: Array, onward: Array) -> Array:
        # The better the model, the faster the damping may go.
        factor = jnp.maximum(1 - (2 * quality - 1) ** 3, jnp.clip(6 * jnp.abs(1 - quality), 0.01, 1 / 3))
        # Along a curved valley each step lands off the floor and the next makes up for it, so a poor quality is no
        # reason to slow down. The steps may grow as fast as their gain pays for landing further off.
        factor = pick(onward, jnp.minimum(factor, 1 - jnp.minimum(quality, 1) / 6), factor)
        return pick(caution == 0, 0, jnp.maximum(caution * factor, epsilon(caution.dtype) ** 2))

    def after_failure(self, caution: Array, failures: Array) -> Array:
        first = jnp.asarray(self.damping, caution.dtype) + epsilon(caution.dtype) ** 2
        return pick(caution == 0, first, caution * (2 + failures * (failures + 1)))


@pytree
@dataclasses.dataclass(frozen=True)
class GaussNewton(ResidualSolver):
    """The step that minimizes `|r + J step|`, shortened until it lowers the value.

    It is the faster from a good start, and can stall where J is nearly singular.

    Args:
        matrix_free: As in `LevenbergMarquardt`.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> print(jl.least_squares(lambda x: x - jnp.array([1, 2, 6]), 0.0, jl.GaussNewton()).x.round(4))
        3.0
    """

    matrix_free: bool | None = static(None)

    def __post_init__(self) -> None:
        require_choice("matrix_free", self.matrix_free, (None, True, False))

    def shortening(self, caution: Array) -> tuple[Array | None, Array]:
        return None, 1 / (1 + caution)

    def after_success(self, caution: Array, quality: Array, onward: Array) -> Array:
        return pick(quality < 0.25, 2 * caution + 1, jnp.floor(caution / 4))

    def after_failure(self, caution: Array, failures: Array) -> Array:
        return (1 + caution) * (2 + failures * failures // 4) - 1


class _Guarded(ResidualSolver):
    """Newton's step is shortened, which keeps to its direction however badly J is conditioned. If that fails, as it
    does near a singular J, the step is damped.
    """

    def shortening(self, caution: Array) -> tuple[Array | None, Array]:
        damped = caution > _SHORTEST
        return pick(damped, caution * (_LEAST_DAMPING / _SHORTEST), 0), pick(damped, 1, 1 / (1 + caution))

    def after_success(self, caution: Array, quality: Array, onward: Array) -> Array:
        if self.takes_any:
            return jnp.zeros_like(caution)
        damped = LevenbergMarquardt().after_success(caution, quality, onward)
        return pick(
            caution > _SHORTEST,
            pick(damped > _SHORTEST, damped, 0),
            GaussNewton().after_success(caution, quality, onward),
        )

    def after_failure(self, caution: Array, failures: Array) -> Array:
        return GaussNewton().after_failure(caution, failures)


@pytree
@dataclasses.dataclass(frozen=True)
class GuardedNewton(_Guarded):
    """What `Newton` means to `root`."""

    takes_any: bool = static(False)
    matrix_free = None


@pytree
@dataclasses.dataclass(frozen=True)
class Broyden(_Guarded):
    """Newton's method for a root, with the Jacobian updated from each step s and the change y of the residuals:

        J <- J + (y - J s) s' / s's.

    The true Jacobian is formed only at the start, when a step fails, and to test the answer. That pays where it costs
    much more than its factorization. It takes up to 10,000 variables.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> print(f"{jl.root(lambda x: jnp.cos(x) - x, 0.0, jl.Broyden()).x:.4f}")
        0.7391

    Reference:
        Broyden (1965), A class of methods for solving nonlinear simultaneous equations.
    """

    matrix_free = False
    updates_jacobian = True


@functools.partial(jit_by_type, static_argnums=4)
def _step(
    solver: ResidualSolver, function: Residuals, box: Box | None, state: ResidualState, schedule: Schedule
) -> Any:
    return take_step(solver, function.within(box), state, schedule)
