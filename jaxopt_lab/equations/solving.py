"""What `least_squares` and `root` share between their arguments and the loop."""

import dataclasses
from typing import Any

from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.implicit import constant
from jaxopt_lab.core.inputs import restored
from jaxopt_lab.core.loop import Controls
from jaxopt_lab.core.result import Result, unflattened
from jaxopt_lab.core.tiles import run_tiled, tile_size
from jaxopt_lab.equations.iteration import iterate
from jaxopt_lab.equations.residuals import Residuals
from jaxopt_lab.equations.solvers import ResidualSolver
from jaxopt_lab.smooth import optimality
from jaxopt_lab.smooth.bounds import judged_within


def floor_tol(function: Residuals) -> float:
    """A root has no value to fall back on, so its floor is the lower."""
    return function.eps**0.5 if function.square else optimality.floor_tol(function.eps)


def controls_for(function: Residuals, tol: Any, *options: Any) -> Controls:
    defaults = optimality.default_tol(function.eps), floor_tol(function)
    return optimality.controls(function.layout.dtype, defaults, tol, None, *options)


def is_tiny(function: Residuals, controls: Controls) -> bool:
    """A Jacobian takes an evaluation for each variable."""
    return controls.schedule.is_tiny(function.layout.size * function.function.program.work)


def tile_for(function: Residuals, matrix_free: bool, controls: Controls) -> int:
    n = function.layout.size
    column = function.function.program.temporary_bytes + (function.rows + n) * function.layout.dtype.itemsize
    return tile_size(column * (8 if matrix_free else 2 * n + 2), controls.schedule)


def solve_flat(solver: ResidualSolver, function: Residuals, x0: PyTree, state: Any, controls: Controls) -> Result:
    """A result on flat vectors, with no derivatives."""
    layout, box = function.layout, function.box
    start = solver.first_state(x0)
    if state is not None:
        start = restored(state, start)
    x = layout.flatten(start.x)
    problem = constant((solver, function, start._replace(x=box.enter(x) if box else x), controls))
    tile = tile_for(function, solver.is_matrix_free(function.rows, layout.size), controls)
    return judged_within(box, run_tiled(lambda problem: iterate(*problem), problem, tile, controls.schedule))


def in_structure(result: Result, function: Residuals) -> Result:
    layout = function.layout
    state = result.state._replace(x=layout.unflatten(result.state.x))
    return dataclasses.replace(
        result, x=layout.unflatten(result.x), history=unflattened(result.history, layout), state=state
    )
