"""Long format, quality flags and the joining of a device's updates: no channel mixes two quantities."""

import json

import pytest

from tests.support.decoding import DecodeResult, collect_readings
from transport.decoding import ByteDecoder, MessageDecoder
from transport.payloads import parse

START_S = 1_773_489_600
FLOW, HEAT = [3.5, 3.25, 3.75, 3.0], [80.5, 81.5, 79.5, 82.0]


def format_time(minute, second=0):
    return f"2026-03-14T12:{minute:02}:{second:02}Z"


def format_long_table(header, template, *, is_sorted=False, keys=("flow", "heat")):
    rows = [
        (key, template.format(time=format_time(minute), key=key, value=values[minute]))
        for minute in range(4)
        for key, values in zip(keys, (FLOW, HEAT), strict=True)
    ]
    return (
        "\n".join(
            [header, *(row for _, row in (sorted(rows, key=lambda row: row[0]) if is_sorted else rows))]
        )
        + "\n"
    )


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("header", "template", "keys"),
    [
        ("TagName;DateTime;Value", "{key};{time};{value}", ("flow", "heat")),
        ("time,tag_id,val", "{time},{key},{value}", (17, 18)),
        ("Zeit,Messstelle,Menge", "{time},{key},{value}", ("A", "B")),
        ("time,serial,amount", "{time},{key},{value}", (7001, 7002)),
        ("time,sensor,temp", "{time},{key},{value}", (1, 2)),
        ("Messstelle,Wert", "{key},{value}", ("A", "B")),
        ("name,tags,time,value", "cpu,host={key},{time},{value}", ("a", "b")),
        ("time,amount,UoM", "{time},{value},{key}", ("kWh", "m3")),
        (",result,table,_time,_value,_field,host", ",,0,{time},{value},{key},h", ("flow", "heat")),
        ("", '{{"time":"{time}","what":"{key}","amount":{value}}}', ("flow", "heat")),
        ("", '{{"id":"{key}","v":{value},"q":true}}', ("flow", "heat")),
        ("", "{key},device=a value={value}", ("flow", "heat")),
        ("", "pump,device=a,line={key} x={value}", (1, 2)),
        ("", '{{"name":"cpu","tags":{{"host":"a","cpu":"{key}"}},"fields":{{"x":{value}}}}}', (0, 1)),
        ("", 'domoticz/out {{\n\t"idx" : {key},\n\t"nvalue" : null,\n\t"svalue1" : "{value}"\n}}', (5, 6)),
        ("", "{key},device=a x={value} 1773489600", ("indoor", "outdoor")),
    ],
)
def test_key_column_splits_series(read_series, header, template, keys, is_sorted):
    series = read_series(format_long_table(header, template, is_sorted=is_sorted, keys=keys))
    assert sorted(series.values()) == [FLOW, HEAT]


def test_key_is_detected_when_its_second_value_is_in_a_later_chunk(read_series):
    rows = [f"{START_S + row},{key},{value}" for key, value in (("A", 1), ("B", 50)) for row in range(20_000)]
    series = read_series("\n".join(["time,Messstelle,Menge", *rows]))
    assert series == {(None, "Menge"): [1] * 20_000, ("B", "Menge"): [50] * 20_000}


def test_text_that_changes_while_time_advances_is_not_a_key(read_series):
    rows = [f"{format_time(row)},{'ab'[row // 5 % 2]},{row % 3}" for row in range(30)]
    assert list(read_series("\n".join(["time,recipe,x", *rows]))) == [(None, "x")]


@pytest.mark.parametrize(
    ("template", "devices"),
    [
        ("cpu,host=h,core={} x=1", ["h/cpu/core=a", "h/cpu/core=b"]),
        ('{{"sensor":"{}","temp":1}}', ["t/a", "t/b"]),
        ('{{"device":"d","name":"{}","value":1}}', ["d/a", "d/b"]),
    ],
)
def test_single_payload_is_split_only_if_it_has_several_series(template, devices):
    assert [r.device for r in parse("\n".join(map(template.format, "ab")), "t")] == devices
    assert parse(template.format("a"), "t")[0].device == devices[0].partition("/")[0]


def test_second_sender_on_one_topic_gets_its_own_stream():
    decoder = MessageDecoder()
    for sensor in "aba":
        decoder.add_message("t", json.dumps({"sensor": sensor, "temp": 1}).encode(), now_s=0)
    assert [r.device for r in collect_readings(decoder.finish_input())] == ["t", "t", "t/b"]


def test_ignored_measurement_and_tag_do_not_name_the_stream():
    line = "air,device=lab,floor=2 temp=1\n"
    assert DecodeResult("air,device=lab temp=1\n").devices == ["lab"]
    assert DecodeResult(line).devices == ["lab/air/floor=2"]
    assert DecodeResult(line, ignore=("measurement", "floor")).devices == ["lab"]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Quality", 192, 0),
        ("Quality", 192, 24),
        ("Quality", "Good", "Bad_NotConnected"),
        ("q", "true", "false"),
        ("Validity", 1, 0),
        ("quality", 0, 2**31),
        ("Status", "Good", "Uncertain"),
    ],
)
def test_value_with_a_bad_quality_flag_is_missing(read_series, name, good, bad):
    rows = [f"{format_time(row)},t,{row},{bad if row == 1 else good}" for row in range(4)]
    assert read_series("\n".join([f"time,tag,value,{name}", *rows])) == {("t", "value"): [0, 2, 3]}


def test_opc_code_in_a_wide_table_applies_to_its_own_column(read_series):
    series = read_series("Temp,Temp_Quality,Flow\n1,192,5\n2,0,6\n3,192,7\n")
    assert series == {(None, "Temp"): [1, 3], (None, "Flow"): [5, 6, 7]}


def test_numeric_quality_beside_other_measurements_is_a_channel(read_series):
    assert read_series("temp,quality\n20,5\n21,0\n")[None, "quality"] == [5, 0]


@pytest.mark.parametrize("header", ["V,Q", "value,quality", "temp,signal"])
def test_measurement_with_the_name_of_a_flag_or_a_key_loses_no_value(read_series, header):
    rows = [f"{format_time(row // 10)},1.5,{20 + row * row % 13}" for row in range(300)]
    series = read_series("\n".join([f"time,{header}", *rows]))
    assert series[None, header.partition(",")[0]] == [1.5] * 300


def test_nested_quality_flag_applies_to_its_own_value():
    message = {"a": {"value": 1, "quality": "bad"}, "b": {"value": 2, "quality": "good"}}
    assert [reading.channels for reading in parse(json.dumps(message), "x")] == [{"b.value": 2}]


def test_tag_list_is_named_by_tag_and_split_where_a_tag_repeats():
    updates = [("b", 1, True, 0), ("a", 2, True, 0), ("c", 9, False, 0), ("a", 3, True, 5)]
    items = [{"id": tag, "v": value, "q": flag, "t": START_S + delay} for tag, value, flag, delay in updates]
    readings = parse(json.dumps({"timestamp": START_S + 9, "values": items}), "plc")
    assert [(r.time, r.channels) for r in readings] == [(START_S, {"b": 1, "a": 2}), (START_S + 5, {"a": 3})]


def test_list_of_named_objects_is_independent_of_their_order():
    probes = [{"id": "in", "temp": 1}, {"id": "out", "temp": 2}]
    lines = "".join(json.dumps({"probes": items}) + "\n" for items in (probes, probes[::-1]))
    assert DecodeResult(lines).values == [{"probes.in.temp": 1, "probes.out.temp": 2}] * 2


def test_senml_records_with_one_name_are_separated_by_unit():
    pack = [
        {"bn": "buoy/a", "bt": START_S, "bu": "%RH", "v": 20},
        {"u": "lat", "v": 60.5},
        {"t": 60, "v": 21},
    ]
    channels = [reading.channels for reading in parse(json.dumps(pack), "x")]
    assert channels == [{"a (%RH)": 20, "a (lat)": 60.5}, {"a (%RH)": 21}]


def build_plug_messages(cycle_count):
    for cycle in range(cycle_count):
        time = format_time(5 * cycle)
        yield 300 * cycle, "tele/plug/STATE", json.dumps({"Time": time, "POWER": ("OFF", "ON")[cycle % 2]})
        yield 300 * cycle + 0.02, "tele/plug/SENSOR", json.dumps({"Time": time, "ENERGY": {"Power": cycle}})


PLUG_READINGS = [{"ENERGY.Power": cycle, "POWER": cycle % 2} for cycle in range(4)]


def test_held_values_join_the_complete_messages_of_their_device():
    decoder, batches = MessageDecoder(), []
    for time_s, topic, payload in build_plug_messages(4):
        batches += decoder.drain_batches(time_s)
        decoder.add_message(topic, payload.encode(), now_s=time_s)
    assert [r.channels for r in collect_readings(batches + decoder.finish_input())] == PLUG_READINGS


@pytest.mark.parametrize("skipped_count", [0, 1])
def test_logged_updates_are_joined_in_phase(open_log, skipped_count):
    lines = [f"{topic} {payload}" for _, topic, payload in build_plug_messages(4)][skipped_count:]
    assert [r.channels for r in collect_readings(open_log("\n".join(lines)))][1:] == PLUG_READINGS[1:]


@pytest.mark.parametrize(
    ("prefix", "device"),
    [("N/0123456789ab/battery/1/", "0123456789ab/battery/1"), ("boat/bank/", "boat/bank")],
)
def test_wrapped_scalars_form_one_reading(prefix, device):
    decoder = MessageDecoder()
    for name, value in (("Voltage", 12.5), ("Current", -3), ("Power", None)):
        decoder.add_message(prefix + name, json.dumps({"value": value}).encode(), now_s=0)
    readings = collect_readings(decoder.finish_input())
    assert [(r.device, r.channels) for r in readings] == [(device, {"Voltage": 12.5, "Current": -3})]


def test_on_change_fills_logged_updates(read_series):
    series = read_series("a/x 1\na/y 5\na/x 2\na/x 3\n", on_change=True)
    assert series == {("a", "x"): [1, 2, 3], ("a", "y"): [5, 5, 5]}


def test_live_update_is_released_when_complete_or_after_the_timeout():
    decoder = ByteDecoder()
    assert decoder.decode_chunk(b"a/x 1\na/y 2\n") + decoder.drain_batches(1) == []
    assert [r.channels for r in collect_readings(decoder.drain_batches(99))] == [{"x": 1, "y": 2}]
    batches = decoder.decode_chunk(b"a/x 3\na/y 4\n") + decoder.drain_batches(100)
    assert [r.channels for r in collect_readings(batches)] == [{"x": 3, "y": 4}]


@pytest.mark.parametrize(
    ("topic", "payloads"),
    [
        ("node/sensor/esphome_version/state", ["2025.6.1 Jun 12 2025, 10:00:00"]),
        ("node/sensor/running_for/state", ["3 days 4 hours 2"]),
        ("node/build", ["2025.6.1 Jun 12 2025, 10:00:00", "12 of 14 7"]),
        ("zigbee2mqtt/remote/action", ["on", "1"]),
        ("zigbee2mqtt/remote", ['{"action":"on","linkquality":9}']),
        ("hall/remote", ["brightness_up", "on", "off"]),
    ],
)
def test_text_topic_makes_no_stream(topic, payloads):
    decoder = MessageDecoder()
    for payload in payloads:
        decoder.add_message(topic, payload.encode(), now_s=0)
    assert decoder.finish_input() == []
