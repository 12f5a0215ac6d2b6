"""The user's loss with its options: one step on a batch, and means over data."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import PyTree, cast_like, static
from jaxopt_lab.core.dataset import num_rows, sum_over_batches
from jaxopt_lab.core.inputs import accepts, at_least_single, require_same_shapes
from jaxopt_lab.smooth.bounds import Box
from jaxopt_lab.smooth.frozen import Partition
from jaxopt_lab.smooth.solver import SmoothState, Solver
from jaxopt_lab.training.result import TrainState


class Totals(NamedTuple):
    """Sums over rows."""

    rows: Array
    value: Array
    aux: PyTree

    @classmethod
    def of(cls, batch: PyTree, value: Array, aux: PyTree) -> "Totals":
        def summed(mean: Any) -> Array:
            dtype = jnp.result_type(mean)
            return num_rows(batch) * jnp.asarray(mean, at_least_single(dtype) if dtype.kind not in "biu" else "float32")

        return cls(jnp.float32(num_rows(batch)), summed(value).reshape(()), jax.tree.map(summed, aux))

    def means(self) -> tuple[Array, PyTree]:
        return jax.tree.map(lambda total: total / self.rows, (self.value, self.aux))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    loss: Callable[..., Any]
    evaluate: Callable[..., Any]
    args: tuple[Any, ...]
    solver: Solver
    box: Box | None
    tol: Any
    patience: Any
    partition: Partition = static()
    has_aux: bool = static()
    batch_size: int | None = static()
    shuffle: bool = static()
    key_type: Any = static()

    def key(self, state: TrainState, *numbers: Any) -> Array:
        """A key that depends on the run's key, the epoch and `numbers` alone, so that a resumed run repeats it."""
        key = jax.random.wrap_key_data(state.key, impl=self.key_type)
        for number in (state.epoch, *numbers):
            key = jax.random.fold_in(key, number)
        return key

    def step(self, state: TrainState, batch: PyTree, weight: float = 1) -> tuple[TrainState, Totals, Array]:
        """The next state, the loss before the step, and the count of evaluations."""
        f, args = self._bound(self.loss, state, batch, self.key(state, 1, state.position))
        x = self.partition.active(state.x)
        objective = self.solver.objective(f, x, args, self.has_aux or state.model_state is not None, precise=False)
        new, began, info = self.solver.advance(objective, self.box, SmoothState(x, state.memory), weight)
        model_state, aux = self._split(began.aux, state)
        require_same_shapes("The model_state that loss returns", model_state, "the one given", state.model_state)
        state = state._replace(
            x=self.partition.merged(new.x, state.x),
            memory=new.memory,
            model_state=cast_like(model_state, state.model_state),
            position=state.position + 1,
        )
        return state, Totals.of(batch, began.value, aux), info.num_evals - self.solver.wanders

    def measure(self, state: TrainState, data: PyTree) -> Totals:
        def of_batch(batch: PyTree) -> Totals:
            f, args = self._bound(self.evaluate, state, batch, self.key(state._replace(epoch=jnp.int32(0)), 2))
            output = f(self.partition.active(state.x), *args)
            value, extra = output if self.has_aux or state.model_state is not None else (output, None)
            return Totals.of(batch, value, self._split(extra, state)[1])

        return sum_over_batches(of_batch, data, self.batch_size or num_rows(data))

    def _bound(self, loss: Any, state: TrainState, batch: PyTree, key: Array) -> tuple[Any, tuple[Any, ...]]:
        """A function of the parameters that are trained, and its other arguments."""
        f = self.partition.of_active(loss, state.x)
        args = (batch, *self.args) if state.model_state is None else (batch, state.model_state, *self.args)
        return (lambda *inputs: f(*inputs, key=key)) if accepts(loss, "key") else f, args

    def _split(self, extra: PyTree, state: TrainState) -> tuple[PyTree, PyTree]:
        """The loss's second output, as the model's state and the metrics."""
        if state.model_state is None:
            return None, extra
        if self.has_aux and not (isinstance(extra, tuple) and len(extra) == 2):
            raise TypeError("With model_state and has_aux=True, loss must return (value, (model_state, aux)).")
        return extra if self.has_aux else (extra, None)
