"""Choosing the number of components."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxopt_lab.core.inputs import is_traced, require_function
from jaxopt_lab.em.fitting import fit
from jaxopt_lab.em.model import Model
from jaxopt_lab.em.result import FitResult


@dataclasses.dataclass(frozen=True)
class Selection:
    """The chosen `k` with its `model` and `result`, and the `results` for every k that was tried."""

    k: int
    model: Model
    result: FitResult
    results: dict[int, FitResult]

    @property
    def bic(self) -> dict[int, float]:
        return {k: float(result.bic) for k, result in self.results.items()}


def select(make_model: Callable[[int], Model], data: Any, ks: Iterable[int], **options: Any) -> Selection:
    """Fit `make_model(k)` for each of `ks`, and choose the one with the least BIC. The options are those of `fit`.

    A collapsed fit can buy any likelihood, so it is chosen only if there is nothing else. A fit that ran out of
    steps competes with the likelihood that it reached, so check the result's status. The host makes the choice.

    Examples:
        >>> import jaxopt_lab as jl
        >>> counts = [0, 1, 2, 1, 3, 2, 21, 18, 25, 19]
        >>> jl.em.select(lambda k: jl.em.Mixture(jl.em.Poisson(), k), counts, [1, 2]).k
        2
    """
    require_function("make_model", make_model)
    if not isinstance(ks, Iterable) or not (models := {k: make_model(k) for k in ks}):
        raise ValueError(f"ks must be the numbers of components to try, such as range(1, 6), but got {ks!r}.")
    results = {k: fit(model, data, **options) for k, model in models.items()}

    def rank(k: int) -> tuple[bool, bool, float]:
        result = results[k]
        if is_traced(result.bic):
            raise TypeError("select needs concrete fits. Under jit or vmap, compare the bic of each result.")
        return bool(np.isnan(result.bic)), bool(result.collapsed.any()), float(result.bic)

    k = min(results, key=rank)
    return Selection(k, models[k], results[k], results)
