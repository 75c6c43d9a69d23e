"""Key-value lines, JSON lines and binary frames."""

import json

import pytest

from tests.support.decoding import DecodeResult
from transport.protocol.frames import encode_frame

EXPECTED_VALUES = [{"temp": 21.5, "rh": 40.0}] * 3


@pytest.mark.parametrize(
    "reading",
    [
        "temp=21.5 rh=40\n",
        "[1500] temp=21.5 rh=40\n",
        "Reading #7: temp=21.5 rh=40\n",
        "temp:21.5,rh:40\r\n",
        "temp: 21.5 °C | rh: 40 %\n",
        "temp = 21,5 *C\nrh = 40 %\n\n",
        "temp: 21.5°C 70.7°F  rh: 40%\n",
        "temp (C): 21.5\trh (%): 40\n",
        "temp 21.5 C rh 40 %\n",
        "temp is 21.5 degrees, rh is 40 percent\n",
        "temp=21.5'C, 70.7'F rh=40\n",
        "temp=21.5*  rh=40%\n",
        "temp: ,21.5, rh: ,40\n",
        "b'temp: 21.5 rh: 40\\r\\n'\n",
        "Sample 7: temp=21.5 rh=40\n",
        "1500,temp=21.5,rh=40\n",
        "Pump: not running, temp: 21.5 rh: 40 State: too damp\n",
        "\x1b[0;32mI (2000) dht: temp: 21.5 C, rh: 40 %\x1b[0m\n",
        "2026-03-14 12:00:00,123 - cellar - INFO - temp=21.5 rh=40\n",
        "INFO:root:temp=21.5 rh=40\n",
        "Mar 14 12:00:00 pi python3[412]: temp=21.5 rh=40\n",
        "cellar/temp 21.5\ncellar/fan/set 1\ncellar/rh 40\n",
        ">temp:21.5\n>rh:40§%\n>state:Running|t\n",
        "air,room=2 temp=21.5,rh=40i\n",
        '{"temp":21.5,"rh":40,"lux":nan}\n',
        "Publishing: {'temp': 21.5, 'rh': 40}\n",
        '{\n  "temp": 21.5,\n  "rh": 40\n}\n',
    ],
)
def test_key_value_and_json_formats_decode_to_the_same_values(reading):
    assert DecodeResult(reading * 3).values == EXPECTED_VALUES


@pytest.mark.parametrize(
    "noise", ["mp=21.4 rh=39\n", "Chip cores: 2\nSample period: 500 ms\n", "Retry: 1\nRetry: 2\n", "17\n"]
)
def test_noise_before_key_value_lines_creates_no_channel(noise):
    decoded = DecodeResult(noise + "temp=21.5 rh=40\n" * 3)
    assert {*values for values in decoded.values} == {"temp", "rh"}
    assert decoded.values[-3:] == EXPECTED_VALUES


def test_new_key_is_accepted_with_known_keys_or_on_second_occurrence():
    decoded = DecodeResult("temp=1\ntemp=2\ntemp=3 rh=4\nlux=5\ntemp=6 rh=7\nlux=8\n")
    assert decoded.get_column("rh")[2] == 4
    assert [lux for lux in decoded.get_column("lux") if lux] == [8]


@pytest.mark.parametrize("readings", ["temp,rh\n" + "21.5,40\n" * 3, '{"temp":21.5,"rh":40}\n' * 3])
def test_footer_and_log_line_are_skipped_among_other_formats(readings):
    assert DecodeResult("INFO temp=1\n" + readings + "Samples: 3\n").values == EXPECTED_VALUES


@pytest.mark.parametrize(
    ("reading", "expected"),
    [
        ("Temp: 21 °C\nTemp: 70 °F\n", {"Temp": 21, "Temp (°F)": 70}),
        ("DHT: 21 C, 40 %\n", {"DHT": 21, "DHT (%)": 40}),
        ("Accel: 0.1 g 0.9 g\n", {"Accel.0": 0.1, "Accel.1": 0.9}),
    ],
)
def test_values_with_the_same_key_are_named_by_unit_or_index(reading, expected):
    assert DecodeResult(reading * 20).values == [expected] * 20


@pytest.mark.parametrize(
    "time",
    [
        "2026-03-14 13:00:00+01:00",
        "2026-03-14 07:00:00 -0500",
        "2026-03-14 12:00:00 UTC",
        "14 Mar 2026 12:00:00",
        "Sat Mar 14 12:00:00 UTC 2026",
    ],
)
@pytest.mark.parametrize(("rest", "values"), [("-5 40", {"c1": -5, "c2": 40}), ("rh=40", {"rh": 40})])
def test_timestamp_with_spaces_is_not_parsed_as_values_or_keys(time, rest, values):
    decoded = DecodeResult(f"{time} {rest}\n" * 2)
    assert (decoded.times, decoded.values) == ([1_773_489_600] * 2, [values] * 2)


def test_sender_and_series_fields_in_json_lines_set_the_device():
    lines = '{"node_id":3,"temp":1}\n{"sensor":"attic","temp":1}\n{"sensor":512}\n'
    lines += '{"node":"a","type":"rh","value":4}\n'
    assert set(DecodeResult(lines).devices) == {"3", "attic", None, "a/rh"}


def test_key_may_contain_several_words():
    assert (
        DecodeResult("Asking...\nThe tank temperature is: 21.5\n" * 2).get_column("The tank temperature is")
        == [21.5] * 2
    )


def test_logged_mqtt_messages_use_the_topic_convention():
    decoded = DecodeResult('zigbee2mqtt/barn {"humidity":50}\nzigbee2mqtt/bridge/health {"devices":1}\n')
    assert (decoded.devices, decoded.values) == (["barn"], [{"humidity": 50}])


def test_axis_keys_inherit_the_sensor_prefix():
    decoded = DecodeResult("Accel X: 1, Y: 2 m/s^2\nGyro X: 3, Y: 4 rad/s\n" * 2)
    assert decoded.values == [{"Accel X": 1, "Accel Y": 2, "Gyro X": 3, "Gyro Y": 4}] * 2


def test_timestamp_prefix_sets_the_reading_time():
    decoded = DecodeResult(
        "".join(f"[2026-03-14 12:00:{second:02}] node=a temp={second}\n" for second in range(30))
    )
    assert decoded.times == [1_773_489_600 + second for second in range(30)]
    assert (set(decoded.devices), decoded.get_column("temp")) == ({"a"}, list(range(30)))


def test_timestamp_on_a_separate_line_applies_to_the_next_reading():
    decoded = DecodeResult("".join(f"2026-03-14 12:00:{second:02}\ntemp: 1\nrh: 2\n" for second in range(9)))
    assert decoded.times == [1_773_489_600 + second for second in range(9)]


def test_oversized_json_export_yields_every_array_element():
    export = json.dumps({"count": 3000, "feeds": [{"a": index} for index in range(3000)]}, indent=2)
    assert DecodeResult(export).get_column("a") == list(range(3000))


def test_multiline_json_array_yields_each_element():
    assert DecodeResult('[\n  {\n    "a": 1\n  },\n  {"a": 2},\n  {\n    "a": 3\n  }\n]\n').get_column(
        "a"
    ) == [
        1,
        2,
        3,
    ]


def test_json_lines_with_different_schemas_preserve_order():
    assert DecodeResult('{"a":1}\n{"b":2,"a":2}\n{"a":3}\n{"a":\n{"a":{"x":1}}\n{"a":4}\n').get_column(
        "a"
    ) == [
        1,
        2,
        3,
        None,
        4,
    ]


def test_rtl_433_id_collision_adds_the_channel_to_the_device_name():
    line = '{"time":"2026-03-14 12:00:00","model":"M","id":7,"channel":%d,"humidity":50}\n'
    assert DecodeResult(line % 1 + line % 2).devices == ["M/7", "M/2/7"]


def encode_frames(*sequences):
    return b"".join(encode_frame({"level": 10.0}, sequence) for sequence in sequences)


@pytest.mark.parametrize(
    ("sequences", "lost"), [((0, 1, 4), 2), ((65_534, 65_535, 0, 1), 0), ((65_534, 2), 3), ((9, 10, 0, 1), 0)]
)
def test_sequence_gaps_count_as_lost_frames_except_after_restart(sequences, lost):
    decoded = DecodeResult(encode_frames(*sequences))
    assert (len(decoded.values), decoded.skipped["lost frame"]) == (len(sequences), lost)


def test_frame_decoding_resynchronizes_after_text_and_corruption():
    corrupt_frame = encode_frames(2).replace(b"level", b"lever")
    decoded = DecodeResult(
        b"Booting\n" + encode_frames(0)[5:] + encode_frames(1) + corrupt_frame + b"debug\n" + encode_frames(3)
    )
    assert decoded.values == [{"level": 10}] * 2
    assert decoded.skipped["damaged frame"] == 1


def test_single_bit_error_never_yields_an_incorrect_reading():
    frame = encode_frame({"level": 1.25, "rpm": 1480}, 1)
    for bit in range(8 * len(frame)):
        flipped = (int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame))
        assert all(
            values == {"level": 10}
            for values in DecodeResult(encode_frames(0) + flipped + encode_frames(2)).values
        )
