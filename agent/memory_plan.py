"""Divides the memory budget, from the whole process down to one stream.

1. `plan_process_memory`: the process's peak resident size, into receive queues and the gateway.
2. `plan_gateway_memory`: the gateway's budget, into streams, outbox and notifications.
3. `StreamMemoryPool`: the streams' budget, among the streams as they appear.
4. `plan_stream_memory`: one stream's budget, into its sketch, baseline, pending readings and open interval.

>>> plan = plan_process_memory(64 * MIB, resident_bytes=35 * MIB, source_count=1)
>>> plan.queue_bytes <= MIB < plan.gateway_bytes
True
>>> pool = StreamMemoryPool(1_000_000)
>>> pool.try_reserve("a", min_bytes=50_000, overhead_bytes=5000), pool.get_budget_bytes("a")
(True, 500000)
>>> pool.try_reserve("b", min_bytes=1_240_000, overhead_bytes=10_000)
False
"""

import math
import resource
import sys
from pathlib import Path

import msgspec

from summaries.novelty.baseline import compute_mixture_bytes_range
from summaries.sketch import Sketch
from summaries.units import KIB, MIB
from transport.errors import UserError

# The process.

UPLINK_QUEUE_BYTES = 128 * KIB
# Library code that is paged in on first use, the scratch arrays of one update or reclustering,
# and allocator fragmentation. The system tests check the whole process against these values.
_WORKING_BYTES = 16 * MIB + 512 * KIB
# OpenSSL's handshake code and buffers.
_TLS_WORKING_BYTES = 3 * MIB
_DECODER_BYTES = 512 * KIB
# Decoders can retain this much more in all, from the working memory, and a fraction of a large budget.
_SHARED_DECODER_BYTES, _DECODER_FRACTION, _DECODER_FRACTION_ABOVE_BYTES = 768 * KIB, 0.1, 64 * MIB
# The minimum holds about two seconds of a serial port's input at 921,600 baud.
_MIN_QUEUE_BYTES = 192 * KIB
_MAX_QUEUE_BYTES = MIB
# A queue refills while its previous contents are being decoded.
_BUFFERS_PER_QUEUE = 2
_QUEUE_FRACTION = 0.05
# The resident size varies between starts, and the budget that the error suggests must work at the next one.
_START_VARIATION_BYTES = 512 * KIB

# The gateway.

MIN_GATEWAY_BYTES = MIB
SQLITE_CACHE_BYTES = 128 * KIB
COMMIT_THRESHOLD_BYTES = 128 * KIB
"""The checkpoint commits once this many bytes are uncommitted."""
_OUTBOX_INDEX_FRACTION = 0.04
# Allocated twice: for pending reports and for sealed ones.
_UNSAVED_REPORTS_FRACTION = 0.02
_NOTIFICATIONS_FRACTION = 0.05
_STREAMS_FRACTION = 1 - _OUTBOX_INDEX_FRACTION - 2 * _UNSAVED_REPORTS_FRACTION - _NOTIFICATIONS_FRACTION

# The stream pool.

_MAX_STREAM_BYTES = MIB
# Streams at their minimum need less scratch memory than large ones, so they can exceed the pool by this.
_OVERDRAFT_FRACTION, _MAX_OVERDRAFT_BYTES = 0.25, 2 * MIB + 256 * KIB
# The pool varies between starts, and the streams that fitted in one run must fit in the next.
_RESTORE_MARGIN_FRACTION = 0.04
# Large steps make resizing rare. Budgets up to _SMALL_STREAM_BYTES shrink in smaller steps.
_COARSE_SHRINK_FACTOR, _FINE_SHRINK_FACTOR = 0.75, 0.9
_SMALL_STREAM_BYTES = 128 * KIB

# One stream.

# The Python objects of a stream and its sketch, and the fault detector apart from its mixture.
_STREAM_OVERHEAD_BYTES = 20 * KIB
_RECORD_ONLY_CHANNEL_BYTES = 512
_CHANNEL_OVERHEAD_BYTES = 1536
_SKETCH_FRACTION, _PENDING_FRACTION, _INTERVAL_FRACTION = 0.7, 0.08, 0.13
# Beyond its minimum, the baseline's mixture takes up to this fraction, partly from the sketch.
_MIXTURE_FRACTION = 0.25
# One minute of six channels at 1 Hz, so that a gateway with many streams processes them only at checkpoints.
_MIN_PENDING_BYTES = 3600
# Above these maxima, more memory improves neither speed nor resolution.
_MAX_PENDING_BYTES = 256 * KIB
_MIN_INTERVAL_ROWS, _MAX_INTERVAL_ROWS = 8, 1024
# A mode's timing model takes under 1 KB. The overhead covers the minimum count.
_MIN_TIMING_MODES, _MAX_TIMING_MODES, _BUDGET_BYTES_PER_TIMING_MODE = 3, 16, 32 * KIB


class ProcessMemoryPlan(msgspec.Struct, frozen=True):
    queue_bytes: int
    """The capacity of each source's queue of received, undecoded data."""
    gateway_bytes: int
    """The budget to pass to `plan_gateway_memory`."""
    decoder_bytes: int
    """What each source's decoder can retain before it is reset."""


class GatewayMemoryPlan(msgspec.Struct, frozen=True):
    streams_bytes: int
    """The size of the `StreamMemoryPool`."""
    outbox_index_bytes: int
    unsaved_reports_bytes: int
    """For reports that stay in RAM because the storage has failed."""
    notifications_bytes: int
    """For queued state, event and interval messages."""


class ChannelCounts(msgspec.Struct, frozen=True):
    total: int
    features: int
    """The channels that are clustered and scored. A record-only channel takes far less memory."""

    @property
    def record_only_bytes(self) -> int:
        return _RECORD_ONLY_CHANNEL_BYTES * (self.total - self.features)


class StreamMemoryPlan(msgspec.Struct, frozen=True):
    sketch_bytes: int
    mixture_bytes: int
    pending_bytes: int
    """The size at which pending readings are processed without further delay."""
    interval_rows: int
    """The maximum number of micro-clusters in the open interval."""
    timing_mode_count: int
    """The maximum number of modes whose timing is modelled."""


def measure_baseline_bytes() -> int:
    """Return the process's resident size, plus the working memory of TLS if `ssl` is imported."""
    return measure_resident_bytes() + (_TLS_WORKING_BYTES if "ssl" in sys.modules else 0)


def measure_resident_bytes() -> int:
    if sys.platform == "linux":
        # On Linux, getrusage reports a peak that is inherited from the parent process.
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def plan_process_memory(budget_bytes: int, *, resident_bytes: int, source_count: int) -> ProcessMemoryPlan:
    """Divide the process's budget between the receive queues and the gateway.

    Args:
        budget_bytes: The limit on the process's peak resident size.
        resident_bytes: The result of `measure_baseline_bytes`, after all libraries are loaded.
        source_count: The number of input sources.

    Raises:
        UserError: If `budget_bytes` is too small. The message gives the minimum.
    """
    buffer_count = _BUFFERS_PER_QUEUE * max(source_count, 1)
    fixed_bytes = resident_bytes + _WORKING_BYTES + 2 * UPLINK_QUEUE_BYTES + source_count * _DECODER_BYTES
    min_bytes = fixed_bytes + buffer_count * _MIN_QUEUE_BYTES + MIN_GATEWAY_BYTES
    if budget_bytes < min_bytes:
        min_mib = math.ceil((min_bytes + _START_VARIATION_BYTES) / MIB)
        raise UserError(
            f"A memory budget of {budget_bytes / MIB:.3g} MiB is too small: it covers the whole process, and "
            f"the libraries take {resident_bytes / MIB:.0f} MiB. Give at least --memory {min_mib}MiB."
        )
    extra_bytes = int(_QUEUE_FRACTION * (budget_bytes - min_bytes) / buffer_count)
    queue_bytes = min(_MIN_QUEUE_BYTES + extra_bytes, _MAX_QUEUE_BYTES)
    gateway_bytes = budget_bytes - fixed_bytes - buffer_count * queue_bytes
    large_bytes = int(
        _DECODER_FRACTION
        * min(max(budget_bytes - _DECODER_FRACTION_ABOVE_BYTES, 0), gateway_bytes - MIN_GATEWAY_BYTES)
    )
    decoder_bytes = _DECODER_BYTES + (_SHARED_DECODER_BYTES + large_bytes) // max(source_count, 1)
    return ProcessMemoryPlan(queue_bytes, gateway_bytes - large_bytes, decoder_bytes)


def plan_gateway_memory(memory_bytes: int) -> GatewayMemoryPlan:
    """Divide `memory_bytes`, less the state store's fixed buffers, among the gateway's components."""
    available_bytes = memory_bytes - SQLITE_CACHE_BYTES - COMMIT_THRESHOLD_BYTES
    return GatewayMemoryPlan(
        streams_bytes=int(_STREAMS_FRACTION * available_bytes),
        outbox_index_bytes=int(_OUTBOX_INDEX_FRACTION * available_bytes),
        unsaved_reports_bytes=int(_UNSAVED_REPORTS_FRACTION * available_bytes),
        notifications_bytes=int(_NOTIFICATIONS_FRACTION * available_bytes),
    )


class StreamMemoryPool:
    """Divides `pool_bytes` equally among streams, and shrinks every budget before it rejects a stream."""

    def __init__(self, pool_bytes: int) -> None:
        self._pool_bytes = pool_bytes
        self._min_bytes: dict[str | None, int] = {}
        self._overhead_bytes: dict[str | None, int] = {}
        self._free_bytes = pool_bytes + min(int(_OVERDRAFT_FRACTION * pool_bytes), _MAX_OVERDRAFT_BYTES)
        """What would remain if every stream had its minimum."""
        self.default_budget_bytes = min(_MAX_STREAM_BYTES, pool_bytes // 2)
        """The budget of each stream whose minimum is lower. It never increases within a run."""

    def get_budget_bytes(self, device: str | None) -> int:
        return max(self.default_budget_bytes, self._min_bytes[device])

    def try_reserve(
        self, device: str | None, *, min_bytes: int, overhead_bytes: int, is_restored: bool = False
    ) -> bool:
        """Create or replace the reservation of `device`, and return whether it fits.

        `overhead_bytes` comes from the pool, but is not part of the stream's budget. A stream that
        `is_restored` from the previous run can also use a small margin.
        """
        extra_bytes = min_bytes + overhead_bytes - self._get_reserved_bytes(device)
        if extra_bytes > max(self._free_bytes + is_restored * _RESTORE_MARGIN_FRACTION * self._pool_bytes, 0):
            return False
        self._min_bytes[device], self._overhead_bytes[device] = min_bytes, overhead_bytes
        self._free_bytes -= extra_bytes
        available_bytes = self._pool_bytes - sum(self._overhead_bytes.values())
        available_bytes = max(available_bytes, sum(self._min_bytes.values()))
        while sum(map(self.get_budget_bytes, self._min_bytes)) > available_bytes:
            is_large = self.default_budget_bytes > _SMALL_STREAM_BYTES
            factor = _COARSE_SHRINK_FACTOR if is_large else _FINE_SHRINK_FACTOR
            self.default_budget_bytes = int(self.default_budget_bytes * factor)
        return True

    def release_reservation(self, device: str | None) -> None:
        self._free_bytes += self._get_reserved_bytes(device)
        del self._min_bytes[device], self._overhead_bytes[device]

    def _get_reserved_bytes(self, device: str | None) -> int:
        return self._min_bytes.get(device, 0) + self._overhead_bytes.get(device, 0)


def compute_min_stream_bytes(channel_count: int) -> int:
    """Return the smallest budget in which a stream of `channel_count` channels can run."""
    sketch_bytes = Sketch.least_memory(channel_count) / (1 - _PENDING_FRACTION - _INTERVAL_FRACTION)
    return _compute_overhead_bytes(channel_count) + int(sketch_bytes) + 1


def plan_stream_memory(memory_bytes: int, channel_count: int) -> StreamMemoryPlan:
    """Divide one stream's budget. A `memory_bytes` below the stream's minimum is raised to it."""
    budget_bytes = max(memory_bytes, compute_min_stream_bytes(channel_count))
    available_bytes = budget_bytes - _compute_overhead_bytes(channel_count)
    pending_bytes = int(_PENDING_FRACTION * available_bytes)
    row_count = int(_INTERVAL_FRACTION * available_bytes) // (24 * (1 + channel_count))
    min_mixture_bytes, max_mixture_bytes = compute_mixture_bytes_range(channel_count)
    min_sketch_bytes = Sketch.least_memory(channel_count)
    shared_bytes = int((1 - _PENDING_FRACTION - _INTERVAL_FRACTION) * available_bytes)
    extra_bytes = min(
        max_mixture_bytes - min_mixture_bytes, int(_MIXTURE_FRACTION * (shared_bytes - min_sketch_bytes))
    )
    return StreamMemoryPlan(
        sketch_bytes=max(
            min_sketch_bytes, min(int(_SKETCH_FRACTION * available_bytes), shared_bytes - extra_bytes)
        ),
        mixture_bytes=min_mixture_bytes + max(0, extra_bytes),
        pending_bytes=min(max(pending_bytes, _MIN_PENDING_BYTES), _MAX_PENDING_BYTES),
        interval_rows=min(max(row_count, _MIN_INTERVAL_ROWS), _MAX_INTERVAL_ROWS),
        timing_mode_count=min(
            max(budget_bytes // _BUDGET_BYTES_PER_TIMING_MODE, _MIN_TIMING_MODES), _MAX_TIMING_MODES
        ),
    )


def _compute_overhead_bytes(channel_count: int) -> int:
    min_mixture_bytes, _ = compute_mixture_bytes_range(channel_count)
    return _STREAM_OVERHEAD_BYTES + _CHANNEL_OVERHEAD_BYTES * channel_count + min_mixture_bytes
