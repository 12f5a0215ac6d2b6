"""What a benchmark consists of."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

OURS = "jaxopt_lab"

# Given the problem, a contender offers (label, call) from its cheapest setting to its most careful.
# The first one that is accurate enough is timed, so each peer runs at its best.
Contender = Callable[[Any], Iterable[tuple[str, Callable[[], Any]]]]


@dataclasses.dataclass(frozen=True)
class Case:
    group: str
    name: str
    make: Callable[[], Any]
    ours: Contender
    peers: dict[str, Contender]
    # (problem, answer) -> whether the answer is good enough, judged in NumPy
    accurate: Callable[[Any, np.ndarray], bool]
    # (our answer, another) -> whether they are the same answer
    agree: Callable[[np.ndarray, np.ndarray], bool]
    target: float | None = None
    # Shown for scale, and left out of the ratio.
    extras: dict[str, Contender] = dataclasses.field(default_factory=dict)
    float64: bool = False
    first_call: bool = False
    # For the cases of the main table: (problem) -> the bytes that our steps read, and their floating-point operations
    work: Callable[[Any], tuple[float, float]] | None = None

    @property
    def contenders(self) -> dict[str, Contender]:
        return {OURS: self.ours, **self.peers, **self.extras}
