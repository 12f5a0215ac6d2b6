"""Training on data that the host hands over a chunk at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.dataset import add_trees, as_dataset, chunks_of, is_stream, num_rows
from jaxopt_lab.core.inputs import is_traced
from jaxopt_lab.core.staging import Fixed, Staged, call_compiled, call_staged, stage
from jaxopt_lab.training import epochs as device
from jaxopt_lab.training.epochs import Run
from jaxopt_lab.training.result import TrainResult, TrainState
from jaxopt_lab.training.task import Task, Totals

_add = jax.jit(add_trees)
_conclude = jax.jit(device.conclude)
_returned_state = jax.jit(device.returned_state)


def train_on_stream(
    task: Task, run: Run, data: Any, validation: Any, epochs: int, history: Any, progress: bool
) -> TrainResult:
    """The host runs the loop. Either `data` or `validation` may be in memory all the same."""
    single_pass = isinstance(data, Iterator)
    if epochs > 1 and (single_pass or isinstance(validation, Iterator)):
        raise ValueError("An iterator lasts for one epoch. For more, pass a function that returns a new one.")
    streamer, bar, entries = _Streamer(task), device.epoch_bar() if progress else None, []
    for number in range(1, epochs + 1):
        if not _concrete(run.going):
            break
        before = run.state
        run, seen, whole = streamer.run_epoch(run, data, single_pass)
        validated = None if validation is None else streamer.measure(run.state, "validation", validation)
        run, entry = call_compiled(_close, (run, before, seen, validated, np.bool_(whole)), task, history)
        entries.append(jax.device_get(entry))
        if bar:
            bar.draw(number, epochs, entry.value, number < epochs and run.going)

    # What an iterator has handed over is gone, but for its last chunk.
    if single_pass:
        data = itertools.islice(data, 1) if streamer.last is None else streamer.last
    final = streamer.measure(_returned_state(run), "data", data)
    entries += [device.unfilled(entry) for entry in entries[:1]] * (epochs - len(entries))
    return _conclude(run, final, jax.tree.map(lambda *rows: np.stack(rows), *entries) if history and entries else None)


class _Streamer:
    def __init__(self, task: Task) -> None:
        self.last: PyTree = None
        self._task = task
        self._staged: dict[Any, Staged] = {}

    def run_epoch(self, run: Run, data: Any, single_pass: bool) -> tuple[Run, Totals, bool]:
        """One epoch, or as much as `max_steps` allows, and whether it was all."""
        position, left = int(_concrete(run.state.position)), int(run.steps_left)
        # A resumed run passes over the chunks that it has had, unless the iterator has moved on by itself.
        first, full_size, totals = position * single_pass, self._task.batch_size, None
        for chunk in _chunks("data", data):
            full_size = full_size or num_rows(chunk)
            end = first + device.num_batches(num_rows(chunk), self._task.batch_size)
            if end > position:
                # Waiting here lets the host read one chunk ahead of the device, and no more.
                jax.block_until_ready(run.num_steps)
                run, seen = self._call(_run_batches, (run, np.int32(first)), chunk, Fixed(full_size))
                totals, self.last = seen if totals is None else _add(totals, seen), chunk
                left, position = left - (end - position), end
                if left < 0 or (left == 0 and single_pass):
                    return run, totals, False
            first = end
        if totals is None:
            raise ValueError("data yields no rows that the state has not had. A function must return a new iterator.")
        return run, totals, True

    def measure(self, state: TrainState, name: str, data: Any) -> Totals:
        totals = None
        for chunk in _chunks(name, data):
            seen = self._call(_measure, state, chunk)
            totals = seen if totals is None else _add(jax.block_until_ready(totals), seen)
        if totals is None:
            raise ValueError(f"{name} yields no rows. A function must return a new iterator on each call.")
        return totals

    def _call(self, function: Callable[..., Any], inputs: PyTree, chunk: PyTree, *args: Any) -> Any:
        """`call_compiled`, without looking for changes in the loss's surroundings at every chunk."""
        key = (function, *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(chunk)), *args)
        if key not in self._staged:
            self._staged[key] = stage(function, (inputs, chunk), (self._task, *args), precise=False)
        return call_staged(self._staged[key], (inputs, chunk))


def _chunks(name: str, data: Any) -> Iterator[PyTree]:
    if not is_stream(data):
        yield data
        return
    for chunk in chunks_of(data):
        # A loader may refill its buffer while the device is still reading it.
        chunk = as_dataset(f"Each chunk of {name}", chunk)
        yield jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, chunk)


def _concrete(value: Any) -> Any:
    if is_traced(value):
        raise TypeError("A stream of data is driven from the host, so train cannot take one under jit or vmap.")
    return value


def _run_batches(inputs: Any, task: Task, full_size: Fixed) -> Any:
    (run, first), chunk = inputs
    return device.run_batches(task, run, chunk, first, full_size.value)


def _measure(inputs: Any, task: Task) -> Totals:
    return task.measure(*inputs)


def _close(inputs: Any, task: Task, history: Any) -> Any:
    run, before, seen, validated, whole = inputs
    return device.close_epoch(task, run, before, seen, validated, whole, history)
