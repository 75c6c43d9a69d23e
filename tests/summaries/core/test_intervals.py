import numpy as np
import pytest

from summaries.core.compression import compress_rows
from summaries.core.intervals import summarize_intervals
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals

CHANNELS = ("pa", "current", "battery")


def test_each_interval_has_the_totals_and_moments_of_its_readings():
    random, lengths = np.random.default_rng(0), np.array([1, 300, 20, 21, 290, 9000, 45, 300])
    values = random.normal([101_325, 5, 3], [2, 1, 0], (lengths.sum(), 3))
    values[random.random(values.shape) < 0.2] = np.nan
    intervals = summarize_intervals(MicroClusters.from_readings(CHANNELS, values), lengths, CHANNELS[:2], 20)
    for (totals, rows), interval_values in zip(
        intervals, np.split(values, lengths.cumsum()[:-1]), strict=True
    ):
        expected = ChannelTotals.from_readings(CHANNELS, interval_values)
        assert totals.to_statistics() == {
            name: pytest.approx(statistics, rel=1e-9) for name, statistics in expected.to_statistics().items()
        }
        assert rows.channels == CHANNELS[:2] and len(rows) <= 20 and rows.weight.sum() == len(interval_values)
        assert rows.total().scatter[0] == pytest.approx(expected.scatter[:2])


def test_scatter_is_close_to_compress_rows_and_an_outlier_gets_its_own_row():
    values = np.random.default_rng(0).normal(0, 1, (300, 3)) + np.repeat([[0], [9]], 150, axis=0)
    values[101] = 4.5, -30, 4.5
    readings = MicroClusters.from_readings(CHANNELS, values)
    [(_, rows)] = summarize_intervals(readings, np.array([300]), CHANNELS, 40)
    assert rows.scatter.sum() < 1.3 * compress_rows(readings, 40).scatter.sum()
    assert rows.mean[:, 1].min() == -30
