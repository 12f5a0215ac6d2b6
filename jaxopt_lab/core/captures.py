"""Noticing that a function's surroundings have changed since it was traced.

`jit` would go on using the old value of a global, a closure variable or an attribute. For a solver that
means the answer to an old problem, reported as a success.
"""

import functools
import inspect
import site
import sysconfig
import types
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

_LIBRARY_PATHS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1]) + "/")
_SCALARS = (bool, int, float, complex, str, bytes, np.generic)
_MAX_DEPTH = 8


class _Same:
    """Compares by identity, and keeps its object alive so that the identity cannot be reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def snapshot(root: Any) -> dict[tuple[Any, ...], Any]:
    """A comparable token for each value that calling `root` could read, by the path that leads to it."""
    tokens: dict[tuple[Any, ...], Any] = {}
    visited: dict[int, tuple[tuple[Any, ...], Any]] = {}

    def visit(path: tuple[Any, ...], value: Any) -> None:
        if isinstance(value, _SCALARS):
            tokens[path] = repr(value)
            return
        if id(value) in visited:
            tokens[path] = visited[id(value)][0]
            return
        visited[id(value)] = (path, value)
        parts = list(_parts(value)) if len(path) < _MAX_DEPTH else []
        if isinstance(value, np.ndarray):
            tokens[path] = (value.shape, value.dtype, zlib.crc32(value.tobytes()))
        elif isinstance(value, types.FunctionType | Array) or not (parts or is_hashable(value)):
            tokens[path] = _Same(value)
        else:
            tokens[path] = (type(value), len(parts)) if parts else value
        for name, part in parts:
            visit((*path, name), part)

    visit((), root)
    return tokens


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.MethodType):
        yield from (("function", value.__func__), ("self", value.__self__))
    elif isinstance(value, functools.partial):
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "iloc"):
        # Mixed columns would come as new objects each time, whose addresses say nothing.
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        yield from enumerate(column.to_numpy() for column in columns if column.dtype.kind != "O")
    elif not isinstance(value, types.ModuleType | type) and _holds_settings(value.__class__):
        yield from getattr(value, "__dict__", {}).items()
        yield from (((name,), f) for name, f in vars(type(value)).items() if inspect.isfunction(f))


def _function_parts(function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
    if function.__code__.co_filename.startswith(_LIBRARY_PATHS):
        return
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            yield index, cell.cell_contents
        except ValueError:  # the variable is not assigned yet
            continue
    yield "<defaults>", function.__defaults__
    yield from (
        (name, function.__globals__[name]) for name in _names(function.__code__) if name in function.__globals__
    )


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return tuple(dict.fromkeys(sum(nested, code.co_names)))


@functools.lru_cache(maxsize=1024)
def _holds_settings(kind: type) -> bool:
    """Whether instances are the user's own. A library's objects change their private state at will."""
    if kind is types.SimpleNamespace or kind.__module__ in ("__main__", "argparse"):
        return True
    source = getattr(inspect.getmodule(kind), "__file__", None)
    return source is not None and not source.startswith(_LIBRARY_PATHS)
