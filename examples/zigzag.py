"""Steepest descent zigzags on a system of two equations, which conjugate gradients solve in two steps."""

import sys

import numpy as np

import jaxopt_lab as jl

A, b, start = np.array([[2.0, 1], [1, 9]]), np.array([3.0, 10]), np.array([-7.0, 3.2])
steepest, conjugate = (
    solve(A, b, x0=start, tol=1e-3, max_steps=100, history="x").check() for solve in (jl.steepest_descent, jl.cg)
)
runs = {
    f"steepest descent: {steepest.num_steps} steps": steepest,
    f"conjugate gradients: {conjugate.num_steps} steps": conjugate,
}
print(", ".join(runs))

residuals = b - np.asarray(steepest.history.x[: steepest.num_steps + 1]) @ A
units = residuals / np.linalg.norm(residuals, axis=1, keepdims=True)
print(f"Largest cosine between successive residuals: {np.abs(np.sum(units[1:] * units[:-1], axis=1)).max():.0e}")

axes = jl.plot.paths(lambda x: x @ A @ x / 2 - b @ x, runs, limits=((-8, 4), (-1.5, 4)))
# Only equal scales show the right angles.
axes.set(aspect="equal")
axes.figure.set_size_inches(8, 4)
axes.figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "zigzag.png", dpi=100)
