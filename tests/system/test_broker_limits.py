"""The agent, `check` and the collector on restricted brokers."""

import re

import pytest
from sqlalchemy import select

from agent import preflight
from collector.service import Collector
from collector.store import open_store, schema
from tests.support.agent_process import AgentProcess, BrokerCollector
from tests.support.processes import Mosquitto, run_edgesketch, wait_until


@pytest.fixture
def mosquitto(tmp_path):
    broker = Mosquitto(tmp_path, "allow_anonymous true\nretain_available false\nmax_qos 0\nmax_keepalive 120")
    yield broker
    broker.kill()


def run_checks(broker_url, state_dir):
    result = run_edgesketch("check", "--gateway", "pump-7", "--broker", broker_url, "--state-dir", state_dir)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("protocol", ["auto", "3.1.1"])
def test_check_and_agent_connect_alike_and_deliver(tmp_path, mosquitto, protocol):
    def read_last_connection():
        return re.findall(r"New client connected from \S+ as (edgesketch-pump.*)", mosquitto.process.log)[-1]

    url = f"{mosquitto.url}?protocol={protocol}"
    with AgentProcess(tmp_path / "site", url) as gateway:
        with BrokerCollector(mosquitto.url):
            text = run_checks(url, gateway.state_dir)
        assert "no retained messages, QoS 0 only" in text and "A collector answers" in text
        check_connection = read_last_connection()
        agent = gateway.start("--report-every", "100ms")
        agent.wait_for_log("Connected to")
        assert read_last_connection() == check_connection
        gateway.send_readings(10)
        with BrokerCollector(mosquitto.url) as collector:
            collector.wait_for_readings(10)
            assert "The agent is running" in run_checks(url, gateway.state_dir)
        assert "closed the connection" not in agent.log


def test_collector_that_starts_later_gets_status_without_retained_message(tmp_path, mosquitto):
    def read_gateways():
        with store.begin_read() as connection:
            return connection.execute(select(schema.gateways.c["name", "online"])).all()

    with AgentProcess(tmp_path / "site", mosquitto.url) as gateway:
        gateway.start().wait_for_log("Connected to")
        gateway.wait_for_ticks(2)
        with (
            open_store(f"sqlite:///{tmp_path}/fleet.db") as store,
            Collector(store, mosquitto.url, listen=("127.0.0.1", 0)),
        ):
            wait_until(lambda: read_gateways() == [("pump-7", True)])


@pytest.mark.parametrize(
    ("files", "note_count"),
    [
        ({"cgroup.controllers": "cpuset cpu io pids\n"}, 1),
        ({"cgroup.controllers": "cpuset cpu io memory pids\n"}, 0),
        ({"cpu": "", "memory": ""}, 0),
        ({"cpu": ""}, 1),
        ({}, 0),
    ],
)
def test_check_notes_disabled_memory_cgroup(tmp_path, monkeypatch, files, note_count):
    monkeypatch.setattr(preflight, "CGROUP_DIRECTORY", tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert ["MemoryMax" in result.text for result in preflight.check_memory_cgroup()] == [True] * note_count
