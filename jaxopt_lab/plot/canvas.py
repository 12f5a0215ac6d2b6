"""What all the pictures share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('jl.plot needs Matplotlib, from the extra "plot": pip install "jaxopt_lab[plot]".') from error
    return pyplot.subplots(layout="constrained")[1]


def values_at(function: Callable[[Array], Any], points: Any) -> np.ndarray:
    """`function` of each point. One at a time, since a single call may already read a whole data set."""
    return np.asarray(jax.jit(lambda points: jax.lax.map(function, points))(jnp.asarray(points)), float)


def read_interval(name: str, interval: Any) -> tuple[float, float]:
    ends = np.asarray(interval, float)
    if ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"{name} must be a finite pair (low, high) with low < high, but got {interval}.")
    return ends[0], ends[1]
