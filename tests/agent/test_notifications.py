"""The JSON notifications that subscribers receive, and remote commands."""

import json

import jinja2
import numpy as np
import pytest

from agent.settings.stream import StreamSettings
from tests.support.simulated_gateway import SimulatedGateway
from transport.protocol.stream_settings import Limit
from transport.protocol.topics import TopicKind, build_topic

SETTINGS_WITH_LIMIT = StreamSettings(limits={"a": Limit(max=100)})


def decode_messages(site, kind):
    return [json.loads(payload) for payload in site.get_payloads(kind)]


def feed_level(site, level, duration_s):
    rng = np.random.default_rng(round(site.now_s))
    return site.run(duration_s, 10, lambda: site.add_readings(rng.normal(level, 1, 10), device="pump/1"))


def send_commands(site, *commands):
    listed = [{"device": "pump/1", **each} for each in commands]
    site.gateway.handle_message(
        build_topic("site", TopicKind.COMMANDS), json.dumps({"commands": listed}).encode(), retained=True
    )
    site.deliver_messages()
    return (
        decode_messages(site, TopicKind.COMMAND_RESULTS)[-1]["results"]
        if decode_messages(site, TopicKind.COMMAND_RESULTS)
        else None
    )


def test_state_is_retained_and_published_only_on_change():
    site = SimulatedGateway(stream_settings=lambda device: StreamSettings(learn_for="20m"))
    feed_level(site, 0, 900)
    feed_level(site, 50, 900)
    feed_level(site, 0, 1800)
    before = len(decode_messages(site, TopicKind.STATE))
    feed_level(site, 0, 3600)
    assert len(decode_messages(site, TopicKind.STATE)) <= before + 3
    low_state = decode_messages(site, TopicKind.STATE)[-1]
    feed_level(site, 50, 900)
    latest = decode_messages(site, TopicKind.STATE)[-1]
    assert None is not low_state["mode"] != latest["mode"] is not None
    assert (latest["device"], latest["mode_name"], latest["learning_left_s"]) == ("pump/1", "a high", 0)
    assert {each.retain for each in site.published if each.topic.endswith("/pump%2F1/state")} == {True}


def test_offline_event_is_published_after_reconnect_and_cleared_with_same_id():
    site = SimulatedGateway(stream_settings=lambda device: SETTINGS_WITH_LIMIT)
    site.set_online(False)
    feed_level(site, 200, 120)
    site.set_online()
    site.deliver_messages()
    assert decode_messages(site, TopicKind.STATE)[-1]["events"] == [
        decode_messages(site, TopicKind.EVENT)[0]["id"]
    ]
    feed_level(site, 0, 300)
    raised, cleared = decode_messages(site, TopicKind.EVENT)
    assert (raised["state"], cleared["state"], cleared["id"]) == ("raised", "cleared", raised["id"])
    assert raised["raised"].startswith("2027-01-15T08:0")


def test_interval_statistics_are_published_only_when_enabled():
    disabled, enabled = SimulatedGateway(), SimulatedGateway(intervals=True)
    for site in (disabled, enabled):
        site.add_readings([1.0, 2.0, 3.0])
        site.stop()
    assert not decode_messages(disabled, TopicKind.INTERVAL)
    (interval,) = decode_messages(enabled, TopicKind.INTERVAL)
    assert interval["channels"] == {"a": {"count": 3, "mean": 2.0, "sd": 1.0, "min": 1.0, "max": 3.0}}


def test_home_assistant_templates_render_published_messages():
    site = SimulatedGateway(home_assistant=True, stream_settings=lambda device: SETTINGS_WITH_LIMIT)
    feed_level(site, 200, 300)
    latest = {each.topic: json.loads(each.payload) for each in site.published if each.retain}
    rendered = {}
    for config in decode_messages(site, "config"):
        if "components" in config:  # The value sensors are in test_home_assistant.py.
            continue
        value = jinja2.Template(config["value_template"]).render(value_json=latest[config["state_topic"]])
        online = jinja2.Template(config["availability_template"]).render(
            value_json=latest[config["availability_topic"]]
        )
        rendered[config["name"]] = value, online
    assert rendered.keys() == {"Mode", "Novelty", "Problem"}
    assert rendered["Problem"] == ("ON", "online") and float(rendered["Novelty"][0]) >= 0


def test_command_executes_once_across_restart(tmp_path):
    site = SimulatedGateway(tmp_path)
    feed_level(site, 0, 600)
    relearn = {"id": "1", "action": "relearn"}
    assert send_commands(site, relearn) == {"1": None}
    assert not site.gateway.streams["pump/1"].get_modes()
    feed_level(site, 0, 600)
    mode = site.gateway.streams["pump/1"].state.mode
    rename = {"id": "2", "action": "name_mode", "mode": mode, "name": "Idle"}
    assert send_commands(site, relearn, rename) == {"1": None, "2": None}
    assert decode_messages(site, TopicKind.STATE)[-1]["mode_name"] == "Idle"
    site.gateway.close()
    site.start()
    assert send_commands(site, relearn) == {"1": None}
    assert {each.id: each.name for each in site.gateway.streams["pump/1"].get_modes()}[mode] == "Idle"


def test_mute_command_clears_event():
    site = SimulatedGateway(stream_settings=lambda device: SETTINGS_WITH_LIMIT)
    ((_, event),) = feed_level(site, 200, 120)
    assert send_commands(site, {"id": "1", "action": "mute_event", "event": event.id}) == {"1": None}
    site.run(1)
    assert decode_messages(site, TopicKind.EVENT)[-1]["state"] == "cleared"


def test_failed_command_returns_error_message():
    site = SimulatedGateway()
    feed_level(site, 0, 60)
    results = send_commands(
        site, {"id": "1", "action": "accept_mode", "mode": 9}, {"id": "2", "action": "relearn", "device": "x"}
    )
    assert results == {"1": "this stream has no mode 9", "2": "this gateway has no such stream"}


@pytest.mark.parametrize(
    "fields",
    [
        {"action": "reboot"},
        {"action": "relearn", "broker": "x"},
        {"action": "name_mode", "mode": 1, "name": "\x1b[2J"},
    ],
)
def test_unsupported_command_is_counted_as_malformed(fields):
    site = SimulatedGateway()
    feed_level(site, 0, 60)
    assert send_commands(site, {"id": "1", **fields}) is None
    assert site.gateway.counters == {"malformed message from the broker": 1}


def test_evicted_stream_is_removed_from_home_assistant_after_outage():
    site = SimulatedGateway(memory_bytes=1_500_000, home_assistant=True)
    site.add_readings([1], device="old")
    site.run(10)
    retained_topics = {each.topic for each in site.published if each.retain and b'old"' in each.payload}
    assert len(retained_topics) == 4
    site.set_online(False)
    site.run(40 * 86_400, 86_400)
    for number in range(300):
        site.add_readings([1], device=f"new-{number}")
    site.run(10)
    assert "old" not in site.gateway.streams
    site.set_online()
    site.run(10)
    latest = {each.topic: each.payload for each in site.published if each.retain}
    assert {latest[topic] for topic in retained_topics} == {b""}


def test_discovery_and_status_are_resent_when_home_assistant_starts():
    site = SimulatedGateway(home_assistant=True)
    feed_level(site, 0, 30)
    retained_topics = {each.topic for each in site.published if each.retain}
    site.published.clear()
    assert "homeassistant/status" in site.gateway.subscriptions
    site.gateway.handle_message("homeassistant/status", b"online")
    site.deliver_messages()
    assert {each.topic for each in site.published} == retained_topics
