"""Smooth one-to-one maps from free vectors onto constrained sets. Leading axes are batch axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.inputs import as_float, known_nonfinite
from jaxopt_lab.core.precision import matmul


def to_simplex(z: Any) -> Array:
    """k positive numbers that sum to 1, from k - 1 free ones: the softmax of z with a zero appended.

    Examples:
        >>> import jaxopt_lab as jl
        >>> print(jl.to_simplex(jl.from_simplex([0.2, 0.3, 0.5])).round(3))
        [0.2 0.3 0.5]
    """
    z = _with_axes("z", z, 1)
    return jax.nn.softmax(jnp.concatenate([z, jnp.zeros((*z.shape[:-1], 1), z.dtype)], axis=-1))


def from_simplex(p: Any) -> Array:
    """The inverse of `to_simplex`. Only the proportions of `p` matter."""
    logs = jnp.log(_with_axes("p", p, 1))
    if known_nonfinite(logs):
        raise ValueError("p must be positive and finite. The simplex's boundary has no finite coordinates.")
    return logs[..., :-1] - logs[..., -1:]


def to_positive_definite(z: Any) -> Array:
    """An n by n positive definite matrix, from n (n + 1) / 2 free numbers. Zeros give the identity.

    The matrix is `(D L)(D L)'`. The first n numbers are the logarithms of the diagonal matrix D, and the rest fill
    the unit lower triangle L by rows. So a change of units only shifts the first n.

    Examples:
        >>> import jaxopt_lab as jl
        >>> print(jl.to_positive_definite(jl.from_positive_definite([[4, 1], [1, 2]])).round(3))
        [[4. 1.]
         [1. 2.]]
    """
    z = _with_axes("z", z, 1)
    n = math.isqrt(2 * z.shape[-1])
    if z.shape[-1] != n * (n + 1) // 2:
        raise ValueError(f"z must have n (n + 1) / 2 entries on its last axis, but has {z.shape[-1]}.")
    identity = jnp.broadcast_to(jnp.eye(n, dtype=z.dtype), (*z.shape[:-1], n, n))
    root = jnp.exp(z[..., :n, None]) * identity.at[(..., *np.tril_indices(n, -1))].set(z[..., n:])
    return matmul(root, root.mT)


def from_positive_definite(matrix: Any) -> Array:
    """The inverse of `to_positive_definite`, for the symmetric part of `matrix`."""
    matrix = _with_axes("matrix", matrix, 2)
    if matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"matrix must be square, but has shape {matrix.shape}.")
    root = jnp.linalg.cholesky(matrix)
    if known_nonfinite(root):
        raise ValueError("matrix must be positive definite.")
    scale = jnp.diagonal(root, axis1=-2, axis2=-1)
    lower = (root / scale[..., None])[(..., *np.tril_indices(matrix.shape[-1], -1))]
    return jnp.concatenate([jnp.log(scale), lower], axis=-1)


def _with_axes(name: str, value: Any, count: int) -> Array:
    array = as_float(name, value)
    if array.ndim < count or array.dtype.kind == "c":
        raise ValueError(f"{name} must be real with {count} or more axes, but is {array.dtype}{list(array.shape)}.")
    return jnp.asarray(array)
