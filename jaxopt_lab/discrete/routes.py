"""`jl.dp.shortest_paths`: the Bellman-Ford recursion."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import UNCHECKED, epsilon, pick, pytree, select
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.entries import is_sparse, read_entries
from jaxopt_lab.core.implicit import failing_loudly
from jaxopt_lab.core.inputs import is_traced
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.discrete import bellman
from jaxopt_lab.discrete.horizon import read_state


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class RouteResult(Result):
    """A `Result` whose `x` holds the distance to each node, and whose `value` is the greatest finite one.

    Attributes:
        predecessors: The node before each on a shortest path, or -1 for the source and for nodes out of reach.
    """

    predecessors: Any = None

    def path(self, target: int) -> list[int]:
        """The nodes from the source to `target`, or none if it is out of reach. It needs one concrete result."""
        before = np.asarray(self.check().predecessors)
        if before.ndim != 1:
            raise ValueError("path needs one result, not a batch.")
        nodes = [int(read_state("target", target, len(before)))]
        while before[nodes[-1]] >= 0:
            nodes.append(int(before[nodes[-1]]))
        return nodes[::-1] if np.isfinite(self.x[target]) else []


def shortest_paths(lengths: Any, source: Any = 0) -> RouteResult:
    """The shortest paths from `source` to every node of a directed graph. For all pairs, `jax.vmap` over `source`.

    Args:
        lengths: A square matrix with the length of the edge from row to column, which may be zero or negative.
            Where there is no edge, a dense matrix has infinity and a sparse one no entry.
        source: The index of a node.

    Returns:
        The distances in `x`, `predecessors`, and `path(target)`. A cycle of negative length within reach gives
        `UNBOUNDED`.

    Examples:
        >>> from math import inf
        >>> import jaxopt_lab as jl
        >>> result = jl.dp.shortest_paths([[0, 4, 1], [inf, 0, inf], [inf, 2, 0]])
        >>> print(result.x, result.path(1))
        [0. 3. 1.] [0, 2, 1]
    """
    ends = None
    if is_sparse(lengths):
        if hasattr(lengths, "tocsr"):
            lengths = lengths.tocsr(copy=True)
            lengths.sum_duplicates()
        tails, heads, values, shape, real = read_entries("lengths", lengths)
        xp: Any = jnp if is_traced(values) else np
        # One more edge, which leads nowhere, keeps the list from being empty.
        ends = tuple(xp.append(nodes, 0).astype(np.int32) for nodes in (tails, heads))
        lengths = xp.pad(xp.where(real, values, np.inf), (0, 1), constant_values=np.inf)
    lengths = bellman.read_costs("lengths", lengths, False)
    shape = shape if ends else lengths.shape
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(f"lengths must be a square matrix, but has shape {shape}.")
    return _solve(lengths, ends, read_state("source", source, shape[0]), int(shape[0]))


@functools.partial(jit_by_type, static_argnums=3)
def _solve(lengths: Array, ends: tuple[Array, Array] | None, source: Array, n: int) -> RouteResult:
    nodes, eps, fixed = jnp.arange(n, dtype=np.int32), epsilon(lengths.dtype), lax.stop_gradient(lengths)

    def improved(known: tuple[Array, Array], offers: Array, through: Array) -> tuple[Array, Array]:
        """The distances, and the edge into each node: its tail if the graph is dense, and its index if sparse."""
        distances = known[0]
        # A cycle of length zero may seem to gain by rounding, if it has a negative edge.
        margin = 4 * eps * (pick(distances < jnp.inf, jnp.abs(distances), 0) * (dip > 0) + dip)
        return select(offers < distances - margin, (offers, through), known)

    def sweep(known: tuple[Array, Array]) -> tuple[Array, Array]:
        if ends is None:
            return lax.fori_loop(
                np.int32(0), np.int32(n), lambda tail, now: improved(now, now[0][tail] + fixed[tail], tail), known
            )
        tails, heads = ends
        offers = known[0].at[tails].get(**UNCHECKED) + fixed
        least = jnp.full_like(known[0], jnp.inf).at[heads].min(offers, **UNCHECKED)
        edges = pick(offers == least.at[heads].get(**UNCHECKED), jnp.arange(len(tails), dtype=np.int32), -1)
        return improved(known, least, jnp.full_like(nodes, -1).at[heads].max(edges, **UNCHECKED))

    def relax(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        distances, edges = sweep(carry[:2])
        return distances, edges, carry[2] + 1, jnp.any(distances < carry[0])

    dip = jnp.maximum(-jnp.min(fixed), 0)
    first = (
        pick(nodes == source, jnp.zeros((), fixed.dtype), jnp.inf),
        jnp.full_like(nodes, -1),
        jnp.int32(0),
        jnp.array(True),
    )
    distances, edges, rounds, changing = lax.while_loop(lambda carry: carry[3] & (carry[2] < n), relax, first)
    before = pick(edges < 0, -1, edges if ends is None else ends[0][edges])

    # The same sums once more along the tree, in a form that has derivatives.
    sums, above = (
        pick(edges < 0, 0, lengths[edges, nodes] if ends is None else lengths[edges]),
        pick(edges < 0, nodes, before),
    )
    for _ in range(n.bit_length()):
        sums, above = sums + sums[above], above[above]
    distances += sums - lax.stop_gradient(sums)
    broken = ~jnp.all(fixed > -jnp.inf) | (source < 0) | (source >= n)
    cyclic = changing | jnp.any(edges[above] >= 0)
    distances = failing_loudly(distances, ~(broken | cyclic), lengths)
    farthest = jnp.max(pick(distances < jnp.inf, distances, -jnp.inf))
    fields = bellman.exact(farthest, rounds, (broken, Status.NONFINITE), (cyclic, Status.UNBOUNDED))
    return RouteResult(distances, **fields, predecessors=before)
