"""A fit on data that the host hands over a chunk at a time. Each step reads them all, so it is the same EM."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxopt_lab.core import fixed_point
from jaxopt_lab.core.arrays import PyTree, select, zeros_like
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.dataset import chunks_of
from jaxopt_lab.core.fixed_point import FixedPointState
from jaxopt_lab.core.inputs import is_traced
from jaxopt_lab.core.loop import Controls, Loop
from jaxopt_lab.core.result import Result
from jaxopt_lab.core.schedule import current_schedule
from jaxopt_lab.em import seeding, steps
from jaxopt_lab.em.data import Data, is_weightless
from jaxopt_lab.em.frame import Frame, Summary, combined, frame_of
from jaxopt_lab.em.model import Model
from jaxopt_lab.em.restarts import best_run
from jaxopt_lab.em.result import FitResult
from jaxopt_lab.em.rows import Picks, better
from jaxopt_lab.em.steps import Request
from jaxopt_lab.em.terms import Params


class Stream:
    """Chunks that can be read again and again. Making one reads them once, to learn their size."""

    size: tuple[int, int]
    dtype: Any
    summary: Summary  # of each chunk

    def __init__(self, model: Model, source: Any, missing: bool) -> None:
        if isinstance(source, Iterator):
            raise ValueError("EM reads data many times, and an iterator lasts once. Pass a function that returns one.")
        self._model, self._source, self.missing = model, source, missing
        self._first: Data | None = None
        self._rows: int | None = None
        parts, self._counted = [], 0
        for chunk, _ in self._read():
            parts.append(jax.device_get(_concrete(_summary(model, chunk, current_schedule()))))
            self._counted += int(np.count_nonzero(chunk.weights))
        if self._first is None or self._rows is None:
            raise ValueError("data yields no row that counts.")
        self.summary = jax.tree.map(lambda *leaves: np.stack(leaves), *parts)
        self.size, self.dtype = (self._first.size[0], self._rows), self._first.dtype

    def total(self, measure: Callable[..., PyTree], *args: Any) -> PyTree:
        """The sum of `measure(chunk, *args)`, compiled. The device works while the next chunk is read."""
        total, pending, counted = None, None, 0
        for chunk, offset in self._read():
            place = np.uint32(counted % 2**32), np.uint32(min(self._counted, 2**32 - 1))
            placed = dataclasses.replace(self._model.within(chunk, offset, self.size), place=place)
            started = _compiled(measure, placed, *args)
            total, pending = _merged(total, jax.block_until_ready(pending)), started
            counted += int(np.count_nonzero(chunk.weights))
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), _merged(total, pending))

    def _read(self) -> Iterator[tuple[Data, int]]:
        offset = 0
        for item in chunks_of(self._source):
            parts = dict(item) if isinstance(item, Mapping) and "data" in item else {"data": item}
            if not set(parts) <= {"data", "weights", "lengths"}:
                raise ValueError(f"A chunk of data may hold data, weights and lengths, but holds {list(parts)}.")
            if 0 in getattr(parts["data"], "shape", ())[:1]:
                continue
            chunk = _concrete(self._model.read(parts["data"], parts.get("weights"), parts.get("lengths"), self.missing))
            if not is_weightless(chunk):
                first = self._first = self._first or chunk
                if (chunk.size[0], chunk.dtype) != (first.size[0], first.dtype):
                    raise ValueError(
                        f"Every chunk of data must have {first.size[0]} columns of {first.dtype} like the first, "
                        f"but one has {chunk.size[0]} of {chunk.dtype}."
                    )
                yield chunk.padded(), offset
            offset += chunk.size[1]
        if self._rows not in (None, offset):
            raise ValueError(f"data must yield the same rows each time, but gave {self._rows} and then {offset}.")
        self._rows = offset


def _concrete(tree: PyTree) -> PyTree:
    if any(map(is_traced, jax.tree.leaves(tree))):
        raise TypeError("A stream of data is driven from the host, so fit cannot take one under jit, vmap or grad.")
    return tree


def _merged(total: PyTree, part: PyTree) -> PyTree:
    """Sums are kept in float64, so that any number of chunks add up as one would."""

    def merge(a: Any, b: Any) -> Any:
        return _better(a, b) if isinstance(a, Picks) else np.add(a, b, dtype=np.float64)

    return part if total is None else jax.tree.map(merge, total, part, is_leaf=lambda node: isinstance(node, Picks))


def fit_stream(model: Model, stream: Stream, request: Request) -> FitResult:
    frame = _frame(model, stream.summary, _concrete(request))
    controls = request.controls
    sample = model.sketch(stream.total, stream.size, frame, controls.schedule)
    # One program must take the sample, whatever gaps its rows have.
    whole = model.suited_to(Data(None, None, stream.size[0] * stream.missing))
    starts = _starts(whole, request, sample, frame)

    def advance(starts: FixedPointState, controls: Controls, limits: Array) -> Result:
        def trip(loops: Loop) -> Loop:
            expected = stream.total(_expect, model, loops, frame, controls)
            return _advance(model, loops, expected, frame, controls, limits, request.method)

        return _outcome(
            _on_host(lambda loops: loops.running().any(), trip, steps.begun(model, request, starts, controls))
        )

    if request.restarts == 1:
        result = jax.tree.map(lambda leaf: leaf[0], advance(starts, controls, controls.max_steps[None]))
    else:
        result = best_run(advance, steps.unstarted(model, request, starts), controls, _on_host)
    params, likelihood = _returned_params(model, request, result, frame), result.aux.likelihood
    if frame.origin.any():
        likelihood = stream.total(_rescored, model, params, frame, controls)
    return _conclusion(whole, request, result, params, likelihood, sample, frame)


def _on_host(going: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
    while going(carry):
        carry = body(carry)
    return carry


_better = jax.jit(better)
_compiled = jit_by_type(lambda function, *args: function(*args), static_argnums=0)
_returned_params = jit_by_type(steps.returned_params)
_conclusion = jit_by_type(steps.conclusion)
_outcome = jax.jit(jax.vmap(fixed_point.outcome))


@functools.partial(jit_by_type, static_argnums=2)
def _summary(model: Model, chunk: Data, schedule: Any) -> Any:
    return steps.surveyed(model.suited_to(chunk), chunk, schedule)[1]


@jit_by_type
def _frame(model: Model, parts: Any, request: Request) -> Frame:
    return frame_of(combined(parts), request.terms, model.location)


@jit_by_type
def _starts(model: Model, request: Request, sample: Any, frame: Frame) -> FixedPointState:
    draws = seeding.draws(request.key, request.restarts, model.k)
    return lax.map(functools.partial(steps.first_state, model, request, sample, frame), draws)


def _expect(chunk: Data, model: Model, loops: Loop, frame: Frame, controls: Controls) -> PyTree:
    model, schedule = model.suited_to(chunk), controls.schedule
    data = steps.framed(model, chunk, frame, schedule)

    def expect(carry: Any) -> PyTree:
        params, slack = fixed_point.request(carry, controls)
        return steps.expectation(model, model.prepare(params, schedule), data, frame, schedule, slack)

    def if_running(loop: Loop) -> PyTree:
        traced = jax.jit(expect)
        return lax.cond(loop.running(), traced, lambda carry: zeros_like(traced.eval_shape(carry)), loop.carry)

    return lax.map(if_running, loops)


@functools.partial(jit_by_type, static_argnums=6)
def _advance(
    model: Model, loops: Loop, expected: PyTree, frame: Frame, controls: Controls, limits: Array, method: Any
) -> Loop:
    def one(loop: Loop, expected: PyTree, limit: Array) -> Loop:
        def update(params: Params, *_: Any) -> fixed_point.Update:
            return steps.maximization(model, params, model.prepare(params, controls.schedule), expected, frame)

        advanced = fixed_point.advance(update, dataclasses.replace(controls, max_steps=limit), method)(loop)
        return select(loop.running(), advanced, loop)

    return jax.vmap(one)(loops, expected, limits)


def _rescored(chunk: Data, model: Model, params: Params, frame: Frame, controls: Controls) -> Array:
    model = model.suited_to(chunk)
    return steps.rescored(model, params, steps.framed(model, chunk, frame, controls.schedule), frame, controls.schedule)
