import numpy as np
import pytest

from summaries.novelty.baseline import Baseline
from summaries.novelty.detector import FaultDetector
from summaries.units import DAY_S, HOUR_S


def test_hourly_wear_is_raised_on_the_same_day_in_any_batch_size():
    random = np.random.default_rng(0)
    times_s = np.arange(400 * 24) * HOUR_S
    values = random.normal(size=(len(times_s), 3))
    values[:, 1] += 0.2 * (times_s / DAY_S - 360.5).clip(0)
    results = []
    for batch_size in 5, len(values):
        detector = FaultDetector(Baseline(["a", "b", "c"], 10_000, DAY_S, np.inf))
        changes = [
            change
            for start in range(0, len(values), batch_size)
            for change in detector.process_readings(
                values[start:][:batch_size], times_s[start:][:batch_size]
            )[1]
        ]
        results.append([(change.kind, change.time_s) for change in changes])
        assert (changes[0].anomaly.key, changes[0].anomaly.rate_per_day) == ("b", pytest.approx(0.2, rel=0.4))
        assert 4 <= changes[0].time_s / DAY_S - 360.5 <= 28  # The windows of the daily test.
    assert results[0] == results[1]
