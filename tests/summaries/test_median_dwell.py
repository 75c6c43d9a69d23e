"""The median dwell time of a regular cycle is not rounded to the middle of its histogram bin."""

from collections import Counter

import numpy as np
import pytest

from summaries.usage.statistics import Usage, compute_dwell_bins


@pytest.mark.parametrize(
    ("dwells_s", "tolerance"),
    [([3000] * 20, 0.001), ([2850, 2950] * 10, 0.001), ([3500] * 19 + [14_000], 0.02)],
)
def test_median_dwell_is_near_the_true_median(dwells_s, tolerance):
    counts = Counter((1, index) for index in compute_dwell_bins(np.array(dwells_s, float)).tolist())
    usage = Usage({1: float(sum(dwells_s))}, dwell_counts=dict(counts))
    assert usage.estimate_median_dwell_s(1) == pytest.approx(np.median(dwells_s), rel=tolerance)


def test_one_brief_visit_is_not_the_median_of_a_mode_whose_long_visit_is_incomplete():
    assert Usage(durations_s={1: 500_000.0}, dwell_counts={(1, 18): 1}).estimate_median_dwell_s(1) is None
