"""Trading run time for compile time, where a call is too small for run time to matter."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

T = TypeVar("T")

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def jit_by_size(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`jax.jit(function)`, with a keyword `tiny` that skips the optimization of machine code in an eager call.

    That halves the wait for the first answer, and adds a fraction of a millisecond to later ones. Under
    `jit`, `vmap` or `grad` the code is always optimized.
    """
    thorough = jax.jit(function, **options)
    quick = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0}, **options)

    def call(*args: Any, tiny: bool) -> T:
        return (quick if tiny and get_opaque_trace_state() == _UNTRANSFORMED else thorough)(*args)

    return call
