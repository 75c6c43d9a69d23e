"""An agent process and `check`, with the shipped broker configuration."""

import json

import pytest

from firmware_sim import SerialPort
from tests.support.agent_process import AgentProcess, BrokerCollector
from tests.support.brokers import SecureBroker, get_password
from tests.support.processes import run_edgesketch, wait_until
from transport.protocol import topics


@pytest.fixture
def broker(tmp_path):
    broker = SecureBroker(tmp_path)
    yield broker
    broker.mosquitto.kill()


@pytest.mark.parametrize("authentication", ["password", "certificate"])
def test_reports_use_tls_and_device_names_cannot_inject_topics(tmp_path, broker, authentication):
    names = ["../../pump-8/report", "#", "+/x", "a\x1b[2J\nINFO forged"]
    password_url = f"mqtts://pump-7@localhost:{broker.password_port}?ca={tmp_path}/ca.crt"
    url = password_url if authentication == "password" else broker.build_certificate_url("pump-7")
    with (
        BrokerCollector(broker.build_password_url("_collector")) as collector,
        AgentProcess(tmp_path / "site", url) as gateway,
    ):
        agent = gateway.start(environment={"EDGESKETCH_BROKER_PASSWORD": get_password("pump-7")})
        gateway.write_lines(json.dumps({"device": name, "temp_c": 4.5}).encode() + b"\n" for name in names)
        assert agent.stop() == 0
        collector.wait_for_readings(len(names))
    senders = {
        topics.parse_topic(message.topic).gateway
        for message in collector.received_messages
        if message.topic != topics.COLLECTOR_ONLINE
    }
    assert senders == {"pump-7"}
    assert {path.name for path in gateway.state_dir.iterdir()} == {"state.db", "state.db.backup"}
    for forbidden_text in (get_password("pump-7"), "denied", "\x1b", "\nINFO forged"):
        assert forbidden_text not in agent.log


def test_authentication_failure_is_logged_once_without_password(tmp_path, broker):
    url = f"mqtts://pump-7:not-hunter2@localhost:{broker.password_port}?ca={tmp_path}/ca.crt"
    with AgentProcess(tmp_path / "site", url) as gateway:
        agent = gateway.start()
        wait_until(lambda: broker.mosquitto.process.log.count("not authorised") >= 3)
        assert agent.log.count("user name and password") == 1
        assert agent.stop() == 0
    assert "more like this" in agent.log
    assert "hunter2" not in agent.log


def test_check_passes_valid_configuration_and_estimates_monthly_traffic(tmp_path, broker):
    (tmp_path / "log.csv").write_text("temp_c,rh\n4.5,80\n4.7,82\n")
    (tmp_path / "agent.toml").write_text(
        f'gateway = "pump-7"\nstate_dir = "state"\nsources = ["log.csv"]\n'
        f'broker = "mqtts://pump-7@localhost:{broker.password_port}?ca=ca.crt&password_file=pump-7.password"\n'
    )
    with BrokerCollector(broker.build_password_url("_collector")):
        result = run_edgesketch("check", "--config", tmp_path / "agent.toml")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [
        line for line in result.stdout.splitlines() if "MemoryMax" not in line
    ]  # It depends on the host.
    assert {line.split()[0] for line in lines} == {"ok"}
    for expected_text in ("gives rh, temp_c", "over TLS", "A collector answers", "MB a month"):
        assert expected_text in result.stdout
    assert not (tmp_path / "state").exists()


def test_check_reports_every_failure_in_one_run(tmp_path, broker):
    with SerialPort(tmp_path / "port") as port:
        result = run_edgesketch(
            *(
                "check",
                "--gateway",
                "pump-8",
                "--broker",
                broker.build_password_url("pump-7"),
                "--memory",
                "10MiB",
            ),
            *("--source", f"serial://{tmp_path}/absent", "--state-dir", port.path / "state"),
            *("--uplink-budget", "1kB"),
        )
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    fixes = ("--memory", "--state-dir", "Plug the device in", "ACL", "Give at least 3MB")
    assert (result.returncode, result.stderr, len(failures)) == (1, "", len(fixes))
    assert all(fix in line for fix, line in zip(fixes, failures, strict=True))
