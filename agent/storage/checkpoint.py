"""The checkpoint policy: which records to save and when, so that a power cut loses under a minute.

Open intervals are small, and are saved every minute. A stream's model is large, so it is saved every
hour, when it gains a mode, and at a clean shutdown, within a write rate that limits flash wear.
This module only stages changes in the store. The gateway commits them.
"""

import json
import logging
import math
import zlib
from collections.abc import Collection, Iterable, Iterator

import msgspec

from agent.clock import RunClockOffset
from agent.diagnostics import Diagnostics
from agent.memory_plan import ChannelCounts
from agent.storage import file_progress, remote_state
from agent.storage.state_store import StateStore
from agent.streams.admission import Activity
from agent.streams.processor import StreamProcessor
from agent.streams.registry import StreamRegistry
from agent.streams.report_schedule import compute_next_tick
from summaries.units import DAY_S, HOUR_S
from transport.bindings import Bindings

log = logging.getLogger(__name__)

_GATEWAY_KEY, _COMMAND_RESULTS_KEY, _BINDINGS_KEY = "gateway", "obeyed", "bindings"
_STREAM_PREFIX, _OPEN_INTERVAL_PREFIX, _MODEL_PREFIX = "stream/", "open/", "learned/"
# Reports are excluded: the stale copy of an outbox would overlap reports that were sent since.
_BACKUP_PREFIXES = (
    _GATEWAY_KEY,
    _COMMAND_RESULTS_KEY,
    _BINDINGS_KEY,
    _STREAM_PREFIX,
    _MODEL_PREFIX,
    file_progress.KEY_PREFIX,
    remote_state.KEY,
)

type CommandResults = dict[str, str | None]
"""The error message of each executed command, or None for success, by command id."""


class CheckpointParameters(msgspec.Struct, frozen=True):
    """The trade-off between data loss at a power cut and flash wear."""

    interval_s: float = 55.0
    """Under the guaranteed minute, with a margin for a late tick and slow storage."""
    model_interval_s: float = HOUR_S
    model_bytes_per_s: int = 60
    """The mean write rate of one stream's model: 5 MB a day, which SQLite writes twice."""
    model_burst_s: float = 8 * HOUR_S
    """How far new modes can advance saves beyond that rate, so that a power cut does not renumber them."""
    backup_interval_bounds_s: tuple[float, float] = (600.0, DAY_S)
    """Within these bounds, the interval is the gateway's age, since a young model changes fast."""


_PARAMETERS = CheckpointParameters()


class GatewayRecord(msgspec.Struct):
    """The gateway's own state, which every commit includes."""

    name: str
    clock_s: float = 0.0
    run_offsets: list[RunClockOffset] = msgspec.field(default=[], name="epochs")
    outbox_cursor: tuple[list[list[int]], int] = msgspec.field(default_factory=lambda: ([], 0), name="outbox")
    """The first two fields of an `OutboxCursor`."""
    budget_balance_bytes: float | None = msgspec.field(default=None, name="allowance_bytes")
    run_totals: dict[str, int] = {}
    """The number of readings that each recent run has put in the outbox, oldest run first."""
    accepted_gaps: dict[str, int] = {}
    """By store id, the number of missing readings that the archive cannot supply."""
    counters: dict[str, int] = {}


class _StreamRecord(msgspec.Struct):
    device: str | None
    channel_count: int = msgspec.field(name="channels")
    source_time_s: float | None = msgspec.field(name="own_time_s")
    """The stream's clock, if it uses its readings' timestamps."""
    event_data: bytes = msgspec.field(name="alarms")
    activity: Activity | None = None
    """None in a record of version 0.1."""
    feature_count: int | None = None


class _SaveStatus(msgspec.Struct):
    """What the store holds of one stream."""

    model_due_s: float
    next_write_s: float
    """The time at which the mean rate of past model writes falls to `model_bytes_per_s`."""
    stream_record: bytes = b""
    open_reading_count: int = 0
    model_reading_count: int = 0
    max_mode_id: int = 0


class Checkpoint:
    """Reads and stages the gateway's records, and tracks which of them are out of date.

    Args:
        store: Holds the records.
        diagnostics: Receives the faults found during a restore.
    """

    def __init__(self, store: StateStore, diagnostics: Diagnostics) -> None:
        self._store = store
        self._diagnostics = diagnostics
        self._statuses: dict[str | None, _SaveStatus] = {}
        self._backup_s = -math.inf
        self._is_backup_stale = False

    def load_gateway_record(self, name: str) -> GatewayRecord:
        """Return the saved record, or a new one. A file of a gateway other than `name` is quarantined."""
        data = self._store.get_value(_GATEWAY_KEY)
        record = msgspec.msgpack.decode(data, type=GatewayRecord) if data else GatewayRecord(name)
        if record.name == name:
            return record
        # If the storage was cloned, the other gateway will publish these readings itself.
        path = self._store.quarantine_file("renamed")
        self._store.delete_backup()
        self._diagnostics.set_fault(
            "renamed",
            f"The state directory belongs to the gateway {record.name!r}, so {name!r} starts empty. The old "
            f"state is kept{f' as {path}' if path else ''}. "
            "To send its backlog, restore it under the old name.",
        )
        return GatewayRecord(name)

    def save_gateway_record(self, record: GatewayRecord) -> None:
        self._store.put_value(_GATEWAY_KEY, msgspec.msgpack.encode(record))

    def load_bindings(self) -> Bindings:
        return Bindings.from_bytes(self._store.get_value(_BINDINGS_KEY))

    def save_bindings(self, bindings: Bindings) -> None:
        """Stage `bindings` if they have changed."""
        if bindings.has_unsaved_changes:
            self._store.put_value(_BINDINGS_KEY, bindings.to_bytes())
            bindings.has_unsaved_changes = False

    def load_command_results(self) -> CommandResults:
        data = self._store.get_value(_COMMAND_RESULTS_KEY)
        return msgspec.msgpack.decode(data, type=dict[str, str | None]) if data else {}

    def save_command_results(self, results: CommandResults) -> None:
        self._store.put_value(_COMMAND_RESULTS_KEY, msgspec.msgpack.encode(results))

    def pop_open_intervals(self) -> Iterator[bytes]:
        """Yield and delete each record from `save_open_interval`. Store it elsewhere before committing."""
        for key in self._store.list_keys(_OPEN_INTERVAL_PREFIX):
            data = self._store.get_value(key)
            self._store.delete_key(key)
            if data:
                yield data

    def save_open_interval(self, device: str | None, data: bytes) -> None:
        self._store.put_value(_build_key(_OPEN_INTERVAL_PREFIX, device), data)

    def delete_open_interval(self, device: str | None) -> None:
        self._store.delete_key(_build_key(_OPEN_INTERVAL_PREFIX, device))

    def restore_streams(self, registry: StreamRegistry, now_s: float) -> None:
        """Open the saved streams in `registry` at `now_s`. Transient ones come last, and may not fit."""

        def read_record(key: str) -> _StreamRecord | None:
            data = self._store.get_value(key)
            return msgspec.msgpack.decode(data, type=_StreamRecord) if data else None

        def compute_priority(key: str) -> tuple[bool, bool, float]:
            if (record := read_record(key)) is None:
                return False, False, 0.0
            if record.activity is None:  # The size of its model grows with its number of readings.
                model = self._store.get_value(_build_key(_MODEL_PREFIX, record.device))
                return registry.is_configured(record.device), True, len(model or b"")
            return (
                registry.is_configured(record.device),
                record.activity.is_established,
                record.activity.last_seen_s,
            )

        for key in sorted(self._store.list_keys(_STREAM_PREFIX), key=compute_priority, reverse=True):
            if record := read_record(key):
                self._restore_stream(record, registry, now_s)

    def has_unsaved_readings(self, stream: StreamProcessor, now_s: float) -> bool:
        """Whether `stream` has had readings since the last `save_stream_record`."""
        return stream.reading_count != self._get_status(stream, now_s).open_reading_count

    def save_stream_record(self, stream: StreamProcessor, activity: Activity, now_s: float) -> None:
        """Stage the clock, events and `activity` of `stream` if changed, and mark its readings as saved."""
        status = self._get_status(stream, now_s)
        status.open_reading_count = stream.reading_count
        source_time_s = stream.now_s if stream.uses_source_time else None
        record = _StreamRecord(
            stream.device,
            len(stream.channels),
            source_time_s,
            stream.serialize_events(),
            activity.to_checkpoint(),
            stream.channel_counts.features,
        )
        if (data := msgspec.msgpack.encode(record)) != status.stream_record:
            self._store.put_value(_build_key(_STREAM_PREFIX, stream.device), data)
            status.stream_record = data

    def has_unsaved_model(self, stream: StreamProcessor, now_s: float) -> bool:
        """Whether `stream` has had readings or a command since the last `save_model`."""
        status = self._get_status(stream, now_s)
        return stream.reading_count != status.model_reading_count or stream.has_unsaved_command

    def is_model_due(self, stream: StreamProcessor, now_s: float) -> bool:
        """Whether the model of `stream` should be saved at `now_s`, within the write rate."""
        status = self._get_status(stream, now_s)
        if stream.has_unsaved_command:
            return True
        is_rate_limited = status.next_write_s > now_s + _PARAMETERS.model_burst_s
        if stream.reading_count == status.model_reading_count or is_rate_limited:
            return False
        return now_s >= status.model_due_s or _get_max_mode_id(stream) > status.max_mode_id

    def save_model(self, stream: StreamProcessor, now_s: float) -> None:
        """Stage the compressed model of `stream`, and schedule its next save."""
        status = self._get_status(stream, now_s)
        data = zlib.compress(stream.serialize_model(), level=1)
        self._store.put_value(_build_key(_MODEL_PREFIX, stream.device), data)
        self._is_backup_stale = True
        cost_s = len(data) / _PARAMETERS.model_bytes_per_s
        status.next_write_s = max(status.next_write_s, now_s) + cost_s
        status.model_due_s = now_s + max(_PARAMETERS.model_interval_s, cost_s)
        status.model_reading_count, status.max_mode_id = stream.reading_count, _get_max_mode_id(stream)

    def write_backup(self, now_s: float, *, force: bool = False) -> None:
        """After a commit, back up the models if one has changed and a backup is due, or with `force`."""
        min_s, max_s = _PARAMETERS.backup_interval_bounds_s
        is_due = now_s >= self._backup_s + min(max(self._backup_s, min_s), max_s)
        if force or (is_due and self._is_backup_stale):
            self._store.write_backup(_BACKUP_PREFIXES)
            self._backup_s, self._is_backup_stale = now_s, False

    def delete_streams(self, devices: Iterable[str | None]) -> None:
        for device in devices:
            self._statuses.pop(device, None)
            for prefix in (_STREAM_PREFIX, _MODEL_PREFIX):
                self._store.delete_key(_build_key(prefix, device))

    def discard_uncommitted(self) -> None:
        """Free the staged stream records after a failed commit. They are rebuilt after recovery."""
        self._store.discard_uncommitted(_OPEN_INTERVAL_PREFIX, _MODEL_PREFIX, _STREAM_PREFIX)
        self._statuses.clear()

    def _get_status(self, stream: StreamProcessor, now_s: float) -> _SaveStatus:
        """Return the status of `stream`. A new one starts its schedule at `now_s`."""
        if stream.device not in self._statuses:
            self._statuses[stream.device] = _SaveStatus(now_s + _PARAMETERS.model_interval_s, now_s)
        return self._statuses[stream.device]

    def _restore_stream(self, record: _StreamRecord, registry: StreamRegistry, now_s: float) -> None:
        counts = ChannelCounts(
            record.channel_count,
            record.channel_count if record.feature_count is None else record.feature_count,
        )

        def open_stream() -> StreamProcessor | None:
            return registry.open_stream(record.device, counts, now_s, record.source_time_s, is_restored=True)

        if (stream := open_stream()) is None:
            if record.activity and not record.activity.is_established:
                self.delete_streams([record.device])
            else:
                self._diagnostics.increment_counter("saved streams left out for lack of memory")
                log.warning(
                    "The saved stream %.80r does not fit in --memory.",
                    record.device,
                    extra={"fault": "left out"},
                )
            return
        try:
            compressed = self._store.get_value(_build_key(_MODEL_PREFIX, record.device))
            stream.restore_state(compressed and zlib.decompress(compressed), record.event_data)
            self._get_status(stream, now_s).max_mode_id = _get_max_mode_id(stream)
        except ValueError as error:
            self._diagnostics.set_fault(
                "unreadable", f"The stream {record.device!r} has to learn again: {error}"
            )
            open_stream()  # Replaces the partly restored stream.
        activity = record.activity or Activity(now_s, now_s, stream.learned_reading_count)
        registry.activities[record.device] = msgspec.structs.replace(
            activity, last_seen_s=min(activity.last_seen_s, now_s)
        )


def select_due_streams(
    streams: Collection[StreamProcessor], previous_s: float, now_s: float
) -> list[StreamProcessor] | None:
    """Return the `streams` whose checkpoint falls after `previous_s` and by `now_s`.

    Returns:
        None if no checkpoint is due. An empty list means that only the gateway's own record is due.
    """
    phases_s = {0.0, *(stream.phase_s for stream in streams)}
    interval_s = _PARAMETERS.interval_s
    due_phases_s = {
        phase_s for phase_s in phases_s if compute_next_tick(previous_s, interval_s, phase_s) <= now_s
    }
    return [stream for stream in streams if stream.phase_s in due_phases_s] if due_phases_s else None


def _build_key(prefix: str, device: str | None) -> str:
    return prefix + json.dumps(device)


def _get_max_mode_id(stream: StreamProcessor) -> int:
    return max((mode.id for mode in stream.get_modes()), default=0)
