"""Programs with integer variables, as a task for branch and bound."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.constrained import certificates, interior, tightening
from jaxopt_lab.constrained.kkt import default_tol, floor_tol
from jaxopt_lab.constrained.newton import factored_size
from jaxopt_lab.constrained.program import Program
from jaxopt_lab.constrained.reading import Data
from jaxopt_lab.constrained.scaling import Scales
from jaxopt_lab.constrained.sensitivity import program_tile
from jaxopt_lab.core.arrays import epsilon, pick, ratio
from jaxopt_lab.core.inputs import as_array
from jaxopt_lab.core.loop import Controls, first_failure
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.result import Status
from jaxopt_lab.core.tiles import run_tiled
from jaxopt_lab.discrete.tree import Expansion, Limits, Task, TreeResult, require_concrete, search

# A batch of nodes holds about this many multiplications for each step of the interior-point method.
_BATCH_WORK, _MAX_BATCH = 2**25, 32


class Node(NamedTuple):
    lower: Any
    upper: Any
    # The branch that made it: its parent's relaxed value, and the variable with the signed distance that it moved.
    parent: Any
    variable: Any
    shift: Any


class _Problem(NamedTuple):
    program: Program
    whole: Any
    grain: Any  # every solution's value is a multiple of this, unless it is zero


class _Relaxed(NamedTuple):
    x: Array
    y: Array
    value: Array
    error: Array
    status: Array


def read_integrality(integrality: Any, n: int) -> np.ndarray:
    if integrality is None:
        return np.zeros(n, bool)
    require_concrete(integrality)
    flags = np.asarray(as_array("integrality", integrality))
    if flags.shape not in ((), (n,)) or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"integrality must be 0 or 1, once or for each of the {n} variables, but is {flags}.")
    return np.broadcast_to(flags == 1, n)


def solve_integer(data: Data, whole: np.ndarray, limits: Limits, state: Any) -> TreeResult:
    require_concrete(data)
    with jax.core.eval_context():
        program = jax.tree.map(np.asarray, _program(data))
    q, dtype = program.q, program.q.dtype
    lower, upper = (np.broadcast_to(limit, q.shape) for limit in program.limits)
    # A bound such as 0.3 / 0.1 means 3.
    give = 1 + 4 * epsilon(dtype) * np.sign([lower, upper])
    lower, upper = np.where(whole, np.ceil(lower / give[0]), lower), np.where(whole, np.floor(upper * give[1]), upper)
    root = Node(lower.astype(dtype), upper.astype(dtype), np.asarray(np.inf, dtype), np.int32(0), np.zeros((), dtype))
    batch_size = int(np.clip(_BATCH_WORK // (factored_size(program) * program.A.size + len(q) ** 2), 1, _MAX_BATCH))
    expand = functools.partial(_expand, interior.interior_controls(dtype))

    def solve(program: Program, state: Any) -> TreeResult:
        problem, costs = _Problem(program, whole, _grain(program, whole)), np.zeros((2, 2, len(q)), dtype)
        return search(Task(expand, problem, root, costs, np.full_like(q, np.nan), dtype, batch_size), limits, state)

    result = solve(program, state)
    if result.status != Status.UNBOUNDED:
        return result
    # The relaxation is unbounded. So is the program, if it has any solution at all.
    witness = solve(program.weighted(np.zeros((), dtype)), None)
    if not witness.success:
        return dataclasses.replace(result, status=witness.status, bound=pick(witness.bound > 0, jnp.inf, result.bound))
    return dataclasses.replace(result, x=witness.x, value=program.value(witness.x))


_program = jax.jit(Data.program)


def _grain(program: Program, whole: np.ndarray) -> np.ndarray:
    q = program.q
    exact = program.P is None and not q[~whole].any() and np.all((q == np.round(q)) & (np.abs(q) < 2**53))
    return np.asarray(np.gcd.reduce(q.astype(np.int64)) if exact else 0, q.dtype)


@jax.jit
def _expand(
    controls: Controls, problem: _Problem, nodes: Node, live: Array, best: Array, costs: Array
) -> tuple[Expansion, Array]:
    """`costs` holds the sums and the counts of the rises per unit, down and up, that branching has brought."""
    program, schedule, counted = problem.program, controls.schedule, jnp.arange(len(nodes.parent)) < live
    tile = program_tile(program, sum(program.A.shape), schedule)
    convex = program.P is None or certificates.is_convex(Scales.of(program).apply(program).P, schedule)

    def relax(node: Node, counts: Array) -> tuple[Array, Array, _Relaxed]:
        narrowed = tightening.by_rows(dataclasses.replace(program, lower=node.lower, upper=node.upper), problem.whole)
        limited = dataclasses.replace(controls, max_steps=pick(counts, controls.max_steps, 0))
        return narrowed.lower, narrowed.upper, run_tiled(_relaxation, (narrowed, limited), tile, schedule)

    lower, upper, relaxed = jax.vmap(relax)(nodes, counted)
    value, status = relaxed.value, relaxed.status
    rises = ratio(jnp.maximum(value - nodes.parent, 0), jnp.abs(nodes.shift))
    seen = counted & (status == Status.CONVERGED) & (jnp.abs(nodes.shift) > 1e-3)
    entries = jnp.stack([pick(seen, rises, 0), seen.astype(rises.dtype)])
    costs = costs.at[:, (nodes.shift > 0).astype(int), nodes.variable].add(entries)
    usual = ratio(jnp.sum(costs[0]), jnp.sum(costs[1]))
    usual = pick(usual > 0, usual, 1)
    rates = pick(costs[1] > 0, ratio(costs[0], costs[1]), usual) / usual

    found = jax.vmap(functools.partial(_split, problem, best, rates))(lower, upper, relaxed)
    failure = first_failure(
        (~jnp.asarray(convex), Status.INDEFINITE), (status[0] == Status.UNBOUNDED, Status.UNBOUNDED)
    )
    trusted = failure < 0
    found = found._replace(bound=pick(trusted, found.bound, jnp.nan), value=pick(trusted, found.value, jnp.inf))
    return found._replace(failure=failure), costs


def _relaxation(operands: tuple[Program, Controls]) -> _Relaxed:
    result, y, *_ = interior.solve(operands[0], None, operands[1], convex=True)
    return _Relaxed(result.x, y, result.value, result.error, result.status)


def _split(problem: _Problem, best: Array, rates: Array, lower: Array, upper: Array, found: _Relaxed) -> Expansion:
    """What a node's relaxation says: a bound, perhaps a solution, and two children."""
    program, whole, grain = dataclasses.replace(problem.program, lower=lower, upper=upper), *problem[1:]
    x, y, value, error, status = found
    solved, empty, eps = status == Status.CONVERGED, status == Status.INFEASIBLE, epsilon(x.dtype)
    reduced_costs = program.reduced_costs(x, y)
    terms = matmul(jnp.abs(x), jnp.abs(program.q) + jnp.abs(program.curvature(x)))
    # Any multipliers give a bound, if a weaker one, when the relaxation was not solved.
    corner = pick(reduced_costs == 0, x, pick(reduced_costs > 0, lower, upper))
    dual = value + matmul(y, pick(y != 0, matmul(program.A, x) - program.b, 0)) + matmul(reduced_costs, corner - x)
    relaxed = pick(solved, value, pick(jnp.isfinite(dual), dual, jnp.nan))
    doubt = pick(solved, 4 * (error + default_tol(eps)), floor_tol(eps)) * terms
    bound = pick(grain > 0, jnp.ceil(ratio(relaxed - doubt, grain)) * grain, relaxed)

    rounded = pick(whole, _rounded(program, x), x)
    rounded_value = pick(~empty & _is_feasible(program, whole, rounded, x, solved), program.value(rounded), jnp.inf)
    settled = rounded_value <= bound + default_tol(eps) * terms
    room = pick(solved, jnp.maximum(best - grain - value, 0) + doubt, jnp.inf)
    lower, upper = tightening.by_costs(program, whole, x, reduced_costs, room)

    below = jnp.clip(jnp.floor(x), lower, upper - 1)
    moves = jnp.stack([x - below, below + 1 - x])
    scores = jnp.prod(moves * (rates + 1e-3), axis=0)
    scores = pick(whole & (lower < upper), scores, -1)
    j = jnp.argmax(scores)
    chosen, upward = jnp.arange(len(x)) == j, (moves[1, j] < 0.7) | jnp.isinf(best)

    def child(up: Array) -> Node:
        limits = pick(chosen & up, below + 1, lower), pick(chosen & ~up, below, upper)
        return Node(*limits, pick(solved, value, jnp.inf), j.astype(np.int32), pick(up, moves[1, j], -moves[0, j]))

    exists = (scores[j] >= 0) & ~settled & ~empty
    # A leaf whose relaxation was not solved may hide a solution.
    bound = pick(empty, jnp.inf, pick(exists | settled | solved, bound, jnp.nan))
    return Expansion(
        bound, rounded, rounded_value, jax.vmap(child)(jnp.stack([upward, ~upward])), jnp.stack([exists] * 2)
    )


def _rounded(program: Program, x: Array) -> Array:
    """To the nearest integer or, if only one way can break no row, that way."""
    A, both = program.A, program.is_equality[:, None] & (program.A != 0)
    up_locked, down_locked = jnp.any((A > 0) | both, axis=0), jnp.any((A < 0) | both, axis=0)
    nearest = jnp.round(x)
    leaning = (up_locked != down_locked) & (jnp.abs(x - nearest) > epsilon(x.dtype) ** 0.5)
    rounded = pick(leaning, pick(up_locked, jnp.floor(x), jnp.ceil(x)), nearest)
    return pick(rounded == 0, 0, rounded)


def _is_feasible(program: Program, whole: Array, rounded: Array, x: Array, solved: Array) -> Array:
    """A row with continuous variables may miss by as much as it does in the relaxation's solution `x`."""

    def misses(point: Array) -> Array:
        excess = matmul(program.A, point) - program.b
        return pick(program.is_equality, jnp.abs(excess), jnp.maximum(excess, 0))

    sizes = jnp.abs(program.A)
    rounding = 8 * epsilon(x.dtype) * (matmul(sizes, jnp.abs(rounded)) + jnp.abs(program.b))
    mixed = matmul(sizes, (~whole).astype(x.dtype)) > 0
    return jnp.all(misses(rounded) <= rounding + pick(solved & mixed, misses(x), 0))
