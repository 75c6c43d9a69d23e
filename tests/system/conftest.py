import pytest

from tests.support.agent_process import AgentProcess, BrokerCollector


@pytest.fixture
def gateway(tmp_path, mosquitto):
    with AgentProcess(tmp_path / "site", mosquitto.url) as gateway:
        yield gateway


@pytest.fixture
def collector(mosquitto):
    with BrokerCollector(mosquitto.url) as collector:
        yield collector
