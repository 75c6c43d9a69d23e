"""Fast generation of a large synthetic fleet: maximum-size reports, and a store with history."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from sqlalchemy import Text, cast, literal, select

from collector.store import Store, schema
from collector.store.ingest import ReceivedReport, store_reports
from firmware_sim import Pump
from summaries.core.compression import compress_rows
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.sketch import Sketch
from transport.protocol.report import StreamReport, StreamState
from transport.protocol.report_codec import PackedStreamReport, encode_packed_report, pack_stream_report

REPORT_INTERVAL_S = 300
READINGS_PER_REPORT = 300
# With six channels and four modes, this fills a stream report to its limit of about 2.4 KB.
_ROWS_PER_REPORT = 90
_POOL_SIZE = 101


class ReportGenerator:
    """Generates maximum-size pump reports from a pool of pre-encoded stream reports."""

    def __init__(self, interval_s: float = REPORT_INTERVAL_S) -> None:
        self._interval_s = interval_s
        pump = Pump(seed=1, rate_hz=1 / 20)
        samples = pump.read(READINGS_PER_REPORT * _POOL_SIZE)
        sketch = Sketch(samples.channels)
        sketch.update(samples.values)
        self._pool = [
            _encode_stream_report(sketch, values) for values in np.split(samples.values, _POOL_SIZE)
        ]

    def create_report(self, gateway_index: int, index: int, start_s: float, **fields: Any) -> ReceivedReport:
        """Return report `index` of gateway `gateway_index`, whose first interval begins at `start_s`."""
        end_s = start_s + (index + 1) * self._interval_s
        stream_report = msgspec.structs.replace(
            self._pool[(7 * gateway_index + index) % _POOL_SIZE],
            first=index * READINGS_PER_REPORT,
            start=end_s - self._interval_s,
            end=end_s,
            **fields,
        )
        name = f"site-{gateway_index}"
        return ReceivedReport(name, encode_packed_report(name, "a1", [stream_report], sent_s=end_s), end_s)

    def generate_reports(
        self, gateway_count: int, indices: range, start_s: float
    ) -> Iterator[ReceivedReport]:
        """Yield the reports at `indices` for all gateways, in round-robin order."""
        return (
            self.create_report(gateway_index, index, start_s)
            for index in indices
            for gateway_index in range(gateway_count)
        )


def populate_store(
    store: Store, generator: ReportGenerator, gateway_count: int, indices: range, start_s: float
) -> None:
    """Ingest the reports at `indices` for one gateway, and copy its rows for the other gateways."""
    store_reports(store, generator.generate_reports(1, indices, start_s))
    if gateway_count == 1:
        return
    first = select(literal(1).label("number")).cte("copies", recursive=True)
    copies = first.union_all(select(first.c.number + 1).where(first.c.number < gateway_count - 1))
    name, stream_id = "site-" + cast(copies.c.number, Text), copies.c.number + 1
    with store.begin_write() as connection:
        for table, key, original, changes in (
            (schema.gateways, "name", "site-0", {"name": name}),
            (schema.runs, "gateway", "site-0", {"gateway": name}),
            (schema.streams, "gateway", "site-0", {"gateway": name, "id": stream_id}),
            (schema.intervals, "stream_id", 1, {"stream_id": stream_id}),
        ):
            values = {column.name: column for column in table.c if column.name != "id"} | changes
            rows = select(*values.values()).select_from(copies.join(table, table.c[key] == original))
            connection.execute(table.insert().from_select(list(values), rows))


def _encode_stream_report(sketch: Sketch, values: np.ndarray) -> PackedStreamReport:
    rows = compress_rows(MicroClusters.from_readings(sketch.channels, values), _ROWS_PER_REPORT)
    ids, counts = np.unique(sketch.predict(values), return_counts=True)
    totals, mode_readings = (
        ChannelTotals.from_readings(sketch.channels, values),
        dict(zip(ids.tolist(), counts.tolist(), strict=True)),
    )
    return pack_stream_report(
        StreamReport(
            None,
            0,
            READINGS_PER_REPORT,
            0,
            0,
            totals,
            rows,
            tuple(sketch.modes()),
            mode_readings,
            StreamState(1),
        )
    )
