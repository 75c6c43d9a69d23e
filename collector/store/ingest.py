"""Report ingestion with deduplication. A batch's intervals and receipts commit in one transaction."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, bindparam, func, select
from sqlalchemy.exc import DBAPIError

from collector.parameters import GATEWAY_HEALTH
from collector.store import rollup
from collector.store.database import UNAVAILABLE_ERRORS, Store, build_upsert, format_database_error
from collector.store.gateways import lock_gateways
from collector.store.grouping import assign_group
from collector.store.queries import StreamMetadata
from collector.store.receipts import (
    ReceiptsByGateway,
    StreamKey,
    load_gateway_receipts,
    load_receipts,
    save_receipts,
    select_by_keys,
)
from collector.store.schema import events, gateways, intervals, quarantine, streams
from collector.store.stream_changes import read_former_names
from transport.limits import MAX_PAYLOAD_BYTES, MIN_TIMESTAMP_S
from transport.protocol.receipts import (
    DeduplicationResult,
    ReceiptQuery,
    Receipts,
    SequenceRange,
    record_stream_report,
)
from transport.protocol.report import Event, Report, StreamReport, merge_events
from transport.protocol.report_codec import SendTimeBound, decode_report_with_summaries
from transport.protocol.schema import InvalidMessageError

MAX_QUARANTINED_PER_GATEWAY = 20
_MAX_BATCH_REPORTS = 1000
_UPDATED_GATEWAY_COLUMNS = (
    "heard_s", "pace_s", "clock_uncertain", "clock_ahead_s", "counters", "month", "month_bytes",
)  # fmt: skip


class _ReceivedEvent(NamedTuple):
    stream_id: int
    event: Event
    received_s: float


class ReceivedReport(NamedTuple):
    gateway: str
    """The name in the topic, which the broker's ACL authorizes."""
    payload: bytes
    received_s: float
    send_time_bound: SendTimeBound | None = None


class _ValidReport(NamedTuple):
    report: Report
    summaries: Sequence[bytes]
    """The encoded totals and rows of each of `report.streams`. Re-encoding would round them twice."""


type _DecodeResult = tuple[ReceivedReport, _ValidReport | str]
"""A received report with its decoded content, or with the reason to quarantine it."""


def store_reports(store: Store, reports: Iterable[ReceivedReport]) -> Counter[str]:
    """Decode, deduplicate and store reports. Calling it again with the same reports counts nothing twice.

    Args:
        store: The destination.
        reports: Encoded reports in any order. Invalid ones are quarantined.

    Returns:
        The number of reports with each outcome: "stored", "repeated", "preview" or "set_aside".

    Raises:
        OperationalError, InterfaceError: The store is unavailable. The call can be retried.
    """
    outcomes: Counter[str] = Counter()
    for batch in batched(reports, _MAX_BATCH_REPORTS, strict=False):
        outcomes += _commit_or_bisect(store, [(received, _decode_payload(received)) for received in batch])
    return outcomes


def read_receipts(store: Store, names: Collection[str], keys: Iterable[StreamKey] = ()) -> ReceiptsByGateway:
    """Return the committed receipts of the gateways in `names`, with the ranges of the streams in `keys`."""
    with store.begin_read() as connection:
        return load_gateway_receipts(connection, names, keys)


def store_run_totals(
    store: Store, queries: Sequence[tuple[str, ReceiptQuery]]
) -> dict[str, dict[str, Receipts]]:
    """Record the totals in each (gateway, query) of `queries`, and return `read_receipts` of the gateways."""
    names = {gateway for gateway, _ in queries}
    keys = {
        (gateway, report_id.run, sequence_range.device)
        for gateway, query in queries
        for report_id in query.report_ids
        for sequence_range in report_id.ranges
    }
    receipts = read_receipts(store, names, keys)
    totals = [(gateway, *total) for gateway, query in queries for total in query.run_totals.items()]
    # Usually every reading has arrived, and nothing is written.
    totals = [
        (gateway, run, count)
        for gateway, run, count in totals
        if receipts[gateway].get(run, Receipts()).record_total(count)
    ]
    if not totals:
        return receipts
    with store.begin_write() as connection:
        lock_gateways(connection, {gateway for gateway, _, _ in totals})
        changed = load_receipts(connection, {(gateway, run, None) for gateway, run, _ in totals})
        for gateway, run, count in totals:
            changed[gateway][run].record_total(count)
        save_receipts(connection, changed)
    return read_receipts(store, names, keys)


def format_month(unix_s: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(unix_s))


def _decode_payload(received: ReceivedReport) -> _ValidReport | str:
    """Return the decoded report, or the reason to quarantine it."""
    try:
        report, summaries = decode_report_with_summaries(
            received.payload,
            gateway=received.gateway,
            received_s=received.received_s,
            bound=received.send_time_bound,
        )
    except InvalidMessageError as error:
        return str(error)
    except (ArithmeticError, ValueError) as error:
        return f"cannot be stored: {error}"
    return _ValidReport(report, summaries)


def _commit_or_bisect(store: Store, results: Sequence[_DecodeResult]) -> Counter[str]:
    """Commit `results`. On a data error, bisect them to isolate the failing report, and quarantine it."""
    try:
        return _commit_batch(store, results)
    except UNAVAILABLE_ERRORS:
        raise
    except (DBAPIError, ArithmeticError, ValueError) as error:
        if half := len(results) // 2:
            return _commit_or_bisect(store, results[:half]) + _commit_or_bisect(store, results[half:])
        cause = format_database_error(error) if isinstance(error, DBAPIError) else str(error)
        ((received, _),) = results
        return _commit_batch(store, [(received, f"cannot be stored: {cause}")])


def _commit_batch(store: Store, results: Sequence[_DecodeResult]) -> Counter[str]:
    with store.begin_write() as connection:
        batch = _IngestBatch(connection, results)
        outcomes = Counter(batch.add_report(received, decoded) for received, decoded in results)
        batch.save_changes()
    return outcomes


@dataclass(slots=True)
class _StreamRow:
    id: int
    metadata: StreamMetadata
    newest_s: float
    reports_since_rollup: int
    pruned_s: float
    no_open_events_s: float | None = None
    """The end time of the stream's newest report, if it is in this batch and has `open_events == 0`."""


class _IngestBatch:
    """A unit of work: loads the affected rows, updates them in memory, and writes each table in bulk."""

    def __init__(self, connection: Connection, results: Sequence[_DecodeResult]) -> None:
        self._connection = connection
        reports = [decoded.report for _, decoded in results if not isinstance(decoded, str)]
        self._gateways = lock_gateways(connection, {received.gateway for received, _ in results})
        self._receipts = load_receipts(
            connection, {key for report in reports for key in _list_stream_keys(report)}
        )
        self._former_names = read_former_names(connection, self._gateways.keys())
        self._streams = self._load_streams(
            dict.fromkeys(
                self._get_stream_key(report, stream) for report in reports for stream in report.streams
            )
        )
        self._intervals: list[dict[str, Any]] = []
        self._events: list[_ReceivedEvent] = []
        self._quarantined: list[dict[str, Any]] = []

    def add_report(self, received: ReceivedReport, decoded: _ValidReport | str) -> str:
        """Apply one report in memory, and return its outcome."""
        gateway = self._gateways[received.gateway]
        _add_month_bytes(gateway, received)
        if isinstance(decoded, str):
            return self._quarantine_report(received, decoded)
        report = decoded.report
        _update_gateway_row(gateway, report, received.received_s)
        for stream_report in report.streams:
            stream = self._streams[self._get_stream_key(report, stream_report)]
            self._update_stream_status(stream, stream_report, received.received_s)
        return "preview" if report.preview else self._add_new_intervals(received, decoded)

    def save_changes(self) -> None:
        execute = self._connection.execute
        changes = [
            {"key": name} | {column: row[column] for column in _UPDATED_GATEWAY_COLUMNS}
            for name, row in self._gateways.items()
        ]
        execute(gateways.update().where(gateways.c.name == bindparam("key")), changes)
        if self._intervals:
            execute(intervals.insert(), self._intervals)
        if self._receipts:
            save_receipts(self._connection, self._receipts)
        if self._streams:
            self._roll_up_due_streams()
            self._save_streams()
        self._save_events(self._events)
        self._save_events(self._find_orphaned_events())
        if self._quarantined:
            self._save_quarantined()

    def _get_stream_key(self, report: Report, stream_report: StreamReport) -> tuple[str, str | None]:
        """Return the gateway and the device's current name. Another device may have taken a former one."""
        for renamed_s, name in self._former_names.get((report.gateway, stream_report.device), ()):
            if stream_report.start_s <= renamed_s:
                return report.gateway, name
        return report.gateway, stream_report.device

    def _update_stream_status(self, stream: _StreamRow, report: StreamReport, received_s: float) -> None:
        """Apply the metadata and events of `report`, even if it is a preview or a duplicate."""
        if report.end_s >= max(stream.newest_s, stream.metadata.as_of_s):
            stream.no_open_events_s = report.end_s if report.state.open_events == 0 else None
        # Clamp to `received_s`: a future timestamp would supersede later reports and expire old intervals.
        previous = copy(stream.metadata)
        stream.metadata.apply_report(report, min(report.end_s, received_s))
        is_new = previous.as_of_s == -math.inf
        if is_new or (previous.channels, previous.group) != (stream.metadata.channels, stream.metadata.group):
            assign_group(self._connection, stream.id, previous, stream.metadata)
        self._events += (_ReceivedEvent(stream.id, event, received_s) for event in report.events)

    def _add_new_intervals(self, received: ReceivedReport, decoded: _ValidReport) -> str:
        """Deduplicate each stream report against the run's receipts, and return the report's outcome."""
        report = decoded.report
        receipts = self._receipts[report.gateway]
        outcome, conflicting = "repeated", None
        for stream_report, summary in zip(report.streams, decoded.summaries, strict=True):
            sequence_range = SequenceRange.from_stream_report(stream_report)
            was_received = receipts[report.run].is_acknowledged(sequence_range)
            result = record_stream_report(receipts, report.run, stream_report)
            if result is DeduplicationResult.NEW:
                # The report and its size are counted once, on its first new interval.
                report_bytes = len(received.payload) if outcome == "repeated" else 0
                stream = self._streams[self._get_stream_key(report, stream_report)]
                self._add_interval(stream, stream_report, summary, report_bytes)
                outcome = "stored"
            elif result is DeduplicationResult.PARTIAL_DUPLICATE and not was_received:
                conflicting = stream_report
        if conflicting is None:
            return outcome
        last_reading = conflicting.first_reading + conflicting.readings - 1
        return self._quarantine_report(
            received,
            f"conflict: some of readings {conflicting.first_reading:,} to {last_reading:,} of run "
            f"{report.run} were counted from another report",
        )

    def _add_interval(
        self, stream: _StreamRow, report: StreamReport, summary: bytes, report_bytes: int
    ) -> None:
        stream.reports_since_rollup += 1
        stream.newest_s = max(stream.newest_s, report.end_s)
        self._intervals.append(
            {
                "stream_id": stream.id,
                "level": 0,
                "at_s": (report.start_s + report.end_s) / 2,
                "rolled": False,
                "start_s": report.start_s,
                "end_s": report.end_s,
                "readings": report.readings,
                "reports": int(report_bytes > 0),
                "report_bytes": report_bytes,
                "mode_readings": msgspec.msgpack.encode(report.mode_readings),
                "summary": summary,
            }
        )

    def _quarantine_report(self, received: ReceivedReport, reason: str) -> str:
        self._quarantined.append(
            {
                "gateway": received.gateway,
                "received_s": received.received_s,
                "reason": "".join(char if char.isprintable() else "?" for char in reason[:500]),
                "payload": received.payload[:MAX_PAYLOAD_BYTES],
            }
        )
        return "set_aside"

    def _roll_up_due_streams(self) -> None:
        due = [row for row in self._streams.values() if row.reports_since_rollup >= rollup.REPORTS_PER_ROLLUP]
        for stream in due:
            stream.reports_since_rollup = 0
            stream.pruned_s = max(stream.pruned_s, min(stream.newest_s, stream.metadata.as_of_s))
        rollup.roll_up_streams(self._connection, {stream.id: stream.pruned_s for stream in due})

    def _load_streams(
        self, keys: Collection[tuple[str, str | None]]
    ) -> dict[tuple[str, str | None], _StreamRow]:
        """Return the row for each (gateway, device) in `keys`, inserting any that is missing."""
        columns = streams.c.gateway, streams.c.device
        named_keys = [(gateway, device) for gateway, device in keys if device is not None]
        unnamed = select(streams).where(
            streams.c.gateway.in_([gateway for gateway, device in keys if device is None]),
            streams.c.device.is_(None),
        )
        matches = [
            *select_by_keys(self._connection, streams, columns, named_keys),
            *self._connection.execute(unnamed),
        ]
        rows = {(row.gateway, row.device): row for row in matches}
        if missing := [key for key in keys if key not in rows]:
            empty_metadata = StreamMetadata().to_bytes()
            values = [
                {
                    "gateway": gateway,
                    "device": device,
                    "group_id": "",
                    "profile": empty_metadata,
                    "newest_s": MIN_TIMESTAMP_S,
                    "pruned_s": MIN_TIMESTAMP_S,
                    # Stagger the roll-ups of streams that start together.
                    "reports_since_roll_up": index % rollup.REPORTS_PER_ROLLUP,
                }
                for index, (gateway, device) in enumerate(missing)
            ]
            self._connection.execute(streams.insert(), values)
            return self._load_streams(keys)
        return {
            key: _StreamRow(
                row.id,
                StreamMetadata.from_bytes(row.profile),
                row.newest_s,
                row.reports_since_roll_up,
                row.pruned_s,
            )
            for key, row in rows.items()
        }

    def _save_streams(self) -> None:
        changes = [
            {
                "key": stream.id,
                "profile": stream.metadata.to_bytes(),
                "is_learning": stream.metadata.state.learning_left_s > 0,
                "newest_s": stream.newest_s,
                "reports_since_roll_up": stream.reports_since_rollup,
                "pruned_s": stream.pruned_s,
            }
            for stream in self._streams.values()
        ]
        self._connection.execute(streams.update().where(streams.c.id == bindparam("key")), changes)

    def _find_orphaned_events(self) -> list[_ReceivedEvent]:
        """Return cleared versions of the open events of streams that report none, as after state loss."""
        cleared_s = {
            stream.id: stream.no_open_events_s
            for stream in self._streams.values()
            if stream.no_open_events_s is not None
        }
        query = select(events).where(events.c.cleared_s.is_(None), events.c.stream_id.in_(cleared_s))
        return [
            _ReceivedEvent(row.stream_id, replace(event, cleared_s=cleared_s[row.stream_id]), time.time())
            for row in self._connection.execute(query).all()
            if (event := msgspec.msgpack.decode(row.event, type=Event)).raised_s < cleared_s[row.stream_id]
        ]

    def _save_events(self, versions: list[_ReceivedEvent]) -> None:
        """Merge `versions` into the stored events, in any order. `news_s` marks what the alerts must send."""
        if not versions:
            return
        query = select(events).where(
            events.c.stream_id.in_({version.stream_id for version in versions}),
            events.c.id.in_({version.event.id for version in versions}),
        )
        stored = {
            (row.stream_id, row.id): (msgspec.msgpack.decode(row.event, type=Event), row.news_s)
            for row in self._connection.execute(query)
        }
        rows = {}
        for stream_id, event, received_s in versions:
            earlier, news_s = stored.get(key := (stream_id, event.id), (None, None))
            [merged] = merge_events([earlier or event, event])
            if earlier is None or _get_alert_state(earlier) != _get_alert_state(merged):
                news_s = received_s
            elif earlier.cleared_s is not None:
                merged = replace(
                    merged, cleared_s=earlier.cleared_s, is_accepted=earlier.is_accepted or merged.is_accepted
                )
            if merged != earlier:
                stored[key], rows[key] = (merged, news_s), _build_event_row(stream_id, merged, news_s)
        if rows:
            insert = build_upsert(self._connection, events)
            statement = insert.on_conflict_do_update(
                index_elements=["stream_id", "id"],
                set_={column: insert.excluded[column] for column in ("cleared_s", "news_s", "event")}
                | {"accepted_s": func.coalesce(events.c.accepted_s, insert.excluded.accepted_s)},
            )
            self._connection.execute(statement, list(rows.values()))

    def _save_quarantined(self) -> None:
        self._connection.execute(quarantine.insert(), self._quarantined)
        for name in {row["gateway"] for row in self._quarantined}:
            newest_first = select(quarantine.c.id).filter_by(gateway=name).order_by(quarantine.c.id.desc())
            is_excess = quarantine.c.id.not_in(newest_first.limit(MAX_QUARANTINED_PER_GATEWAY))
            self._connection.execute(quarantine.delete().where(quarantine.c.gateway == name, is_excess))


def _list_stream_keys(report: Report) -> list[StreamKey]:
    """Return the keys of all receipts that `report` can change. Its run has a key even with no stream."""
    return [
        (report.gateway, report.run, None),
        *(
            (report.gateway, run, stream.device)
            for stream in report.streams
            for run in (report.run, *(each.run for each in stream.merged_ranges or ()))
        ),
    ]


def _get_alert_state(event: Event) -> str | float | None:
    """Return a value that changes when `event` clears or escalates, and not with a clock correction."""
    if event.cleared_s is not None:
        return "cleared"
    return None if event.escalated_s is None else round(event.escalated_s - event.raised_s, 1)


def _build_event_row(stream_id: int, event: Event, changed_s: float | None) -> dict[str, Any]:
    return {
        "stream_id": stream_id,
        "id": event.id,
        "raised_s": event.raised_s,
        "cleared_s": event.cleared_s,
        "accepted_s": event.cleared_s if event.is_accepted else None,
        "news_s": changed_s,
        "event": msgspec.msgpack.encode(event),
    }


def _add_month_bytes(gateway: dict[str, Any], received: ReceivedReport) -> None:
    """Count the payload toward the month's uplink usage, even if it is a preview, duplicate or invalid."""
    month = format_month(received.received_s)
    if month != gateway["month"]:
        gateway["month"], gateway["month_bytes"] = month, 0
    gateway["month_bytes"] += len(received.payload)


def _update_gateway_row(gateway: dict[str, Any], report: Report, received_s: float) -> None:
    interval_s = max((stream.end_s - stream.start_s for stream in report.streams), default=0.0)
    # A heartbeat has no streams, and is no evidence that the interval has become shorter.
    elapsed_s = max(0.0, received_s - (gateway["heard_s"] or received_s)) if report.streams else 0.0
    gateway["heard_s"] = received_s
    gateway["pace_s"] = max(interval_s, gateway["pace_s"] - elapsed_s * GATEWAY_HEALTH.interval_decay_s_per_s)
    gateway["clock_uncertain"] = report.clock_uncertain
    gateway["clock_ahead_s"] = report.clock_skew_s or max(0.0, report.sent_s - received_s)
    gateway["counters"] = report.counters or gateway["counters"]
