"""Integration tests of collectors with real agents, mosquitto and PostgreSQL."""

import signal
import time

import httpx
import numpy as np
import pytest

from collector import subscriber
from collector.service import Collector
from collector.store import open_store
from firmware_sim import Bias, Pump
from tests.collector.reports import START_S, ReportFactory, assert_exact_statistics, read_fleet
from tests.support.agent_process import AgentProcess
from tests.support.brokers import RecordingClient, SecureBroker
from tests.support.processes import Mosquitto, find_free_port, wait_until
from transport.protocol.receipts import encode_receipt_response


def count_stored_readings(store):
    return {gateway.name: gateway.readings for gateway in read_fleet(store).gateways}


def publish_reports(sender, reports):
    for report in reports:
        assert sender.link.publish_message(f"edgesketch/{report.gateway}/report", report.payload)
    assert sender.link.flush(90)


def get_stored_report_count(port):
    metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=90, trust_env=False).text
    return float(metrics.partition('edgesketch_messages_total{outcome="stored"} ')[2].split()[0])


@pytest.fixture
def unbounded_queue_broker(tmp_path):
    broker = Mosquitto(tmp_path, "allow_anonymous true\nmax_queued_messages 0")
    yield broker
    broker.kill()


def test_totals_are_exact_when_one_of_two_collectors_is_killed(
    postgres, unbounded_queue_broker, start_edgesketch, tmp_path
):
    url, broker, ports = (
        postgres.create_database(),
        unbounded_queue_broker.url,
        (find_free_port(), find_free_port()),
    )
    killed, survivor = (
        start_edgesketch("collector", "--broker", broker, "--store", url, "--listen", f"127.0.0.1:{port}")
        for port in ports
    )
    sites = [ReportFactory(f"site-{n}", n) for n in range(21)]
    reports = [site.create_report(START_S + 300 * index) for index in range(60) for site in sites]
    for collector in (killed, survivor):
        collector.wait_for_log("Connected to")

    with (
        open_store(url) as store,
        AgentProcess(tmp_path / "site", broker) as agent,
        RecordingClient(broker) as sender,
    ):
        sent = []

        def send_agent_reports(count):
            for _ in range(count):
                sent.append(agent.send_readings(300).values)
                agent.advance_time(301)

        agent.start("--report-every", "5m").wait_for_log("Connected to")
        publish_reports(sender, reports[:200])
        wait_until(lambda: all(map(get_stored_report_count, ports)))
        publish_reports(sender, reports[200:700])
        # The broker keeps routing to the suspended collector, so those messages are lost when it is killed.
        killed.popen.send_signal(signal.SIGSTOP)
        publish_reports(sender, reports[700:])
        send_agent_reports(4)
        killed.kill()
        assert sum(count_stored_readings(store).values()) < 40 * len(reports)

        # The agent retransmits after a receipt query. The synthetic sites resend all their reports.
        publish_reports(sender, reports)
        expected = {site.name: 60 * 40 for site in sites} | {agent.name: agent.sent_count}
        wait_until(lambda: agent.advance_time(3600) or count_stored_readings(store) == expected)
        groups = read_fleet(store).groups
    assert_exact_statistics(groups[0].channels, np.concatenate([site.get_readings() for site in sites]))
    assert_exact_statistics(groups[1].channels, np.concatenate(sent))
    assert survivor.stop() == 0


def test_reports_are_stored_after_a_database_outage(postgres, mosquitto):
    site = ReportFactory("a")
    with (
        open_store(postgres.create_database()) as store,
        Collector(store, mosquitto.url, listen=("127.0.0.1", 0)) as collector,
        httpx.Client(base_url=collector.url, timeout=90, trust_env=False) as client,
        RecordingClient(mosquitto.url) as sender,
    ):
        wait_until(lambda: client.get("/health").status_code == 200)
        postgres.stop()
        try:
            publish_reports(sender, site.create_reports(1))
            wait_until(lambda: collector.subscriber.store_error)
            assert [client.get(path).status_code for path in ("/health", "/api/fleet")] == [503, 503]
        finally:
            postgres.start()
        wait_until(lambda: collector.subscriber.outcomes["stored"] == 4)
        assert client.get("/api/fleet").json()["gateways"][0]["readings"] == 160


def test_invalid_payloads_do_not_stop_ingestion(collector, client, mosquitto):
    with RecordingClient(mosquitto.url) as sender:
        for kind in ("report", "status", "ask", "obeyed"):
            sender.publish_and_flush(f"edgesketch/a/{kind}", b'{"online": "\\u0000"')
        sender.publish_and_flush("edgesketch/a/report", bytes(2_000_000))
        publish_reports(sender, [ReportFactory("a").create_report(time.time() - 300)])
    wait_until(lambda: collector.subscriber.outcomes["stored"])
    assert +collector.subscriber.outcomes == {"stored": 1, "set_aside": 1, "refused": 4}
    assert "malformed" in client.get("/api/gateways/a").json()["set_aside"][0]["reason"]


@pytest.fixture
def secure_broker(tmp_path):
    broker = SecureBroker(tmp_path)
    yield broker
    broker.mosquitto.kill()


def test_commands_reach_a_real_agent_under_the_deployed_acl(store, secure_broker, tmp_path, monkeypatch):
    # The agent runs on simulated time, which the collector would correct as clock skew.
    monkeypatch.setattr(subscriber._BacklogTracker, "get_send_time_bound", lambda *_: None)
    monkeypatch.setattr(
        subscriber,
        "encode_receipt_response",
        lambda *arguments, overlaps: encode_receipt_response(*arguments[:-1]),
    )
    with (
        Collector(
            store, secure_broker.build_password_url("_collector"), listen=("127.0.0.1", 0)
        ) as collector,
        httpx.Client(base_url=collector.url, timeout=90, trust_env=False) as client,
        AgentProcess(tmp_path / "site", secure_broker.build_password_url("pump-7")) as site,
    ):

        def run_until(condition):
            def run_step():
                site.send_readings(300)
                site.advance_time(301)
                stream = client.get("/api/streams/1").json()
                return "error" not in stream and condition(stream)

            return wait_until(run_step)

        def get_open_events(stream):
            return {event["kind"]: event for event in stream["events"] if event["cleared_s"] is None}

        def send_command(**fields):
            return client.post("/api/streams/1/commands", json=fields).raise_for_status().json()[0]

        def wait_for_result(issued):
            def find_completed():
                commands = client.get("/api/gateways/pump-7").json()["commands"]
                return [c for c in commands if c["command"] == issued["command"] and c["answered_s"]]

            return wait_until(find_completed)[0]["refusal"]

        site.set_wall_clock(time.time() - 3 * 86_400)  # Keeps the simulated time in the past.
        site.board = Pump(seed=1, rate_hz=0.02)
        site.start("--report-every", "5m")
        site.send_readings(3000)
        site.advance_time(86_400)
        mode = run_until(lambda stream: not stream["state"]["learning_left_s"] and stream["modes"])[0]["id"]

        # The broker retains this command while the gateway is offline.
        assert site.process.stop() == 0
        name_command = send_command(action="name_mode", mode=mode, name="full load")
        site.start("--report-every", "5m")
        assert wait_for_result(name_command) is None
        with RecordingClient(secure_broker.build_password_url("_viewer"), "edgesketch/+/report") as viewer:
            run_until(lambda _: any(b"full load" in report for report in viewer.get_payloads()))
        assert "mode" in wait_for_result(send_command(action="accept_mode", mode=999))

        site.board.inject(Bias("vibration_mm_s", 9.0))
        novelty = run_until(lambda stream: get_open_events(stream).get("novelty"))
        assert wait_for_result(send_command(action="mute_event", event=novelty["id"])) is None
        assert wait_for_result(send_command(action="accept_event", event=novelty["id"])) is None
        run_until(lambda stream: novelty["id"] in {e["id"] for e in stream["events"] if e["cleared_s"]})

        assert wait_for_result(send_command(action="relearn")) is None
        run_until(lambda stream: stream["state"]["learning_left_s"] > 0)
