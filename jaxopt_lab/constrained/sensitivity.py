"""The derivatives of a constrained solution, from the KKT equations of its face."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.constrained.faces import Face
from jaxopt_lab.constrained.newton import FIRST_CAUTION
from jaxopt_lab.constrained.program import Program
from jaxopt_lab.constrained.scaling import Scales
from jaxopt_lab.core.arrays import epsilon, largest, pick, ratio
from jaxopt_lab.core.implicit import constant
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.staging import byte_size
from jaxopt_lab.core.tiles import run_tiled, tile_size


def face_of(program: Program, x: Array, y: Array, reduced_costs: Array) -> Face:
    """A fixed variable follows the bound that it presses against."""
    lower, upper = program.limits
    at_lower = (x <= lower) & ((x < upper) | (reduced_costs >= 0))
    return Face(program.is_equality | (y > 0), at_lower, (x >= upper) & ~at_lower)


def conditions(face: Face, unknowns: Array, excess: Array, reduced_costs: Array) -> Array:
    """What is zero at a solution (x, y), with a symmetric Jacobian."""
    return pick(jnp.concatenate([~face.held, face.rows]), jnp.concatenate([reduced_costs, excess]), unknowns)


def bound_multipliers(face: Face, reduced_costs: Array) -> tuple[Array, Array]:
    return pick(face.at_lower & (reduced_costs > 0), reduced_costs, 0), pick(
        face.at_upper & (reduced_costs < 0), -reduced_costs, 0
    )


def solve_on_face(assemble: Any, source: Any, face: Face, scales: Scales, rhs: Array, schedule: Schedule) -> Any:
    """Solve with the Jacobian of `conditions` for the program `assemble(source)`, and say whether that succeeded."""
    operands = constant((source, face, scales, rhs))
    solve = functools.partial(_solve, assemble, schedule)
    return run_tiled(solve, operands, program_tile(source, len(rhs), schedule), schedule)


def program_tile(source: Any, size: int, schedule: Schedule) -> int:
    """How many programs to solve together. `size` bounds the matrices to factor."""
    alone = schedule.serial_library_calls and size > schedule.max_array_factor_size
    return 1 if alone else tile_size(8 * byte_size(source), schedule)


def _solve(assemble: Any, schedule: Schedule, operands: Any) -> tuple[Array, Array]:
    source, face, scales, rhs = operands
    program, n, eps = scales.apply(assemble(source)), len(scales.columns), epsilon(rhs.dtype)
    coupled = jnp.concatenate([~face.held, face.rows])
    target = pick(coupled, rhs, 0) * jnp.concatenate([scales.objective * scales.columns, scales.rows])
    size = largest(target)
    target = ratio(target, size)
    u, w, error = face.solve(program, target[:n], target[n:], eps**0.8, FIRST_CAUTION, schedule)
    solution = size * jnp.concatenate([u * scales.columns, w * scales.rows / scales.objective])
    return pick(coupled, solution, rhs), error <= eps ** (1 / 3)
