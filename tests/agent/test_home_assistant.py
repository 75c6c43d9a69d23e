"""Home Assistant's value sensors, rendered from the retained messages as Home Assistant does."""

import json

import jinja2
import numpy as np
import pytest

from agent.gateway import GatewaySettings
from agent.settings.stream import StreamSettings
from edgesketch.testing.in_memory import InMemoryGateway
from firmware_sim import Compressor
from transport.readings import Batch

START_S = 1_800_000_000.0


class RecordingGateway(InMemoryGateway):
    def __init__(self, **units):
        stream_settings = StreamSettings(units=units)
        settings = GatewaySettings("site", home_assistant=True, stream_settings=lambda _: stream_settings)
        super().__init__(settings, start_s=START_S)
        self.retained, self.discovery_count = {}, 0
        self._collector.handle_message, self._forward_message = (
            self._record_message,
            self._collector.handle_message,
        )

    def _record_message(self, message):
        if message.retain:
            self.retained[message.topic] = json.loads(message.payload)
            self.discovery_count += message.topic.startswith("homeassistant/device/site/")
        return self._forward_message(message)

    def render_sensors(self):
        """Return each sensor's value, unit, device class and state class, by name."""
        (config,) = [each for each in self.retained.values() if "components" in each]
        state = self.retained[config["state_topic"]]
        return {
            sensor["name"]: (
                float(jinja2.Template(sensor["value_template"]).render(value_json=state)),
                *map(sensor.get, ("unit_of_measurement", "device_class", "state_class")),
            )
            for sensor in config["components"].values()
            if sensor != {"platform": "sensor"}
        }


def test_sensors_have_values_units_and_device_classes():
    site, board = RecordingGateway(oil_c="°C"), Compressor(rate_hz=0.1, start_s=START_S)
    for index in range(96):
        if index == 72:
            site.discovery_count = 0
        batch = board.read_for(300).to_batch()
        site.run_step([batch], 300)
    site.flush()
    sensors = site.render_sensors()
    assert sensors["oil_c"] == (pytest.approx(73, abs=14), "°C", "temperature", "measurement")
    assert sensors["line_bar"][1:] == ("bar", "pressure", "measurement")
    energy_kwh = pytest.approx(batch.counters["energy_kwh"][-1], rel=0.01)
    assert sensors["energy_kwh"] == (energy_kwh, "kWh", "energy", "total_increasing")
    hours = [sensor for name, sensor in sensors.items() if name.startswith("Time in")]
    assert {sensor[1:] for sensor in hours} == {("h", "duration", "total_increasing")}
    assert len(hours) == 3 and 6 < sum(sensor[0] for sensor in hours) <= 8
    assert all(5 <= sensor[0] <= 9 for name, sensor in sensors.items() if name.startswith("Starts of"))
    assert site.discovery_count == 0


def test_channel_name_cannot_alter_its_template():
    site, names = RecordingGateway(), ('a") }}{{ 7 * 7 }}', "items", "温度\\n😀")
    site.run_step([Batch(None, names, np.array([[1.0, 2.0, 3.0]]))], 1)
    site.flush()
    assert {name: sensor[0] for name, sensor in site.render_sensors().items()} == dict(
        zip(names, (1, 2, 3), strict=True)
    )
