"""A loop of unknown length that reverse mode can differentiate."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxopt_lab.core.implicit import split_varied
from jaxopt_lab.core.loop import Carry, repeat
from jaxopt_lab.core.staging import Staged, hoisted


def repeat_at_most(
    limit: int, advance: Callable[[Carry], Carry], running: Callable[[Carry], Array], carry: Carry, trips: int = 1
) -> Carry:
    """`repeat`, for a loop that ends within `limit` trips. Only a derivative pays for all of them.

    `running` may not close over traced values.
    """
    return _loop(limit, running, trips, (hoisted(advance, carry), carry))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _loop(limit: int, running: Callable[[Carry], Array], trips: int, problem: tuple[Staged, Carry]) -> Carry:
    advance, carry = problem
    return repeat(advance, running, carry, trips)


@functools.partial(_loop.defjvp, symbolic_zeros=True)
def _derivative(limit: int, running: Callable[[Any], Array], trips: int, primals: Any, tangents: Any) -> Any:
    varied, changes, rebuild = split_varied(primals[0], tangents[0])

    def scanned(varied: dict[int, Array]) -> Any:
        advance, carry = rebuild(varied)
        # Recomputing a trip keeps the data that it reads from being stored once for each.
        guarded = jax.checkpoint(lambda carry: lax.cond(running(carry), lambda: advance(carry), lambda: carry))
        return lax.fori_loop(0, limit, lambda _, carry: guarded(carry), carry)

    return jax.jvp(scanned, (varied,), (changes,))
