"""Settings from a collector to agent processes, over TLS and through the shipped ACL."""

import contextlib

import httpx

from collector.service import Collector
from tests.collector.reports import on_both_databases
from tests.support.agent_process import AgentProcess
from tests.support.brokers import SecureBroker
from tests.support.processes import wait_until

NAMES = ("pump-7", "pump-8")


@on_both_databases
def test_group_limit_reaches_an_offline_gateway_and_survives_restarts(store, tmp_path):
    @contextlib.contextmanager
    def run_collector():
        url = broker.build_password_url("_collector")
        with (
            Collector(store, url, listen=("127.0.0.1", 0)) as collector,
            httpx.Client(base_url=collector.url, timeout=90, trust_env=False) as client,
        ):
            yield client

    def start_agent(agent):
        agent.start("--config", config, "--report-every", "1s")

    def send_pressure(agent, value):
        agent.write_lines([b'{"pressure_bar": %f}\n' % value] * 10)

    def get_states():
        deliveries = client.get("/api/groups/pumps/settings").json()["deliveries"]
        return [each["state"] for each in deliveries]

    def list_events():
        events = client.get("/api/fleet").json()["events"]
        return sorted((each["gateway"], each["severity"], each["message"]) for each in events)

    (config := tmp_path / "agent.toml").write_text(
        'remote_settings = true\n[streams."*"]\ngroup = "pumps"\nlimits.pressure_bar = { max = 10 }\n'
    )
    with contextlib.ExitStack() as stack:
        broker = SecureBroker(tmp_path)
        stack.callback(broker.mosquitto.kill)
        online, offline = agents = [
            stack.enter_context(AgentProcess(tmp_path / name, broker.build_password_url(name), name))
            for name in NAMES
        ]
        with run_collector() as client:
            for agent in agents:
                start_agent(agent)
                send_pressure(agent, 4)
            wait_until(lambda: client.get("/api/streams/2").is_success)
            assert offline.process.stop() == 0
            url = "/api/groups/pumps/settings"
            assert client.put(url, json={"baseline": "other.sketch"}).status_code == 400
            client.put(url, json={"limits": {"pressure_bar": {"max": 11}}})
            wait_until(lambda: get_states() == ["refused", "pending"])
            client.put(url, json={"limits": {"pressure_bar": {"min": 3, "severity": "warning"}}})
            wait_until(lambda: get_states() == ["applied", "pending"])
        with run_collector() as client:
            start_agent(offline)
            wait_until(lambda: get_states() == ["applied", "applied"])
            gateway = client.get("/api/gateways/pump-8").json()["gateway"]
            assert 0 < gateway["inventory"]["host"]["memory_bytes"] < 64 * 2**20

        # No collector runs, so the limit can come only from the gateway's own state.
        online.process.kill()
        start_agent(online)
        for agent in agents:
            send_pressure(agent, 2)
            agent.advance_time(10)
            agent.process.wait_for_log("Raised: pressure_bar below 3")
        with run_collector() as client:
            wait_until(
                lambda: list_events() == [(name, "warning", "pressure_bar below 3: 2") for name in NAMES]
            )
