"""Every choice that depends on the platform. None of them changes an answer beyond rounding."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator

import jax


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How work is cut up for one kind of device."""

    # A batch of problems runs in tiles, each to its own end. Work on one tile should fit in `tile_bytes`.
    tile_bytes: int
    max_tile: int
    # What one chunk of `jl.batch` may hold.
    batch_bytes: int
    # EM reads the data in chunks of rows, whose temporaries should fit in `chunk_bytes`.
    chunk_bytes: int
    max_chunk_rows: int
    # Loop trips between two tests for the end. On a GPU each test is a round trip to the host.
    trips_per_test: int
    # CG systems up to this size run `interleaved_tile` at a time, one in each lane of the vector registers.
    max_interleaved_size: int
    interleaved_tile: int
    # Below this size, a CG matrix may be padded to a width that suits the vector registers.
    max_padded_size: int
    # Matrices up to this size are factored by array arithmetic, which beats one library call for each.
    max_array_factor_size: int
    # Whether a small loop may be compiled as a single kernel.
    whole_loop_kernels: bool
    # Problems that share more data than this run in tiles all the same, so as to read it once for many.
    max_kernel_shared_bytes: int
    # An eager solve whose evaluations read fewer numbers than this is compiled in haste.
    max_unoptimized_work: int
    # Whether a branch costs next to nothing. On a GPU it is a round trip to the host.
    cheap_branches: bool = True
    # Whether a batch makes its library calls one problem at a time. Batched ones can deadlock a CPU.
    serial_library_calls: bool = True
    # The rows times the components and columns of a chunk. A Gaussian that needs care makes an array of this size.
    max_chunk_entries: int = 2**62
    # A least-squares step in fewer variables than this is found by array arithmetic, with no library call.
    max_array_qr_size: int = 24
    # An HMM's recursions take this many sequences, or pieces of one, at a time. A piece has at most so many rows.
    max_lanes: int = 256
    max_piece_rows: int = 400
    # The rows times the states in one block of steps. On a CPU, a larger one is split among cores at a loss.
    max_block_size: int = 2**14
    # Sequences are cut in pieces if one step of them all takes fewer multiplications than this.
    max_cut_work: int = 2500
    # k-means reads runs of up to this many rows.
    max_run_rows: int = 2**14
    # Sums by label are a product with a one-hot matrix up to this many multiplications a row, and then a scatter.
    max_one_hot_work: int = 128
    # From this many rows, a k-means step skips those that cannot have changed.
    min_tracked_rows: float = 2**14
    # From this size, a tall matrix's product with a vector in the user's gradient is rewritten to use every core.
    min_shared_product_bytes: float = math.inf

    def is_tiny(self, work: float) -> bool:
        return work <= self.max_unoptimized_work

    @property
    def library_tile(self) -> int:
        """How many problems may share one library call."""
        return 1 if self.serial_library_calls else self.max_tile


CPU = Schedule(
    tile_bytes=2**21,
    max_tile=256,
    batch_bytes=2**26,
    chunk_bytes=2**23,
    max_chunk_rows=4096,
    trips_per_test=1,
    max_interleaved_size=32,
    interleaved_tile=32,
    max_padded_size=256,
    max_array_factor_size=96,
    whole_loop_kernels=True,
    max_kernel_shared_bytes=2**14,
    max_unoptimized_work=4096,
    min_shared_product_bytes=2**22,
)

# Sized from the hardware's limits. No GPU has timed these values.
GPU = Schedule(
    tile_bytes=2**31,
    max_tile=2**20,
    batch_bytes=2**32,
    chunk_bytes=2**29,
    max_chunk_rows=2**20,
    trips_per_test=4,
    max_interleaved_size=0,
    interleaved_tile=0,
    max_padded_size=0,
    max_array_factor_size=8,
    whole_loop_kernels=False,
    max_kernel_shared_bytes=0,
    max_unoptimized_work=0,
    cheap_branches=False,
    serial_library_calls=False,
    max_chunk_entries=2**27,
    max_lanes=2**16,
    max_piece_rows=2**12,
    max_block_size=2**24,
    max_cut_work=2**22,
    max_run_rows=2**22,
    max_one_hot_work=2**16,
    min_tracked_rows=math.inf,
)

_forced: contextvars.ContextVar[Schedule | None] = contextvars.ContextVar("schedule", default=None)


def current_schedule() -> Schedule:
    """The schedule for JAX's default device.

    It is read while tracing. `lax.platform_dependent` would trace every solver once for each platform.
    """
    device = jax.default_device.value or jax.default_backend()
    return _forced.get() or (CPU if getattr(device, "platform", device) == "cpu" else GPU)


@contextlib.contextmanager
def use_schedule(schedule: Schedule) -> Iterator[None]:
    """Trace under `schedule` whatever the device: to tune it, or to export a program for another platform."""
    token = _forced.set(schedule)
    try:
        yield
    finally:
        _forced.reset(token)
