"""Two variants of `jax.jit` for entry points."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from jaxopt_lab.core.placement import placed_by_compiler

T = TypeVar("T")

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def jit_by_type(function: Callable[..., T], static_argnames: tuple[str, ...] = (), **options: Any) -> Callable[..., T]:
    """`jax.jit(function)`, which never mistakes one of the user's dataclasses for another. See `arrays.pytree`.

    Its arguments may be split over a mesh in any way.
    """

    def keyed(*args: Any, types: int, **named: Any) -> T:
        return placed_by_compiler(function)(*args, **named)

    keyed.__name__ = function.__name__
    options.setdefault("static_argnums", ())
    compiled = jax.jit(keyed, static_argnames=("types", *static_argnames), **options)
    # The hash of a structure tells types apart, though its equality does not.
    return lambda *args, **named: compiled(*args, types=hash(jax.tree.structure(args)), **named)


def jit_by_size(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`jax.jit(function)`, with a keyword `tiny` that skips the optimization of machine code in an eager call.

    That halves the wait for the first answer, and adds a fraction of a millisecond to later ones. Under
    `jit`, `vmap` or `grad` the code is always optimized.
    """
    thorough = jit_by_type(function, **options)
    quick = jit_by_type(function, compiler_options={"xla_backend_optimization_level": 0}, **options)

    def call(*args: Any, tiny: bool) -> T:
        return (quick if tiny and get_opaque_trace_state() == _UNTRANSFORMED else thorough)(*args)

    return call
