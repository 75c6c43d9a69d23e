"""A gateway reports the readings that were dated by a clock that no collector checked."""

import pytest

from summaries.units import DAY_S
from tests.support.simulated_gateway import SimulatedGateway, get_record_only_settings
from transport.protocol.topics import TopicKind


@pytest.mark.parametrize(
    ("is_online", "clock_error_s", "expected"),
    [
        (False, -3 * DAY_S, "early"),
        (False, 3 * DAY_S, "late"),
        (False, -1200, "early"),
        (False, 1200, "late"),
        (False, 0, None),
        (True, -3 * DAY_S, None),
    ],
)
def test_offline_run_with_a_wrong_clock_sets_a_fault_for_a_day(ram_path, is_online, clock_error_s, expected):
    site = SimulatedGateway(ram_path / "state", stream_settings=get_record_only_settings)
    site.stop()
    site.is_online, site.clock_error_s = is_online, clock_error_s
    site.start()
    site.run(30, before_step=lambda: site.add_readings([1.0]))
    site.stop()
    site.is_online, site.clock_error_s = True, 0.0
    site.start()
    site.run(60)
    message = site.gateway.active_faults.get("unverified times")
    assert expected in message if expected else message is None
    assert (b"unverified times" in site.get_payloads(TopicKind.STATUS)[-1]) == bool(expected)
    site.run(2 * DAY_S, step_s=DAY_S)
    assert "unverified times" not in site.gateway.active_faults
