"""Routes batches to the streams of a gateway, and admits and evicts streams within a memory budget.

>>> import numpy as np
>>> registry = StreamRegistry(lambda device: StreamSettings(), memory_bytes=1_000_000)
>>> list(registry.add_batch(Batch("pump", ("current_a",), np.array([[8.1], [8.3]]))))
[]
>>> [(output.stream.device, output.reports[0].readings) for output in registry.flush()]
[('pump', 2)]
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from agent.diagnostics import Diagnostics
from agent.memory_plan import ChannelCounts, StreamMemoryPool, compute_min_stream_bytes
from agent.settings.stream import StreamSettings
from agent.streams.admission import Activity, AdmissionPolicy
from agent.streams.parameters import SCHEDULE
from agent.streams.processor import StreamOutput, StreamProcessor
from agent.streams.report_schedule import ReportPolicy
from agent.streams.reports import compute_max_rows, estimate_report_bytes
from summaries.core.microclusters import MAX_ABS_VALUE, Floats
from transport.limits import (
    MAX_STREAM_CHANNELS,
    MAX_STREAM_COUNTERS,
    MAX_STREAM_NAMES_BYTES,
    MAX_WIRE_NAME_CHARS,
)
from transport.readings import Batch

# A stream's schedule, and its entries in the checkpoint and the notification queue.
_BOOKKEEPING_BYTES = 3000


class StreamRegistry:
    """Owns one `StreamProcessor` for each device. Input that does not fit is rejected and counted.

    `add_batch`, `run_tick` and `flush` are generators, so that closed intervals do not accumulate in memory.
    They do their work as the caller iterates, and the caller must exhaust them.

    Args:
        get_stream_settings: Returns the settings for a device.
        memory_bytes: The budget for all streams.
        report_every_s: A fixed report interval, or None to close intervals by their size.
        read_ahead: Whether streams analyze each batch before the clock reaches it, which suits a file.
        diagnostics: Records rejected input and evictions.
        configured_devices: Glob patterns of the devices that are never evicted.
        get_source_name: Returns the name by which `configured_devices` knows a stream that was renamed.
    """

    def __init__(
        self,
        get_stream_settings: Callable[[str | None], StreamSettings],
        *,
        memory_bytes: int,
        report_every_s: float | None = None,
        read_ahead: bool = False,
        diagnostics: Diagnostics | None = None,
        configured_devices: Sequence[str] = (),
        get_source_name: Callable[[str | None], str | None] = lambda device: device,
    ) -> None:
        self.streams: dict[str | None, StreamProcessor] = {}
        self.activities: dict[str | None, Activity] = {}
        """The activity of each of `streams`."""
        self.report_policy = ReportPolicy(report_every_s)
        self._get_stream_settings = get_stream_settings
        self._is_read_ahead = read_ahead
        self._diagnostics = diagnostics or Diagnostics()
        self._pool = StreamMemoryPool(memory_bytes)
        self._admitted_channels: dict[str | None, tuple[str, ...]] = {}
        self._evicted_devices: set[str | None] = set()
        self._first_sequence_number = 0
        self._configured_devices = configured_devices
        self._get_source_name = get_source_name
        self._admission = AdmissionPolicy(self.is_configured)

    def is_configured(self, device: str | None) -> bool:
        """Return whether `device` is a source's unnamed device, or matches `configured_devices`."""
        device = self._get_source_name(device)
        return device is None or any(
            device == name or fnmatchcase(device, name) for name in self._configured_devices
        )

    def add_batch(self, batch: Batch, now_s: float = 0.0) -> Iterator[StreamOutput]:
        """Add `batch` to its device's stream, and yield the results.

        A stream runs on its readings' times if its first batch has them, and otherwise on the gateway's
        clock, whose current time is `now_s`.
        """
        if not len(batch):
            return
        if self._admitted_channels.get(batch.device) != batch.channels:
            admitted = yield from self._admit_batch(batch, now_s)
            if admitted is None:
                return
            batch = admitted
        # The stream treats these as missing.
        if out_of_range_count := np.count_nonzero(np.abs(batch.values) > MAX_ABS_VALUE):
            self._diagnostics.increment_counter("values out of range", int(out_of_range_count))
        stream = self.streams[batch.device]
        counters = self._admit_counters(stream, batch) if batch.counters else batch.counters
        self.activities[batch.device].record_readings(len(batch), now_s)
        if stream.uses_source_time and batch.times is not None:
            yield from stream.add_timed_readings(batch.channels, batch.values, batch.times, now_s, counters)
        else:
            stream.add_untimed_readings(batch.channels, batch.values, now_s, counters)

    def run_tick(self, now_s: float, unix_offset_s: float | None = None) -> Iterator[StreamOutput]:
        """Advance every stream to `now_s` on the gateway's clock, and yield the results.

        `unix_offset_s` is Unix time minus that clock, or None if the system clock is not set.
        """
        for stream in self.streams.values():
            stream.set_unix_offset(unix_offset_s)
            if output := stream.run_tick(now_s + stream.clock_offset_s):
                yield output

    def flush(self) -> Iterator[StreamOutput]:
        """Close every open interval, and yield the results."""
        for stream in self.streams.values():
            yield stream.flush()

    def pop_evicted_devices(self) -> set[str | None]:
        """Return the devices evicted since the last call."""
        devices, self._evicted_devices = self._evicted_devices, set()
        return devices

    def open_stream(
        self,
        device: str | None,
        counts: ChannelCounts,
        now_s: float,
        source_time_s: float | None,
        *,
        is_restored: bool = False,
    ) -> StreamProcessor | None:
        """Create or replace the stream of `device`.

        Args:
            device: The stream's name.
            counts: The numbers of channels to reserve memory for.
            now_s: The current time on the gateway's clock.
            source_time_s: The current time on the readings' clock, or None to use the gateway's clock.
            is_restored: Whether the previous run had the stream, which lets it use the pool's margin.

        Returns:
            The new stream, or None if the memory pool is full.
        """
        if not self._try_reserve_memory(device, counts, is_restored=is_restored):
            return None
        self.streams[device] = StreamProcessor(
            device,
            self._get_stream_settings(device),
            memory_bytes=self._pool.get_budget_bytes(device),
            read_ahead=self._is_read_ahead,
            report_policy=self.report_policy,
            gateway_s=now_s,
            source_time_s=source_time_s,
            phase_s=float(len(self.streams) // SCHEDULE.streams_per_phase),
            first_sequence_number=self._first_sequence_number,
        )
        if device not in self.activities:
            self.activities[device] = self._admission.pop_activity(device, now_s)
        for stream in self.streams.values():
            stream.stream_count = len(self.streams)
        return self.streams[device]

    def remove_stream(self, stream: StreamProcessor) -> None:
        # If the device returns, it must not reuse a sequence number.
        self._first_sequence_number = max(self._first_sequence_number, stream.next_sequence_number)
        del self.streams[stream.device], self.activities[stream.device]
        self._evicted_devices.add(stream.device)
        self._admitted_channels.pop(stream.device, None)
        self._pool.release_reservation(stream.device)

    def validate_rename(self, stream: StreamProcessor, name: str) -> None:
        """Raise ValueError if `name` is invalid, or that of a device that has sent alongside `stream`."""
        if name == stream.device or not _has_valid_names(name, stream.channels):
            raise ValueError(f"{name!r} is the stream's name already, or makes its names too long")
        other = self.activities.get(name)
        if other and stream.reading_count and stream.last_seen_s > other.first_seen_s:
            raise ValueError(f"{name!r} is another device: both have sent readings at the same time")

    def rename_stream(self, stream: StreamProcessor, name: str, now_s: float) -> StreamProcessor:
        """Replace the flushed `stream`, and any stream called `name`, with a copy of it under `name`."""
        activity = self.activities[stream.device]
        for each in filter(None, (stream, self.streams.get(name))):
            self.remove_stream(each)
        source_time_s = now_s + stream.clock_offset_s if stream.uses_source_time else None
        renamed = self.open_stream(name, stream.channel_counts, now_s, source_time_s, is_restored=True)
        if renamed is None:
            raise ValueError("there is no memory for the renamed stream; raise --memory")
        renamed.restore_state(stream.serialize_model(), stream.serialize_events())
        self.activities[name] = activity
        return renamed

    def _admit_batch(self, batch: Batch, now_s: float) -> Generator[StreamOutput, None, Batch | None]:
        """Return `batch` without the new channels that do not fit, or None if no channel remains."""
        stream = self.streams.get(batch.device)
        known_channels = stream.channels if stream else ()
        channels = tuple(dict.fromkeys(known_channels + batch.channels))
        if not _has_valid_names(batch.device, channels):
            reason = "too many channels, or a name that cannot be sent"
        elif (
            yield from self._try_prepare_stream(batch, self._count_channels(batch.device, channels), now_s)
        ):
            self._admitted_channels[batch.device] = batch.channels
            return batch
        else:
            reason = "no memory for another channel" if stream else "no memory for another stream"
        columns = [column for column, name in enumerate(batch.channels) if name in known_channels]
        self._admission.record_rejection(batch.device, len(batch), reason, now_s)
        self._record_rejection(reason, batch, is_whole_batch=not columns)
        if not columns:
            return None
        channels = tuple(batch.channels[column] for column in columns)
        return replace(batch, channels=channels, values=batch.values[:, columns])

    def _admit_counters(self, stream: StreamProcessor, batch: Batch) -> Mapping[str, Floats]:
        """Return the running totals of `batch`, without the new ones that exceed the stream's limit."""
        for name in batch.counters:
            if name in stream.counter_names:
                continue
            if len(stream.counter_names) < MAX_STREAM_COUNTERS and _has_valid_names(None, (name,)):
                stream.add_counter(name)
            else:
                self._diagnostics.increment_counter("values of running totals beyond the limit", len(batch))
        return {name: values for name, values in batch.counters.items() if name in stream.counter_names}

    def _count_channels(self, device: str | None, channels: tuple[str, ...]) -> ChannelCounts:
        return ChannelCounts(
            len(channels), sum(map(self._get_stream_settings(device).is_feature_channel, channels))
        )

    def _try_prepare_stream(
        self, batch: Batch, counts: ChannelCounts, now_s: float
    ) -> Generator[StreamOutput, None, bool]:
        """Open or extend the stream of `batch`, and return whether it fits.

        Yields the final output of a stream that is evicted or replaced.
        """
        device, previous = batch.device, self.streams.get(batch.device)
        if not self._try_reserve_memory(device, counts):
            for victim in self._admission.list_victims(device, len(batch), self.activities, now_s):
                yield self.streams[victim].flush()
                self.remove_stream(self.streams[victim])
                self._diagnostics.increment_counter("silent streams forgotten to make room")
                if self._try_reserve_memory(device, counts):
                    break
            else:
                return False
        source_time_s = None if batch.times is None else float(batch.times[0])
        if previous and (previous.reading_count or (not previous.uses_source_time and source_time_s is None)):
            return True
        stream = self.open_stream(device, counts, now_s, source_time_s)
        if previous and stream:  # It was restored, and its first batch determines its clock.
            yield previous.flush()
            stream.copy_state_from(previous)
        return stream is not None

    def _try_reserve_memory(
        self, device: str | None, counts: ChannelCounts, *, is_restored: bool = False
    ) -> bool:
        previous_bytes = self._pool.default_budget_bytes
        # If the storage fails, each stream may keep one fully merged report in RAM.
        report_bytes = estimate_report_bytes(counts.total, compute_max_rows(counts.total))
        min_bytes = compute_min_stream_bytes(max(counts.features, 1))
        overhead_bytes = _BOOKKEEPING_BYTES + report_bytes + counts.record_only_bytes
        if not self._pool.try_reserve(
            device, min_bytes=min_bytes, overhead_bytes=overhead_bytes, is_restored=is_restored
        ):
            return False
        if self._pool.default_budget_bytes < previous_bytes:
            for stream in self.streams.values():
                stream.shrink_memory(self._pool.get_budget_bytes(stream.device))
        return True

    def _record_rejection(self, reason: str, batch: Batch, *, is_whole_batch: bool) -> None:
        self._diagnostics.increment_counter(reason, len(batch))
        subject = "Readings" if is_whole_batch else "New channels"
        self._diagnostics.set_fault(
            reason,
            f"{subject} of {batch.device or 'a source'!r:.80} are refused: {reason}. Ignore what you do not "
            f"need, keep a stream within {MAX_STREAM_CHANNELS} channels, or raise --memory.",
        )


def _has_valid_names(device: str | None, channels: tuple[str, ...]) -> bool:
    names = (device or "", *channels)
    if len(channels) > MAX_STREAM_CHANNELS or max(map(len, names)) > MAX_WIRE_NAME_CHARS:
        return False
    try:
        encoded = "".join(names).encode()
    except UnicodeEncodeError:
        return False
    return len(encoded) <= MAX_STREAM_NAMES_BYTES and b"\0" not in encoded
