"""The batch decoder of a stream's intervals, against the decoder of single intervals."""

import numpy as np
import pandas as pd
import pytest

from collector.store.ingest import store_reports
from collector.store.queries import read_intervals
from collector.store.stream_tables import read_stream_tables
from collector.time_range import TimeRange
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from tests.collector.reports import START_S
from tests.support.fleet import summarize_to_reports


@pytest.mark.parametrize("special_value", [np.nan, 1e12], ids=["missing", "escaped"])
@pytest.mark.parametrize("max_level", [0, 2])
def test_table_equals_the_concatenated_intervals(store, special_value, max_level):
    values = np.random.default_rng(0).normal([0, 50, 1e5], 3, (1200, 3))
    values[::97, 1] = special_value
    log = pd.DataFrame(values, START_S + 20 * np.arange(1200), list("abc"))
    before, after = (summarize_to_reports("site", part, 60) for part in (log[["a", "b"]], log))
    store_reports(store, before[:9] + after[9:] + summarize_to_reports("peer", log[["c", "a"]][:300], 60))
    with store.begin_read() as connection:
        streams = dict(read_intervals(connection, [1, 2], TimeRange(), max_level))
        (table,) = read_stream_tables(connection, [1, 2], TimeRange(), max_level)
    intervals = streams[1] + streams[2]
    expected = MicroClusters.from_tables([interval.rows for interval in intervals])
    assert table.stream_ids.tolist() == [1] * len(streams[1]) + [2] * len(streams[2])
    assert table.row_counts.tolist() == [len(interval.rows) for interval in intervals]
    assert table.rows.channels == expected.channels
    np.testing.assert_equal(table.rows.get_arrays(), expected.get_arrays())
    for stream_id, parts in streams.items():
        totals = ChannelTotals.from_parts([interval.totals for interval in parts])
        assert table.totals[stream_id].to_statistics() == totals.to_statistics()
    assert table.mode_durations_s == [interval.usage.durations_s for interval in intervals]
