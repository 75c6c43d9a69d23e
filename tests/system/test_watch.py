import json

from tests.support.processes import wait_until
from tests.support.simulated_gateway import SimulatedGateway
from transport.links.mqtt import MqttLink
from transport.urls import parse_broker


def test_watch_prints_published_messages_and_escapes_device_names(mosquitto, start_edgesketch):
    text_watcher = start_edgesketch("watch", "--broker", mosquitto.url)
    json_watcher = start_edgesketch("watch", "--broker", mosquitto.url, "--json", "--gateway", "site")
    for watcher in (text_watcher, json_watcher):
        watcher.wait_for_log("Watching")
    gateway = SimulatedGateway(intervals=True)
    gateway.add_readings([20.0, 22.0], ["temp_c"], device="room\x1b[2J")
    gateway.stop()
    with MqttLink(parse_broker(mosquitto.url)) as link:
        link.wait_until_connected()
        link.publish_message("edgesketch/other/report", b"garbage")
        state = json.loads(gateway.get_payloads("state")[0]) | {"learning_left_s": 10**400}
        link.publish_message("edgesketch/huge/stream/_/state", json.dumps(state).encode())
        for message in gateway.published:
            link.publish_message(message.topic, message.payload)
        assert link.flush(60)

    text_watcher.wait_for_log("site  stopped")
    assert "other  cannot be read (malformed" in text_watcher.log
    assert "huge  cannot be read (malformed" in text_watcher.log
    assert "site/room\\x1b[2J  2 readings" in text_watcher.log and "temp_c 21" in text_watcher.log
    wait_until(lambda: '"stopped":true' in json_watcher.log and json_watcher.log.endswith("\n"))
    lines = [json.loads(line) for line in json_watcher.log.splitlines()[1:]]
    (report,) = (line for line in lines if line["type"] == "report")
    assert report["streams"][0]["channels"]["temp_c"]["mean"] == 21
    assert {line["gateway"] for line in lines} == {"site"}
