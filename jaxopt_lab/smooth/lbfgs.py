"""The limited-memory BFGS method."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lab.core.arrays import largest, pick, pytree, ratio, static
from jaxopt_lab.core.inputs import require_count
from jaxopt_lab.core.precision import einsum
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.searching import LineSearchSolver, Move, Proposal, first_scale

_LONG = 1024


class LBFGSMemory(NamedTuple):
    """The latest pairs (s, y) in a ring, each scaled so that `s'y = 1`."""

    steps: Array
    changes: Array
    # The inverse of the matrix of `s_i'y_j` for pairs i no later than j. Unused slots have zero rows and columns.
    coupling: Array
    diagonal: Array  # of the inverse Hessian that the pairs correct, or zeros at the start
    slot: Array  # where the next pair goes


@pytree
@dataclasses.dataclass(frozen=True)
class LBFGS(LineSearchSolver):
    """BFGS from the last few steps only. Time and memory are linear in the number of variables.

    With the steps and gradient changes as the rows of S and Y, scaled so that `s'y = 1`, and R the upper
    triangle of `S Y'`, the direction is `-H g` for

        H = (I - S' R^-T Y) D (I - Y' R^-1 S) + S' R^-T R^-1 S.

    The diagonal D is learned too, so that variables may have very different units.

    Args:
        memory: How many steps to remember.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> print(jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), jnp.zeros(2), jl.LBFGS()).x.round(3))
        [2. 2.]

    Reference:
        Byrd, Nocedal and Schnabel (1994) for the matrix form; Gilbert and Lemaréchal (1989) for the diagonal.
    """

    memory: int = static(10)

    def __post_init__(self) -> None:
        require_count("memory", self.memory, 1)

    def blank_memory(self, x: Array) -> LBFGSMemory:
        pairs = jnp.zeros((self.memory, len(x)), x.dtype)
        coupling = jnp.zeros((self.memory, self.memory), x.dtype)
        return LBFGSMemory(pairs, pairs, coupling, jnp.zeros_like(x), jnp.int32(0))

    def direction(
        self, memory: LBFGSMemory, objective: Objective, point: Point, wanted: Array, schedule: Schedule
    ) -> Proposal:
        diagonal = pick(memory.diagonal[0] == 0, first_scale(point), memory.diagonal)
        return Proposal(-self.inverse_hessian(memory._replace(diagonal=diagonal), point.gradient))

    def inverse_hessian(self, memory: LBFGSMemory, vector: Array) -> Array:
        steps, changes, coupling, diagonal, _ = memory
        down = _apply(coupling, _apply(steps, vector))
        middle = diagonal * (vector - _combine(down, changes))
        up = _combine(down - _apply(changes, middle), coupling)
        return middle + _combine(up, steps)

    def learn(self, memory: LBFGSMemory, move: Move) -> LBFGSMemory:
        step, change, valid = move.curving_up()
        steps, changes, coupling, diagonal, slot = memory
        scale = lax.rsqrt(pick(valid, jnp.sum(step * change), 1))
        step, change = step * scale, change * scale
        here = (jnp.arange(self.memory) == slot) & valid
        # Dropping the oldest pair from a triangular inverse only removes its row and column.
        coupling = pick(here[:, None] | here, 0, coupling)
        steps, changes = (_with_row(rows, slot, row, valid) for rows, row in ((steps, step), (changes, change)))
        column = here - _apply(coupling, _apply(steps, change))
        return LBFGSMemory(
            steps,
            changes,
            pick(here, column[:, None], coupling),
            pick(valid, _learn_diagonal(diagonal, step, change), diagonal),
            pick(valid, (slot + 1) % self.memory, slot),
        )

    def restart(self, memory: LBFGSMemory, diagonal: Array, due: Array) -> LBFGSMemory:
        return memory._replace(coupling=pick(due, 0, memory.coupling), diagonal=pick(due, diagonal, memory.diagonal))


def _with_row(rows: Array, slot: Array, row: Array, valid: Array) -> Array:
    # Writing in place spares a pass over long rows. In a batch of short ones it would be a slow scatter.
    if len(row) > _LONG:
        row = pick(valid, row, lax.dynamic_index_in_dim(rows, slot, keepdims=False))
        return lax.dynamic_update_index_in_dim(rows, row, slot, 0)
    return pick(((jnp.arange(len(rows)) == slot) & valid)[:, None], row, rows)


def _apply(matrix: Array, vector: Array) -> Array:
    return einsum("ij,j->i", matrix, vector)


def _combine(weights: Array, rows: Array) -> Array:
    return einsum("i,ij->j", weights, rows)


def _learn_diagonal(diagonal: Array, step: Array, change: Array) -> Array:
    """Rescale to the latest curvature, then keep the diagonal of the BFGS update."""
    diagonal = pick(diagonal[0] == 0, ratio(largest(step), largest(change), 1), diagonal)
    seen = diagonal * change * change
    travelled = step / diagonal * step
    total = jnp.sum(seen)
    kept = 1 - ratio(travelled, jnp.sum(travelled))
    return ratio(diagonal, jnp.maximum(total * kept + seen, 1e-4 * total), 1)
