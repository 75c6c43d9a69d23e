"""The result of a replay, from which the tables, the JSON and the HTML page are rendered."""

from dataclasses import dataclass

from edgesketch.replay.timeline import Timeline
from summaries.core.microclusters import Ints, MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from summaries.sketch import Sketch
from transport.decoding import Inference
from transport.protocol.report import Event
from transport.protocol.usage_summary import DailyUsage, UsageSummary


@dataclass(frozen=True, slots=True, eq=False)
class StreamResult:
    device: str | None
    reading_count: int
    has_timestamps: bool
    """Whether times are the file's own, in Unix seconds. Otherwise they are reading indexes from 0."""
    first_s: float
    last_s: float
    totals: ChannelTotals
    units: dict[str, str]
    modes: tuple[Mode, ...]
    """The modes of the whole file, without decay, largest first. Their shares are of time."""
    usage: UsageSummary
    days: list[DailyUsage]
    """Empty if the file has no timestamps."""
    rows: MicroClusters
    """The micro-clusters behind `modes`: at most a few thousand, over the feature channels."""
    row_modes: Ints
    events: tuple[Event, ...]
    """Each event once, oldest first. `cleared_s` is None for one that is open at the end of the file."""
    learning_left_s: float
    """Above 0 if the file ended during warm-up."""
    timeline: Timeline | None
    """None unless `ReplayOptions.with_timelines` is set."""
    label_fractions: dict[str, float]
    """The fraction of readings with each classifier label; empty without a classifier."""


@dataclass(frozen=True, slots=True, eq=False)
class ReplayResult:
    file_name: str
    streams: tuple[StreamResult, ...]
    largest_sketch: Sketch
    """The undecayed sketch of the stream with the most readings."""
    skipped: dict[str, int]
    inferences: tuple[Inference, ...]
    """What the decoder inferred about columns and values, with the reasons."""
    input_bytes: int
    report_bytes: int
    month_bytes: float | None
    """A gateway's monthly uplink use at this data rate; None if the file is too short to estimate it."""
