"""What a fit returns."""

import dataclasses
from typing import Any

import numpy as np

from jaxopt_lab.core.arrays import pytree
from jaxopt_lab.core.result import Result


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class FitResult(Result):
    """A `Result` whose `x` is a dict of parameters and whose `value` is their total log-likelihood, or inertia.

    If any of the first three masks is set, a run that would have succeeded has the status `DEGENERATE`.

    Attributes:
        collapsed: (k,) components with no variance in some direction, held at the floor.
        empty: (k,) components that explain no data.
        duplicate: (k,) components that coincide with an earlier one.
        constant_columns: (d,) columns that hold a single value.
        bic: The Bayesian information criterion. Lower is better.
        labels: For k-means on data in memory, the nearest centre to each row.
    """

    collapsed: Any = None
    empty: Any = None
    duplicate: Any = None
    constant_columns: Any = None
    bic: Any = None
    labels: Any = None

    @property
    def message(self) -> str:
        message = super().message
        if np.ndim(self.status):
            return message
        masks = {
            "Collapsed components": self.collapsed,
            "Empty components": self.empty,
            "Duplicate components": self.duplicate,
            "Constant columns": self.constant_columns,
        }
        return message + "".join(
            f" {name}: {np.flatnonzero(mask).tolist()}." for name, mask in masks.items() if np.any(mask)
        )
