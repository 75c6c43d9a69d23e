"""Stateless parsing of single payloads, for each publisher convention."""

import json

import msgpack
import pytest

from transport.payloads import parse

UNIX_S = 1_780_000_000
ISO_TIME = "2026-05-28T20:26:40Z"

# topic, payload, device, time, channels
READINGS = [
    (
        "zigbee2mqtt/barn/fan",
        {"state": "OFF", "power": 3, "energy": 9, "linkquality": 7, "last_seen": UNIX_S * 1000},
        "barn/fan",
        UNIX_S,
        {"state": 0, "power": 3},
    ),
    (
        "tele/well/SENSOR",
        {"Time": ISO_TIME, "ENERGY": {"Today": 1, "Power": [4, 5]}, "COUNTER": {"C1": 8}},
        "well",
        UNIX_S,
        {"ENERGY.Power.0": 4, "ENERGY.Power.1": 5},
    ),
    ("tele/well/STATE", {"LoadAvg": 19, "POWER2": "ON", "Wifi": {"Channel": 1}}, "well", None, {"POWER2": 1}),
    ("home/sensor/kiln/state", {"temp": 900}, "home/sensor/kiln/state", None, {"temp": 900}),
    ("stat/well/POWER", "ON", "well", None, {"POWER": 1}),
    ("kiln/binary_sensor/lid/state", "OFF", "kiln", None, {"lid": 0}),
    ("shellies/em-1/emeter/0/voltage", "229.5", "em-1", None, {"emeter.0.voltage": 229.5}),
    (
        "site/plug/status/switch:1",
        {"id": 1, "freq": 50, "aenergy": {"by_minute": [1]}},
        "site/plug",
        None,
        {"switch:1.freq": 50},
    ),
    (
        "plug/events/rpc",
        {"params": {"ts": UNIX_S, "sys": {"ram_size": 1}, "input:0": {"state": True}}},
        "plug",
        UNIX_S,
        {"input:0.state": 1},
    ),
    ("homie/silo/fill/level", "7", "silo", None, {"fill.level": 7}),
    ("homie/5/silo/fill/level", "7", "silo", None, {"fill.level": 7}),
    ("home/gw/BTtoMQTT/AB01", {"id": "AB:01", "distance": 2, "tempc": 4}, "AB01", None, {"tempc": 4}),
    (
        "rtl_433/pi/events",
        {"model": "W", "id": 5, "rain_mm": 80, "wind_avg_m_s": 2, "freq": 868},
        "W/5",
        None,
        {"wind_avg_m_s": 2},
    ),
    ("rtl_433/pi/devices/W/1/5/humidity", "60", "W/1/5", None, {"humidity": 60}),
    (
        None,
        {"time": ISO_TIME, "model": "W", "id": 5, "channel": "A", "humidity": 60},
        "W/A/5",
        UNIX_S,
        {"humidity": 60},
    ),
    (
        "v3/app/devices/gate/up",
        {"received_at": ISO_TIME, "uplink_message": {"f_cnt": 1, "decoded_payload": {"tilt": 3}}},
        "gate",
        UNIX_S,
        {"tilt": 3},
    ),
    (
        None,
        {"end_device_ids": {"device_id": "gate"}, "uplink_message": {"decoded_payload": {"tilt": 3}}},
        "gate",
        None,
        {"tilt": 3},
    ),
    (
        "application/1/device/0a/event/up",
        {"time": ISO_TIME, "dr": 5, "object": {"co2": 500}},
        "0a",
        UNIX_S,
        {"co2": 500},
    ),
    (
        "application/1/device/0a/event/up",
        {"publishedAt": ISO_TIME, "objectJSON": '{"co2":5}'},
        "0a",
        UNIX_S,
        {"co2": 5},
    ),
    (None, {"tst": ISO_TIME, "topic": "vat", "qos": 0, "payload": '{"ph":7}'}, "vat", UNIX_S, {"ph": 7}),
    ("x", {"bn": "vat/", "bt": UNIX_S, "e": [{"n": "ph", "v": 7}]}, "vat", UNIX_S, {"ph": 7}),
    ("x", {"sensor": "dht", "value": 7, "sample_no": 4}, "x", None, {"value": 7}),
    ("vat/ph", msgpack.packb(7.5), "vat", None, {"ph": 7.5}),
    (None, ">lift,plot:3.5", None, None, {"lift": 3.5}),
    ("te/device/main///m/", {"time": UNIX_S, "oil": {"bar": 2}}, "main", UNIX_S, {"oil.bar": 2}),
    ("x", {"ts": UNIX_S * 1000, "values": {"flow": "2.5"}}, "x", UNIX_S, {"flow": 2.5}),
    (
        "x",
        {"fields": {"flow": 2}, "tags": {"host": "h", "rack": 4}, "timestamp": UNIX_S},
        "h",
        UNIX_S,
        {"flow": 2},
    ),
    (
        "x",
        f'pump\\ a,node=n\\ 1 on=F,rpm=9u,note="a=1, b" {UNIX_S}000000000',
        "n 1",
        UNIX_S,
        {"on": 0, "rpm": 9},
    ),
    (
        "x",
        [{"bn": "vat:", "bv": 10, "n": "ph", "v": -3, "t": -5}, {"n": "kwh", "s": 4}],
        "vat",
        UNIX_S - 5,
        {"ph": 7},
    ),
    ("x", [{"bn": "vat/ph", "v": 7}], "vat", None, {"ph": 7}),
    (
        "x",
        {"deviceId": 7, "date": "2026-05-28", "time": "20:26:40Z", "io": {"a": 1}, "noise": 44},
        "7",
        UNIX_S,
        {"io.a": 1, "noise": 44},
    ),
    ("x", {"noise": -90, "snr": 3, "points": [{"name": "rpm", "value": 9}]}, "x", None, {"points.rpm": 9}),
    ("x", '{"a": NaN, "b": -Infinity, "c": "NaN or so", "d": 1}', "x", None, {"d": 1}),
    ("x", msgpack.packb({"time": msgpack.Timestamp(UNIX_S), "a": 1, "raw": b"1"}), "x", UNIX_S, {"a": 1}),
    (None, msgpack.packb({"a": 1}), None, None, {"a": 1}),
    ("vat/temp", "21,5 °C", "vat", None, {"temp": 21.5}),
    ("vat/data", f"{UNIX_S},7.5", "vat/data", UNIX_S, {"c1": 7.5}),
    ("vat/data", "21,5", "vat/data", None, {"c1": 21, "c2": 5}),
    ("vat/data", "ph;temp\n7,1;20", "vat/data", None, {"ph": 7.1, "temp": 20}),
    (None, f">lift:{UNIX_S}000:3.5§N|g", None, UNIX_S, {"lift": 3.5}),
    (None, f"{ISO_TIME};1,5;;3", None, UNIX_S, {"c1": 1.5, "c3": 3}),
    (None, "probe_temp=-127 depth=-127", None, None, {"depth": -127}),
]

NOT_DATA = [
    ("zigbee2mqtt/bridge/health", {"devices": 3}),
    ("zigbee2mqtt/lamp/set/brightness", "9"),
    ("cmnd/well/POWER", "ON"),
    ("well/cmd/valve", "1"),
    ("plug/rpc", {"src": "app", "method": "Switch.Set", "params": {"on": True}}),
    ("well/radio", "AA:BB:01"),
    (None, "I (2000) dht: temp=21.5"),
    (None, "OSError: 110"),
    ("tele/well/INFO3", {"Restarts": 4}),
    ("kiln/switch/fan/command", "ON"),
    ("kiln/sensor/uptime/state", "90"),
    ("shellies/em-1/online", "true"),
    ("shellies/em-1/relay/0/energy", "77"),
    ("plug/status/sys", {"ram_size": 1}),
    (
        "plug/events/rpc",
        {"params": {"ts": UNIX_S, "events": [{"ts": UNIX_S, "component": "input:0", "n": 1}]}},
    ),
    ("homie/silo/fill/level/$settable", "true"),
    ("$SYS/broker/clients/total", "3"),
    ("te/device/main///a/hot", {"severity": 2}),
    ("v3/app/devices/gate/up", {"uplink_message": {"f_port": 1}}),
    ("application/1/device/0a/event/status", {"margin": 7}),
    ("x", {"wave": list(range(100))}),
    ("x", ""),
    (None, "W (310) dht: timeout=5"),
    (None, "Error code: 3"),
    (None, "Retrying in 5 seconds"),
    (None, "IP address: 192.168.100.200"),
]


def encode_payload(payload):
    return payload if isinstance(payload, str | bytes) else json.dumps(payload)


@pytest.mark.parametrize(("topic", "payload", "device", "time", "channels"), READINGS)
def test_payload_parses_to_the_expected_reading(topic, payload, device, time, channels):
    [reading] = parse(encode_payload(payload), topic, now=UNIX_S)
    assert (reading.device, reading.time, reading.channels) == (device, time, channels)


@pytest.mark.parametrize(("topic", "payload"), NOT_DATA)
def test_non_data_payload_yields_no_readings(topic, payload):
    assert parse(encode_payload(payload), topic) == []


@pytest.mark.parametrize(
    ("topic", "payload"),
    [
        ("x", [{"node": "a", "x": 1}, {"node": "b", "x": 2, "energy": 5}, {"node": "a", "x": 3}]),
        ("x", "m,host=a x=1\nm,host=b x=2,uptime=3\nm,host=a x=3"),
        (
            "x",
            {
                "metrics": [
                    {"fields": {"x": x}, "tags": {"host": h}, "timestamp": UNIX_S}
                    for x, h in enumerate("aba", 1)
                ]
            },
        ),
        (
            "x",
            {
                "node": "a",
                "data": [{"ts": UNIX_S, "x": 1}, {"ts": UNIX_S, "x": 2, "node": "b"}, {"ts": UNIX_S, "x": 3}],
            },
        ),
    ],
)
def test_multiple_readings_preserve_payload_order(topic, payload):
    readings = [(reading.device, reading.channels) for reading in parse(encode_payload(payload), topic)]
    assert readings == [("a", {"x": 1}), ("b", {"x": 2}), ("a", {"x": 3})]


def test_thingsboard_gateway_message_has_one_device_per_key():
    payload = json.dumps({"a": [{"ts": UNIX_S, "values": {"x": 1}}], "b": [{"x": 2}]})
    assert [(r.device, r.time) for r in parse(payload, "v1/gateway/telemetry")] == [
        ("a", UNIX_S),
        ("b", None),
    ]
