"""The token bucket keeps a month of traffic on a metered link within its budget."""

import numpy as np
import pytest

from agent.delivery import uplink_budget
from agent.settings.stream import StreamSettings
from tests.support.simulated_gateway import SimulatedGateway, get_record_only_settings
from transport.errors import UserError
from transport.protocol.stream_settings import Limit
from transport.protocol.topics import TopicKind

BUDGET_BYTES = 4_000_000
STEP_S = 1800
CHANNELS = tuple("abcdef")


class MeteredGateway(SimulatedGateway):
    """Simulates a link that uses more bytes than the gateway estimates, as retransmissions would."""

    total_bytes = 0

    def start(self):
        self.run_bytes = 0
        super().start()

    def set_online(self, is_online=True):
        is_online = is_online and self.gateway.can_connect
        super().set_online(is_online)
        self.record_traffic(9000 * is_online)

    def record_traffic(self, size_bytes):
        self.run_bytes += size_bytes
        self.total_bytes += size_bytes
        self.gateway.record_wire_bytes(self.run_bytes)

    def deliver_messages(self):
        sent = len(self.published)
        super().deliver_messages()
        self.record_traffic(sum(round(1.2 * len(message.payload)) + 400 for message in self.published[sent:]))

    def run_step(self, level=0.0):
        if self.is_online != self.gateway.can_connect:
            self.set_online()
        self.record_traffic(self.is_online * 250 * STEP_S // self.gateway.keepalive_s)
        self.add_readings(np.full((50, 6), level), CHANNELS)
        self.run(STEP_S, STEP_S)


@pytest.mark.parametrize("fault", ["none", "flapping link", "crash loop"])
def test_monthly_traffic_stays_within_budget(ram_path, fault):
    site = MeteredGateway(
        ram_path,
        uplink_budget_bytes=BUDGET_BYTES,
        stream_settings=get_record_only_settings,
        report_every_s=60,
    )
    step_count = round(uplink_budget.MONTH_S / STEP_S)
    for step in range(step_count):
        site.run_step()
        if fault == "flapping link":
            site.set_online()
        elif fault == "crash loop" and step % 4 == 0:
            site.gateway.close()
            site.start()
    assert BUDGET_BYTES / 3 < site.total_bytes < BUDGET_BYTES
    if fault == "none":
        assert site.collector.reading_count >= 50 * (step_count - 10)


def test_event_is_published_while_budget_delays_reports():
    limited = StreamSettings(limits={"a": Limit(max=5)})
    site = MeteredGateway(uplink_budget_bytes=BUDGET_BYTES, stream_settings=lambda device: limited)
    site.run_step()
    site.record_traffic(195_000)
    report_count = len(site.decode_reports())
    site.run(60, 1, lambda: site.add_readings(np.full(6, 9.0), CHANNELS))
    assert len(site.get_payloads(TopicKind.EVENT)) == 1
    assert [(each.preview, len(each.streams[0].events)) for each in site.decode_reports()[report_count:]] == [
        (True, 1)
    ]
    assert "budget" in site.gateway.active_faults
    site.run(86_400, STEP_S)
    assert site.collector.reading_count == 110 and not site.gateway.active_faults


@pytest.mark.parametrize("budget_bytes", [None, 10_000_000])
def test_planned_monthly_bytes_match_sent_bytes(budget_bytes):
    site, rng = SimulatedGateway(uplink_budget_bytes=budget_bytes), np.random.default_rng(0)
    site.run(43_200, 150, lambda: site.add_readings(rng.normal(size=(100, 6)), CHANNELS))
    sent = uplink_budget.estimate_monthly_bytes(
        payload_bytes=sum(map(len, site.get_payloads(TopicKind.REPORT))),
        message_count=len(site.decode_reports()),
        duration_s=43_200,
        keepalive_s=site.gateway.keepalive_s,
    )
    assert sent == pytest.approx(uplink_budget.plan_monthly_bytes([6], budget_bytes=budget_bytes), rel=0.15)


def test_backlog_larger_than_bucket_is_delivered_without_loss():
    site, rng = MeteredGateway(uplink_budget_bytes=3_000_000), np.random.default_rng(0)
    for device in range(150):
        site.add_readings(rng.normal(size=(60, 10)), tuple("abcdefghij"), str(device))
    site.gateway.flush()
    site.run(STEP_S, STEP_S)
    assert site.collector.reading_count < 9000
    site.run(4 * 86_400, 4 * STEP_S)
    assert site.collector.reading_count == 9000


def test_budget_below_minimum_is_rejected():
    with pytest.raises(UserError, match="at least 3MB"):
        SimulatedGateway(uplink_budget_bytes=100_000)
