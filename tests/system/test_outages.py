"""An agent process under broker, collector and network failures, and with a copied state directory."""

import json
import random
import shutil
import signal

import pytest

from summaries.units import HOUR_S
from tests.support.agent_process import AgentProcess, BrokerCollector
from tests.support.brokers import RecordingClient, SecureBroker, TcpProxy
from tests.support.processes import Mosquitto, find_free_port, run_edgesketch, wait_until
from transport.links.base import Message


def test_thirty_day_broker_outage_loses_no_readings_and_bounds_memory(gateway, mosquitto):
    mosquitto.kill()
    agent = gateway.start()
    sizes = []
    for _ in range(30):
        for _ in range(4):
            gateway.send_readings(100)
            gateway.advance_time(6 * HOUR_S)
        sizes.append((agent.read_peak_rss_mib(), gateway.measure_state_bytes()))
    assert sizes[-1][0] < min(sizes[14][0] + 1.5, 64)
    assert sizes[-1][1] < 10_000_000
    assert agent.log.count("nothing listens there") == 1
    mosquitto.start()
    with BrokerCollector(mosquitto.url) as collector:
        assert agent.stop() == 0
        collector.wait_for_readings(gateway.sent_count)


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_reports_are_retransmitted_after_broker_hangs_and_is_killed(gateway, collector, mosquitto, protocol):
    gateway.broker_url += f"?protocol={protocol}"
    gateway.start("--report-every", "1m").wait_for_log(f"with MQTT {protocol}.")
    mosquitto.process.popen.send_signal(signal.SIGSTOP)
    for _ in range(40):
        gateway.send_readings(200)  # Overflows the port's buffer, so it hangs if the agent blocks.
        gateway.advance_time(61)
    mosquitto.kill()
    mosquitto.start()
    collector.wait_for_readings(gateway.sent_count)
    assert not collector.quarantined


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_reports_denied_by_acl_are_diagnosed_and_delivered_once_allowed(tmp_path, protocol):
    """With MQTT 3.1.1 the broker also acknowledges a denied publish."""
    acl = tmp_path / "acl"
    acl.write_text("topic readwrite #\ntopic deny edgesketch/+/report\n")
    broker = Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {acl}")
    try:
        with (
            BrokerCollector(broker.url) as collector,
            AgentProcess(tmp_path, f"{broker.url}?protocol={protocol}") as gateway,
        ):
            gateway.start("--report-every", "1m").wait_for_log("Connected")
            gateway.send_readings(100)
            wait_until(
                lambda: gateway.advance_time(HOUR_S) or "not getting through" in gateway.process.log,
                interval_s=0,
            )
            assert "ACL" in collector.wait_for_problem("unconfirmed")
            assert collector.reading_count == 0
            acl.write_text("topic readwrite #\n")
            broker.process.popen.send_signal(signal.SIGHUP)
            wait_until(lambda: gateway.advance_time(HOUR_S) or collector.reading_count)
            collector.wait_for_readings(100)
    finally:
        broker.kill()


def test_collector_outage_with_broker_queue_overflow_loses_no_readings(tmp_path, start_edgesketch):
    broker = Mosquitto(tmp_path, "allow_anonymous true\nmax_queued_messages 3")
    store = f"sqlite:///{tmp_path}/fleet.db"

    def start_collector():
        return start_edgesketch(
            "collector", "--broker", broker.url, "--store", store, "--listen", f"127.0.0.1:{find_free_port()}"
        )

    try:
        with (
            RecordingClient(broker.url, "edgesketch/+/answer") as listener,
            AgentProcess(tmp_path, broker.url) as gateway,
        ):
            collector = start_collector()
            gateway.start("--report-every", "1m")
            gateway.send_readings(100)
            wait_until(lambda: gateway.advance_time(HOUR_S) or listener.get_events(Message))
            collector.kill()
            for _ in range(48):
                gateway.send_readings(100)
                gateway.advance_time(1.5 * HOUR_S)
            assert "not getting through" in gateway.process.log
            start_collector()
            wait_until(lambda: gateway.advance_time(60) or "getting through again" in gateway.process.log)
            assert gateway.process.stop() == 0
    finally:
        broker.kill()
    fleet = json.loads(run_edgesketch("fleet", "--store", store, "--json").stdout)
    assert fleet["gateways"][0]["readings"] == gateway.sent_count


def test_totals_are_exact_despite_dropped_duplicated_and_reordered_messages(gateway, mosquitto):
    rng, delayed_messages = random.Random(3), []

    def simulate_network(message):
        delayed_messages.extend([message] * rng.choice([0, 1, 1, 2]))
        return [
            delayed_messages.pop(rng.randrange(len(delayed_messages)))
            for _ in range(rng.randint(0, len(delayed_messages)))
        ]

    with BrokerCollector(mosquitto.url, simulate_network) as collector:
        gateway.start("--report-every", "1m").wait_for_log("Connected")
        for _ in range(40):
            gateway.send_readings(20)
            gateway.advance_time(61)
        wait_until(
            lambda: gateway.advance_time(HOUR_S) or collector.reading_count >= gateway.sent_count,
            interval_s=0,
        )
        assert (collector.reading_count, collector.quarantined) == (gateway.sent_count, [])


def test_totals_are_exact_after_state_is_restored_cloned_or_erased(gateway, collector, tmp_path):
    def run_with_backlog():
        gateway.start()
        gateway.send_readings(100)
        gateway.advance_time(60)
        gateway.process.kill()

    run_with_backlog()
    image = shutil.copytree(gateway.state_dir, tmp_path / "image")
    run_with_backlog()

    gateway.start()
    with AgentProcess(tmp_path / "clone", gateway.broker_url) as clone:
        shutil.copytree(image, clone.state_dir)  # Contains a report that has since been delivered.
        clone.start()
        clone.send_readings(30)
        gateway.send_readings(5)
        assert "cloned card" in collector.wait_for_problem("name clash")
        assert (clone.process.stop(), gateway.process.stop()) == (0, 0)
    collector.wait_for_readings(235)

    shutil.rmtree(gateway.state_dir)
    gateway.start()
    gateway.send_readings(7)
    assert gateway.process.stop() == 0
    collector.wait_for_readings(242)
    assert not collector.quarantined


def test_monthly_traffic_stays_under_uplink_budget(tmp_path):
    """A TCP proxy counts the bytes, including TLS overhead, across disconnections and restarts."""
    budget_bytes, rng = 3_000_000, random.Random(1)
    # Wide record-only streams exceed the budget at little CPU cost.
    (tmp_path / "agent.toml").write_text(
        'report_every = "1m"\nintervals = true\nstreams."*".record_only = ["*"]\n'
    )

    def encode_wide_reading(device):
        return json.dumps({"device": device} | {f"c{n}": rng.gauss() for n in range(100)}).encode() + b"\n"

    broker = SecureBroker(tmp_path)
    try:
        with (
            BrokerCollector(broker.build_password_url("_collector")) as collector,
            TcpProxy(broker.password_port) as proxy,
            AgentProcess(tmp_path / "site", broker.build_password_url("pump-7", proxy.port)) as gateway,
        ):
            for _ in range(2):
                flags = ("--config", tmp_path / "agent.toml", "--uplink-budget", budget_bytes)
                gateway.start(*flags, query="&keep=c*").wait_for_log("Connected")
                for step in range(62):
                    gateway.write_lines(encode_wide_reading(f"d{index}") for index in range(12))
                    gateway.advance_time(6 * HOUR_S)
                    if step == 30:
                        proxy.drop_connections()
                        proxy.is_up = True
                assert gateway.process.stop() == 0
            assert collector.reading_count > 0.8 * 2 * 62 * 12
    finally:
        broker.mosquitto.kill()
    # The proxy counts no TCP or IP headers, which add less than a tenth to messages of this size.
    assert budget_bytes / 2 < 1.1 * proxy.forwarded_bytes < budget_bytes
