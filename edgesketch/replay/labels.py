"""Writes the CSV file of `replay --labels`: each reading's mode and novelty score, in time order."""

import csv
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np

from edgesketch.outputs import open_output
from edgesketch.replay.spool import SpooledStream
from summaries.core.microclusters import Floats, Ints
from transport.spreadsheet import escape_formula

_RECORD_TYPE = np.dtype([("time_s", "f8"), ("mode", "i8"), ("novelty", "f8")])
# The merge holds one block of every stream in memory.
_BLOCK_ROWS = 256


@dataclass(slots=True)
class _StreamExtent:
    """The position of one stream's records in the spool file, counted in records."""

    stream: SpooledStream
    start: int
    scored_count: int = 0
    labelled_count: int = 0


class LabelSpool:
    """Holds a record for each reading in `file`, because a log may be larger than memory.

    For one stream at a time, call `add_scores` for all readings, and then `add_modes` for the same readings.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._extents: list[_StreamExtent] = []

    def add_scores(self, stream: SpooledStream, times_s: Floats, scores: Floats) -> None:
        if not self._extents or self._extents[-1].stream is not stream:
            start = self._extents[-1].start + self._extents[-1].scored_count if self._extents else 0
            self._extents.append(_StreamExtent(stream, start))
        extent, records = self._extents[-1], np.zeros(len(times_s), _RECORD_TYPE)
        records["time_s"], records["novelty"] = times_s, scores
        self._write_records(extent.start + extent.scored_count, records)
        extent.scored_count += len(records)

    def add_modes(self, modes: Ints) -> None:
        extent = self._extents[-1]
        records = self._read_records(extent.start + extent.labelled_count, len(modes))
        records["mode"] = modes
        self._write_records(extent.start + extent.labelled_count, records)
        extent.labelled_count += len(records)

    def write_csv(self, path: Path) -> None:
        """Merge the streams by time into `path`. Raises UserError if it cannot be written."""
        rows = heapq.merge(*map(self._iterate_rows, self._extents), key=itemgetter(0))
        with open_output(path, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["time", "device", "mode", "novelty"])
            writer.writerows(row[1:] for row in rows)

    def _iterate_rows(self, extent: _StreamExtent) -> Iterator[tuple[float, str, str, int, str]]:
        """Yield each reading's sort key, followed by its cells."""
        device = escape_formula(extent.stream.device or "")
        format_time = _format_timestamp if extent.stream.has_timestamps else "{:.0f}".format
        for offset in range(0, extent.scored_count, _BLOCK_ROWS):
            records = self._read_records(
                extent.start + offset, min(_BLOCK_ROWS, extent.scored_count - offset)
            )
            for time_s, mode, novelty in records.tolist():
                yield time_s, format_time(time_s), device, mode, f"{novelty:.4g}"

    def _read_records(self, start: int, count: int) -> np.ndarray:
        self._file.seek(start * _RECORD_TYPE.itemsize)
        return np.frombuffer(self._file.read(count * _RECORD_TYPE.itemsize), _RECORD_TYPE).copy()

    def _write_records(self, start: int, records: np.ndarray) -> None:
        self._file.seek(start * _RECORD_TYPE.itemsize)
        self._file.write(records.tobytes())


def _format_timestamp(time_s: float) -> str:
    """Return `time_s` in ISO 8601, with a fixed width so that a CSV reader infers one format."""
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds")
