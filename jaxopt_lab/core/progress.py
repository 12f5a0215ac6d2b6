"""Progress bars for compiled loops."""

import contextlib
import threading
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from tqdm.auto import tqdm

from jaxopt_lab.core.tiles import batch_maximum


class ProgressBar:
    """The bar of one compiled loop. It opens anew on each run, and follows the slowest problem of a batch."""

    def __init__(self, unit: str = "step", label: str = "error={:.1e}") -> None:
        self._unit, self._label = unit, label
        self._bar: Any = None
        self._lock = threading.Lock()  # each device of a sharded batch draws

    def show(self, num_steps: Array, max_steps: Array, error: Array, running: Array) -> None:
        figures = (num_steps, max_steps, jnp.nan_to_num(error), running)
        jax.debug.callback(self.draw, *(batch_maximum(jnp.max(figure)) for figure in figures))

    def draw(self, num_steps: Any, max_steps: Any, error: Any, running: Any) -> None:
        # A closed terminal must not end a solve.
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._bar is None:
                self._bar = tqdm(total=int(max_steps), unit=self._unit)
            self._bar.set_postfix_str(self._label.format(float(error)), refresh=False)
            self._bar.update(int(num_steps) - self._bar.n)
            if not running:
                finished, self._bar = self._bar, None
                finished.close()
