"""The open nodes of a tree search, held on the host."""

import heapq
import itertools
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxopt_lab.core.arrays import PyTree


class Open(NamedTuple):
    bound: float
    order: int  # of equal bounds, the newest comes first
    node: bytes


class Frontier:
    """Nodes by their bounds. Each is one string of bytes, so that a batch is packed or unpacked in one call."""

    def __init__(self, root: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(root)
        self._record = np.dtype([(str(i), leaf.dtype, leaf.shape) for i, leaf in enumerate(leaves)])
        self._heap: list[Open] = []
        self._plunging: list[Open] = []
        self._orders = itertools.count(0, -1)

    def least_bound(self) -> float:
        return min((entry.bound for entry in self._heap[:1] + self._plunging), default=math.inf)

    def add(self, nodes: PyTree, bounds: np.ndarray, wanted: np.ndarray, plunging: np.ndarray) -> None:
        """Add the `wanted` nodes. Those marked `plunging` are taken next, whatever their bounds."""
        records = np.empty(wanted.shape, self._record)
        for i, leaf in enumerate(jax.tree.leaves(nodes)):
            records[str(i)] = leaf
        packed = records[wanted].view(f"V{self._record.itemsize}").tolist()
        for entry, first in zip(map(Open, bounds[wanted].tolist(), self._orders, packed), plunging[wanted]):
            if first:
                self._plunging.append(entry)
            else:
                heapq.heappush(self._heap, entry)

    def take(self, count: int, cutoff: float) -> list[Open]:
        """Up to `count` nodes whose bounds lie below `cutoff`."""
        taken: list[Open] = []
        for entry in self._plunging:
            if entry.bound < cutoff and len(taken) < count:
                taken.append(entry)
            else:
                heapq.heappush(self._heap, entry)
        self._plunging = []
        while len(taken) < count and self._heap and self._heap[0].bound < cutoff:
            taken.append(heapq.heappop(self._heap))
        return taken

    def below(self, cutoff: float) -> list[Open]:
        """Oldest first, so that adding them again keeps the order of ties."""
        entries = (entry for entry in self._heap + self._plunging if entry.bound < cutoff)
        return sorted(entries, key=lambda entry: -entry.order)

    def unpacked(self, entries: list[Open]) -> tuple[PyTree, np.ndarray]:
        """The nodes, stacked, and their bounds."""
        records = np.frombuffer(b"".join(entry.node for entry in entries), self._record)
        leaves = [records[name].copy() for name in self._record.names or ()]
        return jax.tree.unflatten(self._structure, leaves), np.array([entry.bound for entry in entries], float)
