"""How sequences lie on the device: side by side in lanes, so that each step of a recursion is a vector operation.

With too few sequences to fill the vectors, they are cut in pieces, and each piece gets a lane.
"""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import pytree, static
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.sharding import map_parts
from jaxopt_lab.core.tiles import even_split

# Shorter sequences gain less from being cut than the cutting takes to compile.
_LEAST_CUT_ROWS = 512


@pytree
@dataclasses.dataclass(frozen=True)
class Lanes:
    """Each of the `parts` has `groups` of `width` lanes. A lane has `blocks` of `block` steps, and `used` rows."""

    parts: int = static()
    groups: int = static()
    width: int = static()
    blocks: int = static()
    block: int = static()
    used: int = static()
    # Whether a lane goes on where the one before it stops.
    cut: bool = static()

    @classmethod
    def of(cls, rows: int, lane: int, k: int, chunk_rows: int, parts: int, schedule: Schedule) -> Self:
        rows //= parts
        cut = lane >= _LEAST_CUT_ROWS and rows // lane * k * (k + 2) < schedule.max_cut_work
        if cut:
            # Pieces end in at least one row of padding, so that the last state is known.
            groups, share = even_split(rows + 1, schedule.max_lanes * schedule.max_piece_rows)
            width = min(schedule.max_lanes, 16 * max(1, math.isqrt(share) // 16))
            lane = -(-share // width)
        else:
            groups, width = even_split(rows // lane, schedule.max_lanes)
            width += -width % 16 if width > 64 else 0
        blocks, block = even_split(lane, max(1, chunk_rows // width))
        return cls(parts, groups, width, blocks, block, blocks * block if cut else lane, cut)

    def spread(self, flat: Array) -> Array:
        """From (n, ...) to (parts * groups, blocks, block, width, ...), padded with zeros."""
        return map_parts(self._spread, self.parts, flat)

    def _spread(self, flat: Array) -> Array:
        rest, none = flat.shape[1:], [(0, 0)] * (flat.ndim - 1)
        flat = jnp.pad(flat, [(0, self.groups * self.width * self.used - len(flat)), *none])
        lanes = jnp.pad(flat.reshape(-1, self.used, *rest), [(0, 0), (0, self.blocks * self.block - self.used), *none])
        return jnp.moveaxis(lanes.reshape(self.groups, self.width, self.blocks, self.block, *rest), 1, 3)

    def gather(self, spread: Array, rows: int) -> Array:
        """The inverse of `spread`."""

        def of_part(spread: Array) -> Array:
            lanes = spread.reshape(self.groups, -1, *spread.shape[3:])[:, : self.used]
            return lanes.swapaxes(1, 2).reshape(-1, *spread.shape[4:])[: rows // self.parts]

        return map_parts(of_part, self.parts, spread)
