"""Error counters, active faults, and a log handler that deduplicates repeated records."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import override

import msgspec

from summaries.units import HOUR_S
from transport.errors import escape_unprintable
from transport.limits import MAX_REPORT_COUNTERS, MAX_TEXT_CHARS

log = logging.getLogger(__name__)

_MAX_REASON_CHARS = 60
# Repeat counts are logged with exponential backoff, so that a permanent fault does not wear out an SD card.
_MIN_SUMMARY_INTERVAL_S, _MAX_SUMMARY_INTERVAL_S = 60.0, 6 * HOUR_S
_SUMMARY_BACKOFF_FACTOR = 4
_MAX_TRACKED_RECORDS = 64
_MAX_LINE_CHARS = 600


class Diagnostics:
    """The error counters that reports carry, and the faults that the gateway's status lists."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        """The number of items that the gateway has skipped, rejected or dropped, by reason."""
        self.active_faults: dict[str, str] = {}
        """A message for the operator, by fault key."""

    def increment_counter(self, reason: str, count: int = 1) -> None:
        """Add `count` to the counter for `reason`, or to "other" once `MAX_COUNTERS` is reached."""
        reason = ascii(reason)[1:-1][:_MAX_REASON_CHARS]
        if reason not in self.counters and len(self.counters) >= MAX_REPORT_COUNTERS - 1:
            reason = "other"
        self.counters[reason] += int(count)

    def set_fault(self, key: str, message: str) -> None:
        """Activate the fault `key` and log `message`. Does nothing if the fault is already active."""
        if key not in self.active_faults:
            self.active_faults[key] = message.encode(errors="replace").decode()[:MAX_TEXT_CHARS]
            log.warning(message, extra={"fault": key})

    def clear_fault(self, key: str, message: str) -> None:
        """Deactivate the fault `key` and log `message`. Does nothing if the fault is not active."""
        if self.active_faults.pop(key, None):
            log.info(message, extra={"fault": f"{key} cleared"})


class _RepeatedRecord(msgspec.Struct):
    latest: logging.LogRecord
    summary_interval_s: float
    next_summary_s: float
    repeat_count: int = 0


class DeduplicatingHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes one line per record, and replaces duplicates with a periodic count.

    It deduplicates warnings, and records of any level that have `extra={"fault": key}`. Records are
    duplicates if they have the same key or, without one, the same text. `extra={"count": n}` makes a
    duplicate count n times.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._repeats: dict[object, _RepeatedRecord] = {}
        # The systemd journal adds its own timestamps.
        prefix = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
        self.setFormatter(logging.Formatter(f"{prefix}%(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    @override
    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        return line if record.exc_info else escape_unprintable(line[:_MAX_LINE_CHARS])

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and not hasattr(record, "fault"):
            super().emit(record)
            return
        key = getattr(record, "fault", None) or record.getMessage()
        if key not in self._repeats and len(self._repeats) >= _MAX_TRACKED_RECORDS:
            key = "all others"
        if repeated := self._repeats.get(key):
            repeated.latest = record
            repeated.repeat_count += getattr(record, "count", 1)
        else:
            interval_s = _MIN_SUMMARY_INTERVAL_S
            self._repeats[key] = _RepeatedRecord(record, interval_s, self._clock() + interval_s)
            super().emit(record)

    def write_repeat_counts(self, *, force: bool = False) -> None:
        """Write the counts that are due, or all with `force`. Stop tracking records that did not repeat."""
        now_s = self._clock()
        for key, repeated in list(self._repeats.items()):
            if now_s < repeated.next_summary_s and not force:
                continue
            if not repeated.repeat_count:
                del self._repeats[key]
                continue
            text = f"{repeated.repeat_count:,} more like this: {repeated.latest.getMessage()}"
            super().emit(logging.LogRecord("", repeated.latest.levelno, "", 0, text, None, None))
            interval_s = min(_SUMMARY_BACKOFF_FACTOR * repeated.summary_interval_s, _MAX_SUMMARY_INTERVAL_S)
            self._repeats[key] = _RepeatedRecord(repeated.latest, interval_s, now_s + interval_s)


def configure_logging(level: int = logging.INFO) -> DeduplicatingHandler:
    """Send records of `level` and above to standard error through a new handler, and return the handler."""
    handler = DeduplicatingHandler()
    logging.basicConfig(level=level, handlers=[handler], force=True)
    return handler
