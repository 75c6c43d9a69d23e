"""Limits with a mode condition, the detector's sensitivity, and relearning one channel."""

import numpy as np
import pytest

from agent.settings.stream import StreamSettings
from tests.agent.streams.harness import DAY_S, HOUR_S, IDLE, RUNNING, StreamHarness
from transport.protocol.stream_settings import Limit


@pytest.mark.parametrize("faulty_current", [5.0, IDLE[0]])
def test_conditional_limit_holds_even_after_the_fault_has_formed_a_mode(faulty_current):
    harness = StreamHarness(limits={"current": Limit(min=6, mode="Running", severity="warning")})
    harness.complete_warm_up()
    harness.execute_command("name_mode", mode=harness.find_mode(RUNNING).id, name="running")
    harness.feed_duty_cycle(3 * HOUR_S)
    assert harness.get_raised("limit") == []
    for count in (1, 2):
        harness.feed_mode((faulty_current, *RUNNING[1:]), 6 * HOUR_S)
        assert (len(harness.get_raised("limit")), len(harness.get_cleared("limit"))) == (count, count - 1)
        harness.feed_duty_cycle(2 * HOUR_S)
    event = harness.get_raised("limit")[0]
    assert event.severity == "warning"
    assert event.message.startswith("current below 6 while Running: ")


def test_sensitivity_scales_the_smallest_fault_that_is_raised():
    def find_smallest_fault(sensitivity):
        harness = StreamHarness().complete_warm_up()
        harness.stream.apply_settings(StreamSettings(sensitivity=sensitivity))
        harness.feed_duty_cycle(6 * HOUR_S)
        assert harness.get_raised() == []
        for offset in np.arange(0.3, 6, 0.3):
            harness.feed_mode(np.add(RUNNING, (0, 0, offset)), HOUR_S / 4)
            if harness.get_raised("novelty"):
                return offset
        return np.inf

    assert find_smallest_fault("high") < find_smallest_fault("normal") < find_smallest_fault("low") < np.inf


@pytest.mark.parametrize("settings", [{}, {"freeze_after": "1d"}])
def test_relearning_one_channel_leaves_the_others_monitored(settings):
    def feed_cycles(offsets, duration_s):
        for _ in range(round(duration_s / (HOUR_S / 2))):
            for centre in (IDLE, RUNNING):
                harness.feed_mode(np.add(centre, offsets), HOUR_S / 4)

    def list_open_channels():
        return [next(iter(event.channels)) for event in harness.get_latest() if event.cleared_s is None]

    harness = StreamHarness(**settings).complete_warm_up()
    feed_cycles((0, 0, 8), HOUR_S)
    assert list_open_channels() == ["temp"]
    harness.execute_command("relearn", channel="temp")
    feed_cycles((0, 0, 8), 2 * HOUR_S)
    harness.restart_stream()
    feed_cycles((0, 0, 8), HOUR_S)
    assert (list_open_channels(), harness.stream.state.learning_left_s) == ([], 0)
    feed_cycles((0, 1, 8), HOUR_S)
    assert list_open_channels() == ["vibration"]
    feed_cycles((0, 0, 8), DAY_S)
    assert (list_open_channels(), len(harness.get_raised())) == ([], 2)
    feed_cycles((0, 0, 0), HOUR_S)
    assert list_open_channels() == ["temp"]
    with pytest.raises(ValueError, match="no channel 'flow'"):
        harness.execute_command("relearn", channel="flow")
