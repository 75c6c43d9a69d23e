"""Tests of the configuration, ACL and certificate script in deploy/mosquitto, against a real broker."""

import re

import pytest

from agent.gateway import Gateway, GatewaySettings
from tests.support.brokers import RecordingClient, SecureBroker, get_password
from transport.errors import UserError
from transport.links.base import Message, Rejected
from transport.links.mqtt import MqttLink
from transport.protocol import topics
from transport.protocol.topics import TopicKind
from transport.urls import parse_broker

COLLECTOR_KINDS = {TopicKind.RECEIPT_RESPONSE, TopicKind.COMMANDS}


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    broker = SecureBroker(tmp_path_factory.mktemp("broker"))
    yield broker
    broker.mosquitto.kill()


def build_gateway_topics(gateway, kinds=TopicKind):
    return {topics.build_topic(gateway, kind, "a/b") for kind in kinds}


def collect_topics(subscriber):
    """Return the topics that `subscriber` receives before the sentinel payload b"end"."""
    subscriber.wait_for_events(Message)
    while b"end" not in subscriber.get_payloads():
        subscriber.wait_for_events(Message, len(subscriber.get_payloads()) + 1)
    return {message.topic for message in subscriber.get_events(Message) if message.payload != b"end"}


@pytest.mark.parametrize("url_builder", ["build_password_url", "build_certificate_url"])
def test_gateway_can_publish_only_to_its_own_topics(broker, url_builder):
    allowed = build_gateway_topics("pump-7", set(TopicKind) - COLLECTOR_KINDS) | {
        topics.build_discovery_topic("sensor", "pump-7", "x")
    }
    denied = build_gateway_topics("pump-8") | build_gateway_topics("pump-7", COLLECTOR_KINDS)
    denied |= {topics.COLLECTOR_ONLINE, topics.ALERTS, topics.build_discovery_topic("sensor", "pump-8", "x")}
    with (
        RecordingClient(broker.build_password_url("_viewer"), "#") as viewer,
        RecordingClient(getattr(broker, url_builder)("pump-7")) as gateway,
    ):
        for topic in allowed | denied:
            gateway.publish_and_flush(topic, b"")
        gateway.publish_and_flush(topics.build_topic("pump-7", TopicKind.REPORT), b"end")
        assert collect_topics(viewer) == allowed
        assert len(gateway.wait_for_events(Rejected, len(denied))) == len(denied)


def test_gateway_can_read_exactly_the_agent_subscriptions(broker):
    expected = Gateway(GatewaySettings("pump-7"), now_s=0.0, unix_s=0.0).subscriptions
    with (
        RecordingClient(broker.build_password_url("pump-7"), "#") as gateway,
        RecordingClient(broker.build_password_url("pump-7")) as clone,
        RecordingClient(broker.build_password_url("pump-8")) as other_gateway,
        RecordingClient(broker.build_password_url("_collector")) as collector,
    ):
        for topic in (
            build_gateway_topics("pump-8")
            | build_gateway_topics("pump-7")
            | {topics.ALERTS, topics.COLLECTOR_ONLINE}
        ):
            clone.publish_and_flush(topic, b"")
            other_gateway.publish_and_flush(topic, b"")
            collector.publish_and_flush(topic, b"")
        collector.publish_and_flush(topics.COLLECTOR_ONLINE, b"end")
        assert collect_topics(gateway) == set(expected)


def test_collector_can_use_shared_subscription(broker):
    shared = f"$share/collectors/{topics.build_kind_filter(TopicKind.REPORT)}"
    with (
        RecordingClient(broker.build_password_url("_collector"), shared) as collector,
        RecordingClient(broker.build_password_url("pump-7")) as gateway,
    ):
        gateway.publish_and_flush(topics.build_topic("pump-7", TopicKind.REPORT), b"report")
        assert collector.wait_for_events(Message)[0].payload == b"report"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mqtts://pump-7:{password}@localhost:{port}", "not trusted"),
        ("mqtts://pump-7:{password}@127.0.0.1:{port}?ca={directory}/ca.crt", "not valid for '127.0.0.1'"),
        ("mqtts://pump-8:{password}@localhost:{port}?ca={directory}/ca.crt", "user name and password"),
        ("mqtts://localhost:{port}?ca={directory}/ca.crt&protocol=3.1.1", "user name and password"),
        ("mqtts://localhost:{certificate_port}?ca={directory}/ca.crt", "client certificate"),
        ("mqtt://localhost:{port}", "mqtts://"),
        ("mqtts://localhost:{plain_port}?ca={directory}/ca.crt", "mqtt://"),
        ("mqtts://localhost:{port}?ca={directory}/acl", "holds no certificate"),
        ("mqtts://localhost:{port}?ca={directory}/nothing.crt", "No such file"),
        ("mqtts://localhost:{port}?cert={directory}/broker.crt&key={directory}/ca.key", "its own key"),
    ],
)
def test_connection_error_names_cause_and_omits_password(broker, url, cause):
    url = url.format(
        password=get_password("pump-7"),
        port=broker.password_port,
        certificate_port=broker.certificate_port,
        plain_port=broker.mosquitto.port,
        directory=broker.directory,
    )
    with pytest.raises(UserError) as error, MqttLink(parse_broker(url)) as link:
        link.wait_until_connected()
    assert cause in str(error.value)
    assert get_password("pump-7") not in str(error.value)


@pytest.mark.parametrize("name", ["pump-7", "pump.7", "Pümpe 7"])
def test_discovery_topic_passes_acl_and_home_assistant_pattern(tmp_path, name):
    topic = topics.build_discovery_topic("sensor", name, "edgesketch_1_mode")
    assert re.fullmatch(r"homeassistant/\w+/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config", topic)
    broker = SecureBroker(tmp_path, users=("_viewer", name))
    try:
        with (
            RecordingClient(broker.build_password_url("_viewer"), "homeassistant/+/+/+/config") as viewer,
            RecordingClient(broker.build_password_url(name), topics.HOME_ASSISTANT_STATUS) as gateway,
        ):
            gateway.publish_and_flush(topic, b"{}")
            viewer.publish_and_flush(topics.HOME_ASSISTANT_STATUS, b"online")
            assert viewer.wait_for_events(Message)[0].topic == topic
            assert gateway.wait_for_events(Message)[0].payload == b"online"
    finally:
        broker.mosquitto.kill()
