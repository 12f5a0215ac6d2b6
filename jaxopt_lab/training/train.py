"""`jl.train`: batch, mini-batch and stochastic descent."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.dataset import as_arrays, as_dataset, is_stream, num_rows
from jaxopt_lab.core.inputs import (
    accepts,
    as_args,
    as_float_tree,
    read_key,
    require_choice,
    require_count,
    require_function,
    restored,
)
from jaxopt_lab.core.loop import as_limit, non_negative
from jaxopt_lab.core.placement import placed_by_compiler
from jaxopt_lab.core.staging import Fixed, call_compiled
from jaxopt_lab.smooth.bounds import Box
from jaxopt_lab.smooth.frozen import Partition
from jaxopt_lab.smooth.gradient import Adam
from jaxopt_lab.smooth.rules import as_solver
from jaxopt_lab.training.epochs import Run, train_in_memory
from jaxopt_lab.training.result import TrainResult, TrainState
from jaxopt_lab.training.streams import train_on_stream
from jaxopt_lab.training.task import Task

_LIST_HINT = " To pass a list of batches, use lambda: iter(batches)."


def train(
    loss: Callable[..., Any],
    params: PyTree,
    data: Any,
    solver: Any = None,
    *,
    batch_size: int | None = None,
    epochs: int,
    key: Any = None,
    args: Any = (),
    has_aux: bool = False,
    model_state: PyTree = None,
    frozen: Any = None,
    bounds: Any = None,
    shuffle: bool = True,
    validation: Any = None,
    evaluate: Callable[..., Any] | None = None,
    patience: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = True,
    progress: bool = False,
    state: TrainState | None = None,
) -> TrainResult:
    """Take one step of `solver` on each batch of `data`, for `epochs` passes. Nothing tests for a minimum.

    Args:
        loss: `loss(params, batch, *args)`, a mean over the batch's rows. If it has a parameter named `key`, it gets
            a new random key at each step.
        params: Any pytree.
        data: A pytree whose leaves share the first axis. Or a stream of such chunks: an iterator, something that can
            be iterated again, or a function that returns an iterator. A stream is driven from the host.
        solver: One of ours, or any optax optimizer. By default `Adam()`.
        batch_size: Rows in a step. None takes all of the data, or of a chunk.
        epochs: Passes over the data in this call.
        key: For shuffling and for the loss.
        args: Further arguments of `loss`.
        has_aux: `loss` returns `(value, aux)`, where `aux` holds metrics that are means over the batch.
        model_state: Such as batch statistics. The loss is then `loss(params, batch, model_state, *args)`, and returns
            `(value, model_state)`, or `(value, (model_state, aux))`.
        frozen: A prefix of `params` with True for each part to hold fixed, or a function that returns one.
        bounds: As in `minimize`.
        shuffle: Put the rows in a new order in each epoch. A stream is shuffled within each chunk.
        validation: Data to measure after each epoch.
        evaluate: Stands in for `loss` when measuring, so as to switch off dropout and use the batch statistics.
        patience: Stop after this many epochs in which the validation loss, or else the training loss, sets no record.
            With `validation`, the result is then the best epoch's parameters.
        tol: The relative fall that counts as a record. Alone, it means a `patience` of 1.
        max_steps: Stop after this many steps, even within an epoch.
        history: False records nothing, and "x" adds the parameters after each epoch.
        progress: Show a progress bar.
        state: The `state` of an earlier result. The run goes on exactly as if it had never stopped.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxopt_lab as jl
        >>> def loss(w, batch):
        ...     return jnp.mean((w * batch["x"] - batch["y"]) ** 2)
        >>> x = jnp.linspace(-1, 1, 100)
        >>> data, key = {"x": x, "y": 3 * x}, jax.random.key(0)
        >>> result = jl.train(loss, 0.0, data, jl.GradientDescent(0.5), batch_size=32, epochs=10, key=key)
        >>> print(f"{result.x:.3f}", result.num_steps)
        3.000 40
    """
    evaluate = loss if evaluate is None else evaluate
    require_function("loss", loss)
    require_function("evaluate", evaluate)
    require_count("epochs", epochs, 0)
    require_choice("history", history, (False, True, "x"))
    if batch_size is not None:
        require_count("batch_size", batch_size, 1)
    data = data if is_stream(data) else as_dataset("data", data, _LIST_HINT)
    if validation is not None and not is_stream(validation):
        validation = as_dataset("validation", validation, _LIST_HINT)
    shuffles = shuffle and batch_size is not None and (is_stream(data) or batch_size < num_rows(data))
    if key is None and state is None and (shuffles or accepts(loss, "key")):
        raise TypeError("train needs a key, such as key=jax.random.key(0), to shuffle or to hand to the loss.")
    key_data, key_type = read_key(jax.random.key(0) if key is None else key)

    method = as_solver(Adam() if solver is None else solver)
    params, model_state = (as_arrays(*named) for named in (("params", params), ("model_state", model_state)))
    partition = Partition.of(params, frozen)
    active = as_float_tree("params", partition.active(params), method.keeps_half_precision)
    keeps_best = validation is not None and (patience is not None or tol is not None)
    tol, never = non_negative("tol", 0.0 if tol is None else tol), as_limit("patience", math.inf)
    patience = never - (tol > 0) * (never - 1) if patience is None else as_limit("patience", patience)
    options = (partition, has_aux, batch_size, bool(shuffle), key_type)
    task = Task(loss, evaluate, as_args(args), method, Box.of(bounds, active), tol, patience, *options)

    limit = as_limit("max_steps", math.inf if max_steps is None else max_steps)
    inputs = (partition.merged(active, params), model_state, key_data, state, limit)
    if is_stream(data) or is_stream(validation):
        run = call_compiled(_begin, inputs, task, keeps_best)
        return train_on_stream(task, run, data, validation, epochs, history, progress)
    return call_compiled(_train, (inputs, data, validation), task, keeps_best, Fixed((int(epochs), history, progress)))


def _begin(inputs: Any, task: Task, keeps_best: bool) -> Run:
    params, model_state, key, state, max_steps = inputs
    active = task.partition.active(params)
    x = task.partition.merged(task.box.enter(active) if task.box else active, params)
    count, never = jnp.int32(0), jnp.array(np.inf, float)
    best = (x, model_state) if keeps_best else None
    fresh = TrainState(x, task.solver.first_memory(active), model_state, key, count, count, never, count, best)
    return Run.of(fresh if state is None else restored(state, fresh), max_steps)


def _train(inputs: Any, task: Task, keeps_best: bool, options: Fixed) -> TrainResult:
    @placed_by_compiler
    def run(start: Any, data: PyTree, validation: PyTree) -> TrainResult:
        return train_in_memory(task, _begin(start, task, keeps_best), data, validation, *options.value)

    return run(*inputs)
