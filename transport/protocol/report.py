"""The data model of a report: a gateway's summary of one interval of each stream.

`edgesketch.decode_report` returns these classes, so their field names are public. The collector also
stores `Event` and `StreamState` as MessagePack, by field name.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from summaries.usage.statistics import Usage

type EventKind = Literal["new_mode", "novelty", "silent", "stuck", "limit", "timing"]
"""Only release 0.1 raises "new_mode"."""
type Severity = Literal["alarm", "warning"]
"""An alarm needs action now, and a warning a planned check."""


@dataclass(frozen=True, slots=True)
class CapturedChannel:
    values: tuple[float | None, ...]
    expected: tuple[float | None, ...]
    """Given the other channels."""
    tolerance: float
    """Half the width of the normal band about `expected`."""


@dataclass(frozen=True, slots=True)
class Capture:
    """Raw readings from around an event's start, with a value for each of `times_s`."""

    times_s: tuple[float, ...]
    channels: dict[str, CapturedChannel]


@dataclass(frozen=True, slots=True)
class Event:
    """A detected condition. It is sent when it is raised, and with the same id when it changes or clears."""

    id: str
    """Unique within its stream, including across restarts."""
    kind: EventKind
    raised_s: float
    cleared_s: float | None = None
    message: str = ""
    channels: dict[str, float] = field(default_factory=dict)
    """The deviation of each channel that caused the event, in that channel's units."""
    mode: int | None = None
    samples: tuple[dict[str, float], ...] = ()
    """A few raw readings."""
    severity: Severity = "alarm"
    started_s: float | None = None
    """When the cause began, which may be well before `raised_s`. None in the events of release 0.1."""
    updated_s: float | None = None
    """When it last changed while open."""
    escalated_s: float | None = None
    """When it last turned from a warning into an alarm."""
    previous_count: int = 0
    """How many times the same anomaly has been seen before."""
    is_accepted: bool = False
    """Whether it was cleared because a user accepted its readings as normal."""
    capture: Capture | None = None
    """Not repeated when the event changes: see `merge_events`."""

    @property
    def is_notification(self) -> bool:
        """Whether this version is a raise, an escalation or a clear, and not only a further detail."""
        return self.cleared_s is not None or self.updated_s == self.escalated_s

    def convert_times(self, convert_time: Callable[[float], float]) -> Self:
        """Return the event with `convert_time` applied to each of its times."""
        names = "raised_s", "cleared_s", "started_s", "updated_s", "escalated_s"
        times_s = {
            name: convert_time(time_s) for name in names if (time_s := getattr(self, name)) is not None
        }
        capture = self.capture and Capture(
            tuple(map(convert_time, self.capture.times_s)), self.capture.channels
        )
        return replace(self, **times_s, capture=capture)  # type: ignore[arg-type]


def merge_events(events: Iterable[Event]) -> list[Event]:
    """Return the latest version of each of `events` with its latest capture, in order of appearance."""
    merged: dict[str, Event] = {}
    for event in events:
        earlier, later = sorted([merged.get(event.id, event), event], key=_get_version_order)
        merged[event.id] = (
            later if later.capture or not earlier.capture else replace(later, capture=earlier.capture)
        )
    return list(merged.values())


def _get_version_order(event: Event) -> tuple[bool, float]:
    return event.cleared_s is not None, 0.0 if event.updated_s is None else event.updated_s - event.raised_s


@dataclass(frozen=True, slots=True)
class StreamState:
    """A stream's current mode and novelty score, computed from its sliding window."""

    mode: int | None = None
    since_s: float | None = None
    novelty: float = 0.0
    learning_left_s: float = 0.0
    """The estimated remaining warm-up time; 0 after warm-up."""
    label: str | None = None
    """The predicted class, if the stream has a trained classifier."""
    open_events: int | None = None
    """The number of open events. At 0, a receiver can close events whose clear message it missed."""


class RunRange(NamedTuple):
    """Consecutive readings of one stream, by their sequence numbers in `run`."""

    run: str
    first: int
    readings: int


@dataclass(frozen=True, slots=True, eq=False)
class StreamReport:
    """The undecayed summary of one stream in one interval. Each reading is in exactly one stream report."""

    device: str | None
    first_reading: int
    """The sequence number of the first reading. Numbering starts at 0 in each run of the agent."""
    readings: int
    """The number of readings."""
    start_s: float
    end_s: float
    totals: ChannelTotals
    """Exact statistics of every recorded channel."""
    rows: MicroClusters
    """Micro-clusters over the feature channels. The weights are integers that sum to `readings`."""
    modes: tuple[Mode, ...] = ()
    mode_readings: dict[int, int] = field(default_factory=dict)
    """The reading count by mode id. The id -1 counts unassigned readings."""
    state: StreamState = StreamState()
    events: tuple[Event, ...] = ()
    units: dict[str, str] = field(default_factory=dict)
    group: str | None = None
    notice: int = 0
    """The sequence number of an event-only report, which has no range of readings to identify it.

    In a report with readings, no sequence number from this one to `first_reading` is unused.
    """
    merged_ranges: tuple[RunRange, ...] | None = None
    """The original ranges of the readings, if a full outbox has merged reports of several runs."""
    usage: Usage | None = None
    """The time, transitions and running totals of each mode. None from a gateway of release 0.1."""

    def resolve_usage(self) -> Usage:
        """Return `usage`, or if it is None, durations that are estimated from `mode_readings`."""
        return self.usage or Usage.from_reading_counts(self.mode_readings, self.end_s - self.start_s)


@dataclass(frozen=True, slots=True, eq=False)
class Report:
    """The stream reports in one MQTT message.

    Times are Unix seconds in a sent report, and seconds on the run's own clock before it is sent.
    """

    gateway: str
    run: str
    streams: tuple[StreamReport, ...]
    preview: bool = False
    """True if the readings will be sent again. Collectors show a preview, but never count it."""
    clock_uncertain: bool = False
    counters: dict[str, int] = field(default_factory=dict)
    """The cumulative count of skipped, rejected and dropped input, by reason, including earlier runs."""
    sent_s: float = 0.0
    """The send time on the gateway's clock, for clock correction; 0 if times came from the readings."""
    clock_skew_s: float | None = None
    """How far the gateway's system clock is ahead, if it was measured. The times are already corrected."""
