"""Replays each stream of a log file as a gateway would process it, and trains classifiers from logs."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from agent.diagnostics import Diagnostics
from agent.settings.stream import StreamSettings
from agent.streams.processor import StreamOutput
from agent.streams.registry import StreamRegistry
from edgesketch.replay.labels import LabelSpool
from edgesketch.replay.progress import ProgressCallback
from edgesketch.replay.publisher import ReplayPublisher
from edgesketch.replay.result import ReplayResult, StreamResult
from edgesketch.replay.run_ids import find_unsent_span, list_stream_run_ids, split_batches
from edgesketch.replay.spool import SpooledStream, spool_batches
from edgesketch.replay.timeline import build_timeline
from edgesketch.replay.usage import DailyUsageMeter, apply_time_shares
from summaries.core.microclusters import Floats, Ints
from summaries.core.totals import ChannelTotals
from summaries.sketch import Sketch
from summaries.units import MIB
from transport.decoding import DecodeOptions, file_reader
from transport.errors import UserError
from transport.protocol.report import Event, merge_events
from transport.protocol.usage_summary import UsageSummary
lazy from summaries.methods.classifier import Classifier
lazy from summaries.methods.hpstream import Projected

# The stream budget of a gateway with the default memory setting.
_MEMORY_BYTES = 12 * MIB
# In a shorter file, a new stream's early reports would inflate the monthly estimate.
_MIN_ESTIMATE_DURATION_S = 900.0


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    decode: DecodeOptions
    stream_settings: Callable[[str | None], StreamSettings]
    """Returns the settings for a device."""
    report_every_s: float | None = None
    with_timelines: bool = False
    labels_path: Path | None = None
    """Where to write each reading's mode and novelty score."""
    allows_overlap: bool = False
    """Whether to send readings at times for which a collector already has others."""


def replay_file(
    path: Path, options: ReplayOptions, publisher: ReplayPublisher, progress: ProgressCallback
) -> ReplayResult:
    """Decode a log file, and process each of its streams in time order.

    Args:
        path: The file, or `-` for standard input.
        options: How to decode the file and process its streams.
        publisher: Receives the reports that a gateway would send.
        progress: Called as the file is read and processed.

    Returns:
        The modes, events and totals of each stream, sorted by device.

    Raises:
        UserError: If the file cannot be decoded, or a gateway would reject every stream in it.
    """
    log = file_reader.read_file(
        path, options.decode, lambda completed, total: progress("Reading", completed, total)
    )
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as labels_file:
        spooled_streams = sorted(spool_batches(log, file), key=lambda stream: stream.device or "")
        labels = LabelSpool(labels_file)
        runner = _ReplayRunner(
            spooled_streams, options, publisher, progress, labels, _get_modified_time(path)
        )
        results = tuple(filter(None, map(runner.replay_stream, spooled_streams)))
        if results and options.labels_path:
            labels.write_csv(options.labels_path)
    if runner.largest_sketch is None:
        reasons = ", ".join(runner.rejections)
        raise UserError(f"Cannot learn {path}: {reasons}. Leave columns out with --ignore.")
    duration_s = max(stream.last_s - stream.first_s for stream in spooled_streams)
    can_estimate = duration_s >= _MIN_ESTIMATE_DURATION_S
    return ReplayResult(
        file_name=path.name,
        streams=results,
        largest_sketch=runner.largest_sketch,
        skipped=dict(log.skipped + runner.rejections),
        inferences=tuple(log.inferences),
        input_bytes=log.input_bytes,
        report_bytes=publisher.report_bytes,
        month_bytes=publisher.estimate_monthly_bytes(duration_s) if can_estimate else None,
    )


def train_classifier(
    path: str | Path,
    label_column: str,
    options: DecodeOptions,
    method: Projected | None = None,
    progress: file_reader.ProgressCallback | None = None,
) -> Classifier:
    """Train one classifier on the labelled readings of all devices in a log file.

    Args:
        path: The log file.
        label_column: The column that holds each reading's label.
        options: How to decode the file.
        method: The HPStream parameters, or None for the defaults.
        progress: Called with the bytes read so far and the file's size.

    Raises:
        UserError: If the file cannot be decoded, or has too many labels or fewer than two.
    """
    classifier = Classifier(method=method)
    for batch in file_reader.read_file(
        path, msgspec.structs.replace(options, label_column=label_column), progress
    ):
        if batch.labels is not None:
            try:
                classifier.learn(batch.channels, batch.values, batch.labels)
            except ValueError as error:
                raise UserError(f"Cannot train on the column {label_column!r}: {error}.") from error
    if len(classifier.classes) < 2:
        raise UserError(
            f"Cannot train on the column {label_column!r}: it has fewer than two different labels. "
            "Use a log that covers each state."
        )
    return classifier


class _UndecayedSketch:
    """A sketch of a whole stream, whose start the agent's decaying sketch would lose.

    Its methods take values over all of `channels`, and select the feature channels.
    """

    def __init__(self, channels: tuple[str, ...], settings: StreamSettings) -> None:
        # If every channel matches `record_only`, all are clustered.
        features = tuple(filter(settings.is_feature_channel, channels)) or channels
        self.sketch = Sketch(features, half_life_s=math.inf, method=settings.build_method())
        self._columns = slice(None) if features == channels else [channels.index(name) for name in features]

    def update(self, values: Floats, times_s: Floats) -> None:
        self.sketch.update(values[:, self._columns], times_s)

    def segment_block(self, values: Floats, times_s: Floats) -> Ints:
        return self.sketch.segment(values[:, self._columns], times_s)

    def renumber_event_mode(self, event: Event, centres: Mapping[int, Mapping[str, float]]) -> Event:
        """Return `event` with this sketch's id for its mode, in place of the stream processor's id.

        An event without samples is located by `centres`, which has the centre of each of the latter ids.
        """
        if event.kind == "novelty":
            return replace(event, mode=self._find_formed_mode(event))
        if event.mode is None:
            return event
        reading = event.samples[-1] if event.samples else centres.get(event.mode, {})
        mode = int(self.sketch.predict([[reading.get(name, np.nan) for name in self.sketch.channels]])[0])
        message = event.message.replace(f"mode {event.mode}", f"mode {mode}" if mode > 0 else "mode", 1)
        return replace(event, mode=mode if mode > 0 else None, message=message)

    def _find_formed_mode(self, event: Event) -> int | None:
        """Return the mode of the readings of `event`, if it is nearer to them than to the expected value."""
        sample, (channel, offset) = event.samples[-1], next(iter(event.channels.items()))
        mode_id = self.sketch.predict([[sample.get(name, np.nan) for name in self.sketch.channels]]).item()
        centre = next((mode.centre for mode in self.sketch.modes() if mode.id == mode_id), {})
        is_formed = abs(centre.get(channel, np.nan) - sample.get(channel, np.nan)) < abs(offset) / 2
        return mode_id if is_formed else None


class _ReplayRunner:
    """Processes one stream at a time, so that memory use does not grow with the number of devices."""

    def __init__(
        self,
        spooled_streams: list[SpooledStream],
        options: ReplayOptions,
        publisher: ReplayPublisher,
        progress: ProgressCallback,
        labels: LabelSpool,
        modified_s: float,
    ) -> None:
        self.rejections: Counter[str] = Counter()
        self.largest_sketch: Sketch | None = None
        self._options, self._publisher, self._progress = options, publisher, progress
        self._labels, self._modified_s = labels, modified_s
        self._end_s = max(stream.last_s for stream in spooled_streams)
        self._total_count = sum(stream.reading_count for stream in spooled_streams)
        self._completed_count = 0
        self._resume_counts: dict[str | None, set[int]] = {}
        if publisher.has_broker:
            run_ids = {stream.device: list_stream_run_ids(stream) for stream in spooled_streams}
            self._resume_counts = publisher.resume_streams(run_ids)
        if self._resume_counts and not options.allows_overlap:
            spans = (
                find_unsent_span(stream, max(self._resume_counts[stream.device], default=0))
                for stream in spooled_streams
            )
            publisher.reject_overlaps(list(filter(None, spans)))

    def replay_stream(self, spooled: SpooledStream) -> StreamResult | None:
        """Return the result for `spooled`, or None if a gateway would reject the stream."""
        device, options = spooled.device, self._options
        settings, diagnostics = options.stream_settings(device), Diagnostics()
        registry = StreamRegistry(
            lambda _: settings,
            memory_bytes=_MEMORY_BYTES,
            report_every_s=options.report_every_s,
            read_ahead=True,
            diagnostics=diagnostics,
        )
        undecayed = _UndecayedSketch(spooled.channels, settings)
        totals: list[ChannelTotals] = []
        events: list[Event] = []
        centres: dict[int, dict[str, float]] = {}
        for batch, is_resume_point in split_batches(spooled, self._resume_counts.get(device, set())):
            values, times_s = batch.values, batch.times
            assert times_s is not None
            for output in registry.add_batch(batch):
                centres |= {mode.id: mode.centre for mode in output.stream.get_modes()}
                undecayed.update(values, times_s)
                if options.labels_path and output.scores is not None:
                    self._labels.add_scores(spooled, times_s, output.scores)
                events += output.events
                totals.append(self._publish_outputs([output], spooled))
            for output in registry.flush() if is_resume_point else ():
                events += output.events
                totals.append(self._publish_outputs([output], spooled))
            self._completed_count += len(values)
            self._progress("Learning", self._completed_count, self._total_count)
        self.rejections += diagnostics.counters
        if (stream := registry.streams.get(device)) is None:
            return None
        outputs = [stream.flush()]
        if spooled.has_timestamps:
            # Advancing to the end of the file raises `silent` for a device that stops before the others.
            outputs += filter(None, [stream.run_tick(self._end_s), stream.flush()])
        events += [*output.events for output in outputs]
        totals.append(self._publish_outputs(outputs, spooled))
        sketch = undecayed.sketch
        if self.largest_sketch is None or sketch.readings > self.largest_sketch.readings:
            self.largest_sketch = sketch
        modes, rows = settings.apply_mode_names(sketch.modes()), sketch.table()
        meter = self._segment_stream(spooled, undecayed)
        usage = meter.sum_usage()
        classifier = settings.load_classifier()
        return StreamResult(
            device=device,
            reading_count=spooled.reading_count,
            has_timestamps=spooled.has_timestamps,
            first_s=spooled.first_s,
            last_s=spooled.last_s,
            totals=ChannelTotals.from_parts(totals),
            units=settings.units,
            modes=apply_time_shares(modes, usage),
            usage=UsageSummary.from_usage(usage),
            days=meter.summarize_days() if spooled.has_timestamps else [],
            rows=rows,
            row_modes=sketch.predict(rows.centres),
            events=tuple(undecayed.renumber_event_mode(event, centres) for event in merge_events(events)),
            learning_left_s=stream.state.learning_left_s,
            timeline=build_timeline(spooled, undecayed.segment_block) if options.with_timelines else None,
            label_fractions=_compute_label_fractions(spooled, classifier) if classifier else {},
        )

    def _segment_stream(self, spooled: SpooledStream, undecayed: _UndecayedSketch) -> DailyUsageMeter:
        """Assign every reading to the whole file's modes, write its label, and return the usage."""
        timezone = self._options.decode.timezone
        meter = DailyUsageMeter(spooled.reading_count, ZoneInfo(timezone) if timezone else None)
        for values, times_s, counters in spooled.read_blocks_with_counters():
            modes = undecayed.segment_block(values, times_s)
            meter.add_block(times_s, modes, counters)
            if self._options.labels_path:
                self._labels.add_modes(modes)
        return meter

    def _publish_outputs(self, outputs: Iterable[StreamOutput], spooled: SpooledStream) -> ChannelTotals:
        """Publish the reports in `outputs`, and return the totals of their readings."""
        reports = [*output.reports for output in outputs]
        # A log without timestamps is assumed to end at its modification time.
        offset_s = 0.0 if spooled.has_timestamps else self._modified_s - spooled.last_s
        self._publisher.publish_reports(reports, offset_s=offset_s)
        return ChannelTotals.from_parts([report.totals for report in reports])


def _compute_label_fractions(stream: SpooledStream, classifier: Classifier) -> dict[str, float]:
    """Return the fraction of the readings that `classifier` gives each label, largest first."""
    counts: Counter[str | None] = Counter()
    for values, _ in stream.read_blocks():
        counts.update(classifier.classify(stream.channels, values))
    return {label: count / stream.reading_count for label, count in counts.most_common() if label is not None}


def _get_modified_time(path: Path) -> float:
    """Return the modification time of `path`, or the current time for a pipe."""
    return path.stat().st_mtime if path.is_file() else time.time()
