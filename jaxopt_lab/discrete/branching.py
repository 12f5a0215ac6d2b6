"""`jl.branch_and_bound`: tree search with the user's own functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lab.core.arrays import PyTree, cast_like
from jaxopt_lab.core.inputs import (
    as_args,
    as_array,
    is_number_list,
    require_count,
    require_function,
    require_same_shapes,
)
from jaxopt_lab.core.staging import Staged, stage
from jaxopt_lab.discrete.tree import Expansion, Limits, Task, TreeResult, TreeState, require_concrete, search


def branch_and_bound(
    bound: Callable[..., Any],
    branch: Callable[..., Any],
    root: PyTree,
    *,
    args: Any = (),
    batch_size: int = 256,
    time_limit: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: TreeState | None = None,
) -> TreeResult:
    """Minimize over a tree of subproblems. The host drives the search, so it cannot run under `jit` or `vmap`.

    Args:
        bound: `bound(node, *args)` returns `(lower, x, value)`. No solution in the node has a value below `lower`,
            which is infinite for an empty node and NaN if unknown. `value` is the objective at `x` if that is a
            solution, and otherwise infinite.
        branch: `branch(node, x, *args)` returns `(children, exists)`: nodes stacked along a first axis, the most
            promising first, and a mask over them. Together they must hold every solution in the node that beats `x`.
        root: The node that holds every solution: any pytree of arrays.
        args: Further arguments of both functions.
        batch_size: The nodes that are evaluated together, by `jax.vmap`.
        time_limit: In seconds.
        tol: The bound on `error`, which is `gap / |value|`. By default 2e-6 in float32 and 1e-9 in float64.
        max_steps: The limit on nodes, by default a million.
        history: True records `value` and `error` before each batch and at the end, and "x" the best solutions too.
        progress: Show a progress bar.
        state: The `state` of an earlier result, to go on with its tree.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> def bound(node):  # of (n - 41.7)^2, over the integers from node[0] to node[1]
        ...     n = jnp.round(node.mean())
        ...     return (jnp.clip(41.7, *node) - 41.7) ** 2, n, (n - 41.7) ** 2
        >>> def branch(node, n):
        ...     halves = jnp.array([[node[0], n - 1], [n + 1, node[1]]])
        ...     return halves, halves[:, 0] <= halves[:, 1]
        >>> result = jl.branch_and_bound(bound, branch, [0.0, 1000.0])
        >>> print(result.x, result.gap, result.success)
        42.0 0.0 True
    """
    require_function("bound", bound)
    require_function("branch", branch)
    require_count("batch_size", batch_size, 1)
    require_concrete(root)
    limits = Limits.of(tol, max_steps, time_limit, history, progress)
    root = jax.tree.map(_as_leaf, root, is_leaf=is_number_list)
    expand = stage(_expand_one, root, (bound, branch, as_args(args)))
    shapes = expand.program.output
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes.x)
    return search(Task(_expand, expand, root, None, blank, shapes.value.dtype, batch_size), limits, state)


def _as_leaf(value: Any) -> np.ndarray:
    array = np.asarray(as_array("root", value))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _expand_one(node: PyTree, bound: Callable[..., Any], branch: Callable[..., Any], args: Any) -> Expansion:
    found = bound(node, *args)
    if not isinstance(found, tuple | list) or len(found) != 3 or np.shape(found[0]) or np.shape(found[2]):
        raise TypeError("bound must return (lower, x, value), where lower and value are scalars.")
    lower, x, value = found
    split = branch(node, x, *args)
    if not isinstance(split, tuple | list) or len(split) != 2 or jnp.asarray(split[1]).ndim != 1:
        raise TypeError("branch must return (children, exists), where exists is a vector.")
    children, exists = split[0], jnp.asarray(split[1], bool)
    stack = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(exists), *leaf.shape)), node)
    require_same_shapes("The children from branch", children, "one root for each entry of exists", stack)
    for child, leaf in zip(*map(jax.tree.leaves, (children, node))):
        if jnp.issubdtype(child.dtype, jnp.inexact) and not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(f"branch returns {child.dtype} where root holds {leaf.dtype}. Give both one dtype.")
    dtype = jnp.result_type(lower, value, 1.0)
    lower, value = jnp.asarray(lower, dtype), jnp.asarray(value, dtype)
    return Expansion(lower, x, value, cast_like(children, node), exists)


@jax.jit
def _expand(expand: Staged, nodes: PyTree, *_: Any) -> tuple[Expansion, None]:
    return jax.vmap(expand)(nodes), None
