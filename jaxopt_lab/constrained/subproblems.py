"""The convex program whose solution is a step of SQP. Its variables are the step in units of `scale`, and a slack.

One shape serves for every kind of step, so that a compiled loop holds the interior-point method once.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.constrained import interior
from jaxopt_lab.constrained.certificates import is_convex
from jaxopt_lab.constrained.program import Program
from jaxopt_lab.core.arrays import epsilon, irregular, largest, pick, ratio
from jaxopt_lab.core.loop import Controls
from jaxopt_lab.core.precision import einsum, matmul
from jaxopt_lab.core.schedule import Schedule


class Curvature(NamedTuple):
    """A convex stand-in for a quadratic model, with the same Newton step on the active constraints."""

    P: Array
    q: Array
    suspect: Array  # a tangent along which the model does not rise, or zero


def convexified(program: Program, rows: Array, held: Array, schedule: Schedule) -> Curvature:
    """Split the Hessian between the tangents of the active `rows` and their normals, and flip what is negative."""
    H, eps, n = program.P, epsilon(program.q.dtype), len(program.q)
    normals = pick(rows[:, None] & ~held, program.A, 0)
    lengths = ratio(1, jnp.linalg.norm(normals, axis=1))
    normals *= lengths[:, None]
    squares, basis = jnp.linalg.eigh(einsum("ki,kj->ij", normals, normals) + jnp.diag(held.astype(H.dtype)))
    across = squares > 10 * n * eps
    turned = matmul(basis.T, matmul(H, basis))
    size = jnp.linalg.norm(ratio(H, jnp.max(jnp.abs(H)))) * jnp.max(jnp.abs(H))
    # An offset keeps the two blocks from sharing an eigenvalue, and so from mixing.
    offset = 3 * pick(size > 0, size, 1)
    values, vectors = jnp.linalg.eigh(pick(across == across[:, None], turned, 0) + jnp.diag(offset * across))
    tangent = values < offset / 2
    values, vectors = pick(tangent, values, values - offset), matmul(basis, vectors)
    flipped = matmul(vectors * jnp.abs(values), vectors.T)

    # What coupled the blocks moves to the slope, for the step that meets the active rows.
    to_rows = pick(across, ratio(matmul(matmul(program.b * lengths, normals), basis), squares), 0)
    coupling = matmul(basis, pick(across, 0, matmul(turned, to_rows)))
    flat = tangent & (values <= 100 * eps * size)
    mixed = matmul(vectors, pick(flat, matmul(2 + irregular((n,), H.dtype), vectors), 0))
    suspect = pick(values[0] < -(eps**0.5) * size, vectors[:, 0] * tangent[0], mixed)
    convex = is_convex(H, schedule)
    return Curvature(
        pick(convex, H, (flipped + flipped.T) / 2),
        program.q + pick(convex, 0, coupling),
        ratio(suspect, largest(suspect)),
    )


class Step(NamedTuple):
    move: Array
    y: Array
    slack: Array  # the largest linearized violation that is left
    value: Array  # of the convex model
    found: Array


def solve_step(program: Program, relaxed: Array, price: Any, controls: Controls) -> Step:
    """Solve `program` or, if `relaxed`, let every row miss by a common slack that costs `price`."""
    p, (m, n) = program.equalities, program.A.shape
    A, b = program.A, program.b
    strict = jnp.concatenate([pick(relaxed, 0, A[:p]), jnp.zeros((p, 1), A.dtype)], axis=1)
    sides = jnp.concatenate([-A[:p], A])
    sides = jnp.concatenate([sides, jnp.full((p + m, 1), -relaxed.astype(A.dtype))], axis=1)
    limits = pick(relaxed | (jnp.arange(p + m) >= 2 * p), jnp.concatenate([-b[:p], b]), jnp.inf)
    wide = dataclasses.replace(
        program,
        P=jnp.pad(program.P, (0, 1)),
        q=jnp.append(program.q, pick(relaxed, price, 0 * b[0])),
        A=jnp.concatenate([strict, sides]),
        b=jnp.concatenate([pick(relaxed, 0, b[:p]), limits]),
        lower=jnp.pad(program.lower, (0, 1)),
        upper=jnp.append(program.upper, pick(relaxed, 2 * largest(b), 0)),
    )
    result, y, *_ = interior.solve(
        wide, None, controls, convex=True, size=largest(program.upper - program.lower) + epsilon(b.dtype)
    )
    y = y[2 * p :] + jnp.pad(pick(relaxed, 0, y[:p]) - y[p : 2 * p], (0, m - p))
    return Step(result.x[:n], y, result.x[n], result.value, result.error < 1e-3)
