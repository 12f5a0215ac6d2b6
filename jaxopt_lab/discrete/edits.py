"""`jl.dp.edit_distance`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import pick
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.inputs import as_array, as_float, is_traced
from jaxopt_lab.core.loop import non_negative
from jaxopt_lab.core.paths import walk
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.discrete import bellman

_PAIR, _DELETE, _INSERT, _STOP = range(4)


def edit_distance(
    source: Any, target: Any, *, insert: Any = 1, delete: Any = 1, substitute: Any = 1, lengths: Any = None
) -> Result:
    """The least cost of the insertions, deletions and substitutions that turn `source` into `target`.

    Args:
        source, target: Strings, lists of words, or vectors of numbers.
        insert, delete, substitute: The cost of each edit.
        lengths: A pair of integers, if the sequences are padded, as in a batch.

    Returns:
        The distance in `value`, and in `x` an alignment: for each entry of `source`, the index of the entry of
        `target` that it becomes, or -1 if it is deleted.

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.dp.edit_distance("kitten", "sitting")
        >>> print(result.value, result.x)
        3.0 [0 1 2 3 4 5]
    """
    source, target = _as_codes(source, target)
    sizes = len(source), len(target)
    if (sum(sizes) + 1) * (sizes[0] + 1) > bellman.MAX_TABLE:
        raise ValueError(
            f"len(source) times the sum of the lengths may be up to {bellman.MAX_TABLE}. They are {sizes}."
        )
    lengths = as_array("lengths", sizes if lengths is None else lengths)
    if lengths.shape != (2,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must be a pair of integers, but got {lengths!r}.")
    if not is_traced(lengths) and not np.all((np.asarray(lengths) >= 0) & (np.asarray(lengths) <= sizes)):
        raise ValueError(f"lengths must lie between 0 and {sizes}, but got {lengths}.")
    named = {"substitute": substitute, "delete": delete, "insert": insert}
    prices = [as_float(name, non_negative(name, price)) for name, price in named.items()]
    # Sequences of about one length share a compiled program.
    padded = (
        part if is_traced(part) else np.pad(part, (0, _rounded_up(len(part)) - len(part))) for part in (source, target)
    )
    result = _solve(*padded, lengths.astype(np.int32), prices)
    x = result.x[: sizes[0]] if is_traced(result.x) else jax.device_put(np.asarray(result.x)[: sizes[0]])
    return Result(**vars(result) | {"x": x})


def _rounded_up(length: int) -> int:
    step = 1 << max(4, length.bit_length() - 3)
    return -(-length // step) * step


def _as_codes(source: Any, target: Any) -> tuple[Any, Any]:
    if any(map(is_traced, jax.tree.leaves((source, target)))):
        codes = as_array("source", source), as_array("target", target)
        if codes[0].ndim != 1 or codes[1].ndim != 1:
            raise ValueError("source and target must be vectors. Use jax.vmap for a batch.")
        return codes
    # Numbered on the host, so that no symbol is rounded or cut to 32 bits.
    numbers: dict[Any, int] = {}
    try:
        listed = (part if isinstance(part, Sequence) else np.asarray(part).tolist() for part in (source, target))
        source, target = (
            np.array([numbers.setdefault(item, len(numbers)) for item in part], np.int32) for part in listed
        )
    except TypeError:
        raise TypeError(
            "source and target must be strings, lists of words or vectors. Use jax.vmap for a batch."
        ) from None
    return source, target


@jit_by_type
def _solve(source: Array, target: Array, lengths: Array, prices: list[Array]) -> Result:
    """The cells (i, j) with one sum `i + j` do not depend on each other, so they make one stage."""
    (m, n), (rows, columns), costs = (len(source), len(target)), lengths, jnp.stack(prices)
    substitute, delete, insert = lax.stop_gradient(costs)
    i, stages = jnp.arange(m + 1, dtype=np.int32), jnp.arange(m + n + 1, dtype=np.int32)
    source, flipped = jnp.pad(source, (0, 1)), jnp.pad(target[::-1], (m + 1, m))
    infinite = jnp.full(m + 2, jnp.inf, costs.dtype)

    def backup(later: Any, k: Array) -> tuple[Any, Array]:
        (one_on, two_on), j = later, k - i
        differs = source != lax.dynamic_slice_in_dim(flipped, m + n - k, m + 1)
        pairing, deleting, inserting = (
            two_on[1:] + pick(differs, substitute, 0),
            one_on[1:] + delete,
            one_on[:-1] + insert,
        )
        pairing = pick((i < rows) & (j < columns), pairing, jnp.inf)
        deleting, inserting = pick(i < rows, deleting, jnp.inf), pick(j < columns, inserting, jnp.inf)
        least, done = jnp.minimum(pairing, jnp.minimum(deleting, inserting)), (i >= rows) & (j >= columns)
        moves = pick(done, _STOP, pick(pairing == least, _PAIR, pick(deleting == least, _DELETE, _INSERT)))
        return (infinite.at[:-1].set(pick(done, 0, least)), one_on), moves.astype(np.int8)

    _, policy = bellman.backward(backup, (infinite, infinite), stages)

    def move(cell: Array, _: Array) -> Array:
        kind = policy[cell.sum(), cell[0]]
        return cell + jnp.stack([kind <= _DELETE, (kind == _PAIR) | (kind == _INSERT)])

    at_i, at_j = walk(move, jnp.zeros(2, np.int32), stages)[1].T
    kinds = policy[at_i + at_j, at_i]
    x = jnp.full(m, -1, np.int32).at[pick(kinds == _PAIR, at_i, m)].set(at_j, mode="drop")
    changed = (kinds == _PAIR) & (source[at_i] != flipped[m + n - at_j])
    counts = jnp.stack([jnp.sum(used) for used in (changed, kinds == _DELETE, kinds == _INSERT)])
    value = jnp.sum(pick(counts > 0, costs, 0) * counts)
    broken = ~jnp.all(costs >= 0) | jnp.any((lengths < 0) | (lengths > jnp.array([m, n])))
    return Result(
        x, **bellman.exact(value, rows + columns, (broken, Status.NONFINITE), (value == jnp.inf, Status.INFEASIBLE))
    )
