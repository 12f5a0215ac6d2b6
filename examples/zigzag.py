"""Steepest descent zigzags on a system of two equations, which conjugate gradients solve in two steps."""

import sys

import numpy as np
from matplotlib.figure import Figure

import jaxopt_lab as jl

A, b, start = np.array([[2.0, 1], [1, 9]]), np.array([3.0, 10]), np.array([-7.0, 3.2])


def path_of(solve):
    result = solve(A, b, x0=start, tol=1e-3, max_steps=100, history="x").check()
    return np.asarray(result.history.x[: result.num_steps + 1])


paths = {"steepest descent": path_of(jl.steepest_descent), "conjugate gradients": path_of(jl.cg)}
residuals = b - paths["steepest descent"] @ A
units = residuals / np.linalg.norm(residuals, axis=1, keepdims=True)
print(", ".join(f"{name}: {len(path) - 1} steps" for name, path in paths.items()))
print(f"Largest cosine between successive residuals: {np.abs(np.sum(units[1:] * units[:-1], axis=1)).max():.0e}")

figure = Figure(figsize=(8, 4.2), layout="constrained")
axes = figure.subplots()
grid = np.stack(np.meshgrid(np.linspace(-8, 4, 200), np.linspace(-1.5, 4, 200)), axis=-1)
heights = np.sqrt(np.sum((grid - 1) @ A * (grid - 1), axis=-1))
axes.contour(grid[..., 0], grid[..., 1], heights, 14, colors="0.8", linewidths=0.8)
for name, path in paths.items():
    axes.plot(*path.T, "o-", markersize=3, label=f"{name}, {len(path) - 1} steps")
# Only equal scales show the right angles.
axes.set(aspect="equal")
axes.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "zigzag.png", dpi=100)
