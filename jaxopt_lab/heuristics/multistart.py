"""Many local solves at once, and the best of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core.arrays import PyTree, epsilon, pick, pytree, static
from jaxopt_lab.core.implicit import constant
from jaxopt_lab.core.inputs import as_float_tree, require_count
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.heuristics import draws
from jaxopt_lab.heuristics.heuristic import Heuristic
from jaxopt_lab.heuristics.permutations import shuffled
from jaxopt_lab.heuristics.pool import least
from jaxopt_lab.heuristics.region import Region
from jaxopt_lab.smooth.bounds import Box


@pytree
@dataclasses.dataclass(frozen=True)
class MultiStart:
    """Runs a local solver from many starts as one batch, in `minimize`, `maximize` or `least_squares`.

    The result is that of the best run, with its status and derivatives, except that `num_evals` counts all runs.

    Args:
        solver: Any that the call accepts, and by default its own choice.
        starts: How many. One is `x0`, and the others form a Latin hypercube within the bounds. A variable with no
            finite range starts within twice its size of `x0`, or within 2.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxopt_lab as jl
        >>> f = lambda x: x**2 / 20 - jnp.cos(x - 1)
        >>> best = jl.minimize(f, 25.0, jl.MultiStart(jl.BFGS()), bounds=(-30, 30), key=jax.random.key(0))
        >>> print(f"{best.x:.3f}", best.success)
        0.909 True
    """

    solver: Any = None
    starts: int = static(32)

    def __post_init__(self) -> None:
        require_count("starts", self.starts, 1)
        if isinstance(self.solver, Heuristic | MultiStart | int):
            raise TypeError(
                f"MultiStart takes a local solver first, but got {self.solver!r}. Heuristics restart alone."
            )

    def best(
        self, solve: Callable[..., Any], x0: PyTree, bounds: Any, key: Any, state: Any, sign: int, constrained: bool
    ) -> Any:
        """The best result of `solve(start, solver, state=state)`. A state is that of one run, which goes on alone."""
        if state is not None:
            return solve(x0, self.solver, state=state)
        x0 = as_float_tree("x0", x0)
        starts, region = _starts(x0, Box.of(bounds, x0), draws.words_of(key), self.starts)
        return _chosen(jax.vmap(lambda start: solve(start, self.solver, state=None))(starts), region, sign, constrained)


@functools.partial(jax.jit, static_argnums=3)
def _starts(x0: PyTree, box: Box | None, words: Array, count: int) -> tuple[PyTree, Region]:
    region = Region.around(*constant((x0, box)))
    for_strata, for_offsets = draws.split(draws.as_key(words), 2)
    strata = jax.vmap(lambda key: shuffled(key, count - 1), out_axes=1)(draws.split(for_strata, region.size))
    shares = (strata + draws.uniform(for_offsets, strata.shape)) / max(count - 1, 1)
    starts = jnp.concatenate([region.encode(x0)[None], region.corner + region.width * shares])
    return jax.vmap(region.decode)(starts), region


@functools.partial(jax.jit, static_argnums=(2, 3))
def _chosen(results: Result, region: Region, sign: int, constrained: bool) -> Result:
    values, points = constant((sign * results.value, jax.vmap(region.encode)(results.x)))
    values = pick(jnp.isnan(values), np.inf, values)
    lowest, margin = least(values), epsilon(values.dtype) ** 0.5
    # A failed run wins only by finding a lower valley, and never by breaking a constraint.
    tied = values - values[lowest] <= margin * jnp.abs(values[lowest])
    tied |= jax.vmap(region.distance, (0, None))(points, points[lowest]) <= margin
    preferred = (results.success & (tied | constrained)) | (results.status == Status.UNBOUNDED)
    choice = pick(jnp.any(preferred), least(pick(preferred, values, np.inf)), lowest)
    best = jax.tree.map(lambda leaf: leaf[choice], results)
    return dataclasses.replace(best, num_evals=jnp.sum(results.num_evals, dtype=np.int32))
