"""Divides a sketch's memory budget among its components. A smaller budget lowers the resolution."""

from dataclasses import dataclass
from typing import Self

from summaries.core.microclusters import compute_row_bytes
from summaries.novelty.channel_dynamics import DYNAMICS_BYTES_PER_CHANNEL
from summaries.temporal.parameters import SAMPLING
from summaries.temporal.sequence_summary import SequencePlan
from summaries.units import KIB, MIB

# This leaves the summary about 20 rows, the minimum that can represent modes.
_MIN_ROWS = 48
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 512 * KIB, MIB
# The memory for each channel outside any table: its dynamics, and a few scales.
_BYTES_PER_CHANNEL = DYNAMICS_BYTES_PER_CHANNEL + 64


@dataclass(frozen=True, slots=True)
class SketchMemoryPlan:
    """The size limit of each component of a sketch."""

    batch_rows: int
    """The number of readings in one insert. Each insert costs a pass over the whole summary."""
    buffer_rows: int
    window_rows: int
    registry_rows: int
    reference_bytes: int
    summary_bytes: int
    sequence: SequencePlan

    @classmethod
    def from_budget(cls, memory_bytes: int, channel_count: int, *, with_sequence: bool = False) -> Self:
        """Divide `memory_bytes`. `with_sequence` gives a part to the order of the readings.

        Raises:
            ValueError: `memory_bytes` is below the minimum for `channel_count`.
        """
        if memory_bytes < compute_min_memory(channel_count):
            raise ValueError(
                f"memory of {memory_bytes:,} bytes is below the minimum for {channel_count} channels; "
                f"give at least {compute_min_memory(channel_count):,}"
            )
        row_bytes = compute_row_bytes(channel_count) + 8
        total_rows = (memory_bytes - channel_count * _BYTES_PER_CHANNEL) // row_bytes
        # A batch's scratch memory, about 4 arrays of its values and 32 of its rows, is twice `batch_bytes`.
        batch_bytes = min(max(memory_bytes, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
        batch_rows = max(8, batch_bytes // (16 * (channel_count + 8)))
        # Each component gets a fraction of the rows, up to the most that it can use. The buffer only
        # improves speed, so its fraction is smaller in a small sketch.
        buffer_rows = min(max(total_rows // 12, total_rows // 2 - 150), batch_rows)
        window_rows = min(total_rows // 9, 176)
        registry_rows = min(total_rows // 8, 640)
        reference_rows = min(total_rows // 8, 64)
        # In thirds of a table row, a buffered reading takes 1, a reference row 2 and a registry row 4.
        reserved_rows = window_rows + (buffer_rows + 2 * reference_rows + 4 * registry_rows) // 3 + 1
        spare_bytes = (memory_bytes - 2 * compute_min_memory(channel_count)) * with_sequence
        sequence = SequencePlan.from_budget(int(SAMPLING.memory_fraction * spare_bytes), channel_count)
        summary_bytes = (total_rows - reserved_rows) * row_bytes - sequence.nbytes
        reference_bytes = 2 * reference_rows * row_bytes // 3
        return cls(
            batch_rows, buffer_rows, window_rows, registry_rows, reference_bytes, summary_bytes, sequence
        )


def compute_min_memory(channels: int) -> int:
    """Return the smallest `memory`, in bytes, that a sketch accepts for the channel count `channels`."""
    return _MIN_ROWS * (compute_row_bytes(channels) + 8) + channels * _BYTES_PER_CHANNEL
