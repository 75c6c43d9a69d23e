"""MQTT routing, and sample and hold."""

import json

import numpy as np
import pytest

from tests.support.decoding import collect_readings
from transport.decoding import DecodeOptions, MessageDecoder


def decode_messages(messages, until_s, **options):
    """Add each (time_s, topic, payload) of `messages` to a decoder, draining it every 0.5 s to `until_s`."""
    decoder, batches = MessageDecoder(DecodeOptions(**options)), []
    for now_s in np.arange(0, until_s, 0.5):
        for time_s, topic, payload in messages:
            if now_s <= time_s < now_s + 0.5:
                decoder.add_message(topic, payload.encode(), now_s=time_s)
        batches += decoder.drain_batches(now_s + 0.49)
    return collect_readings(batches + decoder.finish_input()), decoder


def test_scalar_topics_of_one_device_form_one_reading():
    readings, _ = decode_messages([(0, "a/temp", "20"), (0.1, "a/rh", "40"), (0.2, "b/temp", "5")], 1.5)
    assert [(r.device, r.channels) for r in readings] == [("a", {"temp": 20, "rh": 40}), ("b", {"temp": 5})]


def test_held_value_is_sampled_in_proportion_to_its_duration():
    flapping = [(0.1 * index, "shed/door", ("OPEN", "CLOSED")[index % 2]) for index in range(20)]
    readings, _ = decode_messages([*flapping, (90.1, "shed/door", "OPEN")], 100.5)
    # The first two ticks each add one reading for the replaced value.
    assert (len(readings), sum(r.channels["door"] for r in readings[4:])) == (102, 10)


def test_held_values_expire_except_binary_values_of_an_active_device():
    messages = [
        (0, "a/lux", "7"),
        (0, "a/door", "ON"),
        *((index, "a/temp", "20") for index in range(0, 30, 5)),
    ]
    readings, _ = decode_messages(messages, 60, hold="10s")
    assert readings[5].channels == {"lux": 7, "door": 1, "temp": 20}
    assert readings[20].channels == {"door": 1, "temp": 20}
    assert len(readings) == 35


def test_nan_removes_a_held_value():
    readings, _ = decode_messages([(0, "a/temp", "20"), (0, "a/rh", "40"), (1.5, "a/temp", "nan")], 2.5)
    assert [r.channels for r in readings] == [{"temp": 20, "rh": 40}, {"rh": 40}]


def test_last_will_expires_held_values_after_their_next_sample():
    readings, _ = decode_messages([(0, "node/sensor/temp/state", "20"), (0.2, "node/status", "offline")], 10)
    assert [r.channels for r in readings] == [{"temp": 20}]


def test_spikes_within_a_tick_are_kept_and_noise_is_sampled():
    rng = np.random.default_rng(0)
    power = rng.normal(100, 1, 3000).round(1)
    power[np.arange(303, 3000, 270)] = 900
    decoder = MessageDecoder()
    for index, value in enumerate(power):
        decoder.add_message("plug/power", str(value).encode(), now_s=index / 10)
    values = [reading.channels["power"] for reading in collect_readings(decoder.finish_input())]
    assert (values.count(900), min(values)) == (10, power.min())
    assert 300 <= len(values) < 360


def test_partial_updates_are_merged():
    def build_status(**changed):
        return json.dumps({"method": "NotifyStatus", "params": {"switch:0": changed}})

    messages = [
        (0, build_status(apower=5, output=True)),
        (0.1, build_status(apower=6)),
        (0.2, build_status(apower=7, output=True)),
    ]
    readings, _ = decode_messages(
        [(index, "plug/events/rpc", text) for index, text in [*messages, (1.3, build_status(apower=9))]], 2.5
    )
    assert [tuple(r.channels.values()) for r in readings] == [(5, 1), (7, 1), (9, 1)]


@pytest.mark.parametrize(("on_change", "count"), [(False, 1), (True, 5)])
def test_complete_messages_are_held_only_with_on_change(on_change, count):
    assert len(decode_messages([(0, "a", '{"x":1}')], 5.5, on_change=on_change)[0]) == count


def test_device_option_overrides_the_topic_but_not_the_payload():
    messages = [(0, "a/b", '{"x":1}'), (0, "a/b", '{"node":"n","x":2}'), (0, "a/c/y", "3")]
    assert [r.device for r in decode_messages(messages, 0.5, device="room")[0]] == ["room", "n", "room"]


def test_series_field_qualifies_the_device_name():
    messages = [(0, "a", '{"sensor":"temp","value":20}'), (0, "a", '{"sensor":"hpa","value":990}')]
    assert [r.device for r in decode_messages(messages, 0.5)[0]] == ["a/temp", "a/hpa"]


def test_column_options_override_the_convention_and_missing_columns_are_reported():
    messages = [(0, "a", '{"host":"h","values":{"probe":"p","x":1}}')]
    readings, decoder = decode_messages(messages, 0.5, device_column="probe", time_column="at")
    assert [r.device for r in readings] == ["p"]
    assert [(d.name, d.verdict) for d in decoder.inferences] == [("at", "not found")]


def test_retained_messages_and_edgesketch_topics_are_skipped():
    decoder = MessageDecoder()
    decoder.add_message("a", b'{"x":1}', now_s=0)
    decoder.add_message("a", b'{"x":2}', retained=True, now_s=0)
    decoder.add_message("edgesketch/pi/stream/a/state", b'{"novelty":3}', now_s=0)
    assert [r.channels for r in collect_readings(decoder.finish_input())] == [{"x": 1}]
    assert decoder.skipped == {"retained message": 1, "edgesketch's own topic": 1}


def test_interleaved_devices_preserve_per_device_order():
    decoder = MessageDecoder()
    for index in range(6000):
        extra = {"y": "ON"} if index % 7 == 0 else {}
        decoder.add_message(f"plant/{index % 30}", json.dumps({"x": index, **extra}).encode(), now_s=0)
    readings = collect_readings(decoder.finish_input())
    assert [r.channels["x"] for r in readings if r.device == "plant/4"] == list(range(4, 6000, 30))
    assert len(readings) == 6000
