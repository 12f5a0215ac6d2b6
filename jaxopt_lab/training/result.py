"""What training returns, and what resumes it."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array

from jaxopt_lab.core.arrays import PyTree, pytree
from jaxopt_lab.core.result import History, Result


class TrainState(NamedTuple):
    """All that the next step depends on."""

    x: PyTree
    memory: Any
    model_state: PyTree
    key: Array  # as raw data, which every checkpointer can store
    epoch: Array  # completed so far
    position: Array  # steps taken in the present epoch
    best_loss: Array  # of the loss that is watched
    idle: Array  # epochs since that fell
    best: tuple[PyTree, PyTree] | None  # `x` and `model_state` then, if the run may stop early on validation data


@pytree
@dataclasses.dataclass(frozen=True)
class TrainHistory(History):
    """One entry for each epoch of the call, and NaN for those that did not run.

    `value` and `aux` are means over the epoch's rows, each taken just before its step. The rest are from its end.
    """

    aux: PyTree = None
    validation: Array | None = None
    validation_aux: PyTree = None


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class TrainResult(Result):
    """A `Result` whose `value` and `aux` are means over the training data at `x`.

    Attributes:
        model_state: The model's state that goes with `x`.
        num_epochs: The entries of `history` that this call has filled.
    """

    model_state: PyTree = None
    num_epochs: Any = None
