"""Reads all sources, concatenates their batches, and maps devices to machines."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from agent.inputs.file_resume import FileResumer
from agent.inputs.machines import MachineMapper
from agent.inputs.sources import FileReader, Source
from agent.settings.machine import MachineSettings
from transport.fingerprints import FileBatch, FilePrefix
from transport.links.pipe import PipeLink
from transport.protocol.receipts import StreamSpan
from transport.readings import Batch

log = logging.getLogger(__name__)

# Bounds the log when a source produces unlimited new devices or fields.
_MAX_LOGGED_ITEMS = 40
# The scratch memory of an update is proportional to the size of its batch.
_MAX_BATCH_ROWS, _MAX_BATCH_VALUES = 8192, 6 * 8192


class BatchDispatcher:
    """Produces the gateway's batches from `sources`, transformed by the `machines` settings.

    `load_prefixes` returns the parts of files that earlier runs have read, which are skipped.
    `check_overlaps` receives the times of each file's new readings, before the first is yielded.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        machines: Mapping[str, MachineSettings],
        load_prefixes: Callable[[], list[FilePrefix]] = list,
        check_overlaps: Callable[[list[StreamSpan]], object] = lambda _: None,
    ) -> None:
        files = [source for source in sources if isinstance(source, FileReader)]
        prefixes = load_prefixes() if files else []
        self._resumers: dict[Source, FileResumer] = {
            file: FileResumer(prefixes, iter(_select_times(file, file.scan_batches())), check_overlaps)
            for file in files
        }
        self.reading_count = 0
        self._sources = sources
        self._mapper = MachineMapper(machines)
        self._collected_counts = {source: Counter[str]() for source in sources}
        self._logged_devices: set[str | None] = set()
        self._logged_inferences: set[str] = set()

    def read_batches(self, now_s: float) -> Iterator[Batch]:
        """Yield the batches that have arrived by `now_s`. It never blocks."""
        for source in self._sources:
            resumer = self._resumers.get(source)
            if not source.has_ended and (resumer is None or resumer.continue_scan()):
                yield from self._transform_batches(source, source.read_batches(now_s), now_s)
                if source.link and source.link.was_queue_full and not isinstance(source.link, PipeLink):
                    log.warning(
                        "%s sends faster than it is processed. If that lasts, input is dropped upstream.",
                        source.name,
                    )
                if resumer and resumer.has_overlap and source.has_ended:
                    log.warning(
                        "%s overlaps the times of a different log that was read before, or has no timestamps "
                        "to rule that out. It is counted whole.",
                        source.name,
                    )
                if resumer and resumer.skipped_count and source.has_ended:
                    log.info(
                        "%s: %d readings were read before, and are not counted again.",
                        source.name,
                        resumer.skipped_count,
                    )
                if source.failure and not all(each.has_ended for each in self._sources):
                    log.error("%s The other sources go on.", source.failure)

    def read_final_batches(self, now_s: float) -> Iterator[Batch]:
        """Yield the remaining batches, including what the decoders buffer, after the links are closed."""
        yield from self.read_batches(now_s)
        for source in self._sources:
            yield from self._transform_batches(source, source.flush(now_s), now_s)

    def collect_diagnostics(self) -> list[tuple[str, int]]:
        """Log new skipped input and decoder inferences. Return each (reason, count) since the last call."""
        new_counts = []
        for source, collected in self._collected_counts.items():
            for reason, count in (source.skipped - collected).items():
                collected[reason] += count
                new_counts.append((reason, count))
                if reason not in source.rejected:
                    extra = {"fault": (source.name, reason), "count": count}
                    log.warning("Skipped from %s: %s.", source.name, reason, extra=extra)
            for inference in source.inferences if len(self._logged_inferences) < _MAX_LOGGED_ITEMS else ():
                if _add_if_new(line := f"{source.name}: {inference}", self._logged_inferences):
                    log.info("%s", line)
        return new_counts

    def _transform_batches(self, source: Source, batches: Iterable[Batch], now_s: float) -> Iterator[Batch]:
        resumer = self._resumers.get(source)
        for coalesced in _coalesce_batches(_select_times(source, batches)):
            for unread, prefixes in (
                resumer.select_new_readings(coalesced) if resumer else [(coalesced, None)]
            ):
                batch = self._mapper.map_batch(unread, now_s)
                yield FileBatch.from_batch(batch, *prefixes) if prefixes else batch
                self.reading_count += len(batch)
                if _add_if_new(batch.device, self._logged_devices):
                    device = "" if batch.device is None else f" from {batch.device}"
                    log.info("First reading%s: %s.", device, ", ".join(batch.channels))


def _select_times(source: Source, batches: Iterable[Batch]) -> Iterable[Batch]:
    """Return `batches`, without their timestamps unless `source` uses them."""
    if source.uses_source_time:
        return batches
    return (batch if batch.times is None else replace(batch, times=None) for batch in batches)


def _coalesce_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Concatenate consecutive `batches` that have the same schema, to amortize the cost of each update."""
    group: list[Batch] = []
    row_count = 0
    for batch in batches:
        max_rows = min(_MAX_BATCH_ROWS, _MAX_BATCH_VALUES // max(len(batch.channels), 1))
        if group and (row_count + len(batch) > max_rows or _get_schema(batch) != _get_schema(group[0])):
            yield _concatenate_batches(group)
            group, row_count = [], 0
        group.append(batch)
        row_count += len(batch)
    if group:
        yield _concatenate_batches(group)


def _get_schema(batch: Batch) -> tuple[object, ...]:
    return batch.device, batch.channels, batch.times is None, *batch.counters


def _concatenate_batches(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    times = [batch.times for batch in batches if batch.times is not None]
    values = np.concatenate([batch.values for batch in batches])
    counters = {
        name: np.concatenate([batch.counters[name] for batch in batches]) for name in batches[0].counters
    }
    return replace(
        batches[0], values=values, times=np.concatenate(times) if times else None, counters=counters
    )


def _add_if_new[T](item: T, logged: set[T]) -> bool:
    """Add `item` to `logged` and return True, unless it is already there or `logged` is full."""
    if item in logged or len(logged) >= _MAX_LOGGED_ITEMS:
        return False
    logged.add(item)
    return True
