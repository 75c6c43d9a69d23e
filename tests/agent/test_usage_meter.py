"""Usage measurement: durations, transitions, dwell times and running totals."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.usage.counters import CounterTracker
from agent.usage.meter import UsageMeter
from summaries.usage.statistics import Usage
from transport.protocol.usage_codec import PackedUsage, pack_usage, unpack_usage

OFF, ON = 1, 2


def measure_usage(times_s, modes, batch_size=10**6, **counters):
    meter, parts = UsageMeter(), []
    for start in range(0, len(modes), batch_size):
        rows = slice(start, start + batch_size)
        columns = {name: np.array(values[rows], float) for name, values in counters.items()}
        records = meter.measure_batch(
            np.array(times_s[rows], float), np.array(modes[rows]), columns, is_last=rows.stop >= len(modes)
        )
        parts.append(records.sum_usage())
    return Usage.from_parts(parts)


def test_time_transitions_and_dwell_times():
    modes = ([OFF] * 30 + [ON] * 10) * 5 + [OFF]
    usage = measure_usage(np.arange(len(modes)) * 10, modes)
    assert usage.durations_s == {OFF: 1500, ON: 500}
    assert usage.transitions == {(OFF, ON): 5, (ON, OFF): 5}
    [(lower_s, upper_s, count)] = usage.get_dwell_histogram(OFF)
    assert lower_s <= 300 < upper_s
    assert count == 4  # The start of the first visit was not observed.
    assert usage.estimate_median_dwell_s(ON) == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize("batch_size", [1, 10**6])
def test_on_change_data_is_weighted_by_time(batch_size):
    cycle_s = np.arange(145)  # A reading each second while on, and one when it turns off.
    times_s = np.concatenate([3600 * hour + cycle_s for hour in range(12)] + [[3600 * 12]])
    usage = measure_usage(times_s, ([ON] * 144 + [OFF]) * 12 + [ON], batch_size)
    assert usage.compute_shares() == pytest.approx({ON: 0.04, OFF: 0.96})


def test_gap_counts_for_no_mode():
    times_s = np.append(np.arange(500), np.arange(500) + 5000) * 10
    usage = measure_usage(times_s, [OFF] * 10 + [ON] * 980 + [OFF] * 10, kwh=times_s / 10)
    assert usage.durations_s == {OFF: 190, ON: 9790}
    assert usage.counters[-1, "kwh"] == 4501
    assert usage.dwell_counts == {}


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_ramp_counts_for_the_next_mode_and_an_outlier_is_no_transition(batch_size):
    modes = [OFF] * 5 + [-1] * 2 + [ON] * 5 + [-1] + [ON] * 5 + [-1] * 9 + [ON] * 2
    usage = measure_usage(np.arange(len(modes)), modes, batch_size)
    assert usage.transitions == {(OFF, ON): 1}
    assert usage.durations_s[OFF] == 5
    assert usage.durations_s[ON] >= 14
    assert usage.duration_s == len(modes) - 1


@pytest.mark.parametrize("lag", [0, 1])
def test_energy_of_a_transition_goes_to_the_consuming_mode(lag):
    modes = np.array(([OFF] * 4 + [ON] * 3) * 20 + [OFF] * 2)
    usage = measure_usage(np.arange(len(modes)) * 60, modes, kwh=100 + np.roll(modes == ON, lag).cumsum())
    assert usage.get_mode_counters(ON) == {"kwh": pytest.approx(60, abs=0.01)}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param([500, 510, 520, 3, 13], 33, id="reset"),
        pytest.param([65510, 65520, 65530, 4, 14], 40, id="16-bit wrap"),
        pytest.param([32750, 32760, -32766, -32756], 30, id="signed wrap"),
        pytest.param([9999.7, 9999.9, 0.1, 0.3], 0.6, id="odometer wrap"),
        pytest.param([500, 510, 0, 0, 0, 520], 20, id="glitch to zero"),
        pytest.param([500, 501, 4294967295, 502], 2, id="glitch upward"),
        pytest.param([500, 501, 90_000, 90_001], 2, id="larger meter fitted"),
        pytest.param([90_000, 90_001, 30_000, 30_001], 2, id="smaller meter fitted"),
        pytest.param([500, 501, 500.9, 501, 502], 2, id="jitter"),
        pytest.param([0, 4, 5, 0, 0, 4, 9, 0, 2], 16, id="daily yield"),
        pytest.param([7, np.nan, 9, np.nan, 12], 5, id="missing values"),
        pytest.param([10, 10.001, 10.002, 15, 20], 10, id="first use after standby"),
    ],
)
@pytest.mark.parametrize("batch_count", [1, 4])
def test_counter_increase(values, expected, batch_count):
    tracker = CounterTracker()
    batches = np.array_split(np.array(values, float), batch_count)
    increases = np.concatenate(
        [tracker.compute_increases(each, np.zeros(len(each), bool)) for each in batches]
    )
    assert increases.min() >= 0
    assert increases.sum() == pytest.approx(expected)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.sampled_from([OFF, ON, 3]), min_size=2, max_size=40), st.integers(1, 7))
def test_batch_size_changes_no_sum(modes, batch_size):
    times_s = np.arange(len(modes)) * 10
    whole, split = (measure_usage(times_s, modes, size, kwh=times_s) for size in (100, batch_size))
    assert (split.durations_s, split.transitions, split.dwell_counts) == (
        whole.durations_s,
        whole.transitions,
        whole.dwell_counts,
    )
    assert split.sum_counters() == {"kwh": pytest.approx(times_s[-1])}


def test_wire_form_round_trips_and_is_bounded():
    usage = Usage({1: 1.5, -1: 2.0}, {(1, 2): 3}, {(1, 7): 2}, {(1, "kwh"): 0.1}, estimated_s=2.0)
    assert (
        unpack_usage(msgspec.msgpack.decode(msgspec.msgpack.encode(pack_usage(usage)), type=PackedUsage))
        == usage
    )
    dense = Usage(transitions={(source, target): source for source in range(40) for target in range(40)})
    decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(pack_usage(dense)), type=PackedUsage)
    assert (len(decoded.transitions), decoded.transitions[0][2]) == (1024, 39)


@pytest.mark.parametrize(
    "packed",
    [
        [[[1, -5]], [], [], {}],
        [[], [], [[1, 64, 1]], {}],
        [[], [], [], {"kwh": [[1, float("nan")]]}],
        [[[1, 1]] * 1025, [], [], {}],
    ],
)
def test_invalid_wire_form_is_rejected(packed):
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode(packed), type=PackedUsage)
