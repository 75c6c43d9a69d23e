"""Report builders for tests and benchmarks."""

import numpy as np

from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from transport.protocol.report import Event, Report, StreamReport, StreamState
from transport.protocol.report_codec import encode_packed_report, pack_stream_reports


def encode_report(report):
    """Return the payload of `report`, without the outbox that the agent passes it through."""
    return encode_packed_report(
        report.gateway,
        report.run,
        pack_stream_reports(report.streams),
        sent_s=report.sent_s,
        preview=report.preview,
        clock_uncertain=report.clock_uncertain,
        counters=report.counters,
    )


def build_stream_report(values, channels=None, row_count=None, **fields):
    """Return a stream report of the (n, d) `values`, assigned round-robin to `row_count` rows (default n)."""
    values = np.array(values, float)
    channels = channels or tuple(f"c{column}" for column in range(values.shape[1]))
    table = MicroClusters.from_readings(channels, values).sum_by(
        np.arange(len(values)) % (row_count or 10**9)
    )
    defaults = {
        "device": None,
        "first_reading": 0,
        "readings": len(values),
        "start_s": 1.8e9,
        "end_s": 1.8e9 + 300,
    }
    return StreamReport(totals=ChannelTotals.from_readings(channels, values), rows=table, **defaults | fields)


def build_full_report():
    """Return the report in the golden file, which uses every field of a stream report."""
    steps = np.arange(60.0)
    values = np.column_stack([101_325 + steps / 4, steps % 2, steps % 7 / 8])
    values[5, 0], values[::4, 2] = 2.0**40, np.nan
    event = Event("e1", "novelty", 1.8e9 + 10, 1.8e9 + 99, "pa high", {"pa": 4.5}, 1, ({"pa": 101_340.0},))
    pump = build_stream_report(
        values,
        ("pa", "on", "température"),
        row_count=20,
        device="pump/1",
        first_reading=600,
        modes=(Mode(1, 0.75, {"pa": 101_330.0, "on": 1.0}, {"pa": 4.0, "on": 0.0}, "on high", "Running"),),
        mode_readings={1: 59, -1: 1},
        state=StreamState(1, 1.8e9 - 50, 0.25, 0.0, "pumping"),
        events=(event,),
        units={"pa": "Pa"},
        group="pumps",
    )
    silent = build_stream_report(
        np.empty((0, 1)), device="door", events=(Event("e2", "silent", 1.8e9),), notice=3
    )
    return Report("site-1", "5f3a", (pump, silent), counters={"bad line": 2}, sent_s=1.8e9 + 301)
