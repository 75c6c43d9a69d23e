"""Keys, quality flags and times that only the values, or the earlier input, identify."""

import json
from collections import defaultdict
from datetime import UTC, datetime

import pytest

from tests.support.decoding import DecodeResult, collect_readings
from transport.bindings import Bindings
from transport.decoding import ByteDecoder, DecodeOptions, MessageDecoder

START_S = 1_773_468_000  # 2026-03-14 06:00 UTC, on day 73.


def generate_value(index):
    """Return about 20 for an even `index`, and about 100 for an odd one."""
    return (20, 100)[index % 2] + index * 7 % 5 / 10


def decode_live(decoder, payloads):
    batches = []
    for second, payload in enumerate(payloads):
        if isinstance(decoder, MessageDecoder):
            decoder.add_message("plant", payload.encode(), now_s=second)
        else:
            batches += decoder.decode_chunk(f"{payload}\n".encode())
        batches += decoder.drain_batches(second + 1)
    return collect_readings(batches + decoder.finish_input())


def collect_levels(readings):
    """Return the integer parts of each device's values, by the last level of its name."""
    levels = defaultdict(set)
    for reading in readings:
        levels[(reading.device or "plant").rpartition("/")[2]].update(map(int, reading.channels.values()))
    return levels


@pytest.mark.parametrize("decoder_type", [ByteDecoder, MessageDecoder])
@pytest.mark.parametrize(
    ("template", "keys"),
    [
        ('{{"id": "{}", "temp": {}}}', "ab"),
        ('{{"id": {}, "temp": {}}}', "37"),
        ('{{"sensor": {}, "value": {}}}', "01"),
        ("sensor={} temp={}", "12"),
        ("{},{}", "12"),
        ("{},{}", ("T1", "P1")),
    ],
)
def test_live_senders_are_split_and_stay_so_after_a_restart(decoder_type, template, keys):
    payloads = [template.format(keys[index % 2], generate_value(index)) for index in range(30)]
    decoder, restarted = decoder_type(), decoder_type()
    readings = decode_live(decoder, payloads)
    assert len(readings) == 30
    assert sum(reading.device in (None, "plant") for reading in readings) <= 12
    assert any(inference.verdict == "names the stream" for inference in decoder.inferences)
    restarted.diagnostics.bindings = Bindings.from_bytes(decoder.diagnostics.bindings.to_bytes())
    assert collect_levels(decode_live(restarted, payloads)) == {keys[0]: {20}, keys[1]: {100}}


@pytest.mark.parametrize(
    "format_payload",
    [
        lambda index: f'{{"id": {index}, "temp": {generate_value(index)}}}',
        lambda index: f'{{"id": "a", "temp": {generate_value(index)}}}',
        lambda index: f'{{"sensor": {index * index % 7 % 3}, "temp": {20 + index % 5}}}',
        lambda index: f"{1 + index // 15 % 2},{generate_value(index // 15) + index % 3}",
        lambda index: f"{('RUN', 'IDLE')[index // 15 % 2]},{generate_value(index // 15) + index % 3}",
    ],
    ids=["message number", "constant", "reading", "numeric state", "text state"],
)
def test_live_column_that_is_no_key_splits_nothing(format_payload):
    decoder = MessageDecoder()
    assert {each.device for each in decode_live(decoder, map(format_payload, range(140)))} == {"plant"}
    assert not any("several senders" in inference.verdict for inference in decoder.inferences)


def test_live_id_that_may_be_a_wrapping_counter_is_reported():
    payloads = [f'{{"id": {index % 16}, "temp": {20 + index % 7}}}' for index in range(90)]
    decoder = MessageDecoder()
    assert {reading.device for reading in decode_live(decoder, payloads)} == {"plant"}
    assert any(
        "several senders" in each.verdict and each.overrule == "device_column" for each in decoder.inferences
    )


def test_ignored_id_merges_live_senders():
    payloads = [f'{{"id": {index % 2}, "temp": {generate_value(index)}}}' for index in range(30)]
    readings = decode_live(MessageDecoder(DecodeOptions(ignore=("id",))), payloads)
    assert collect_levels(readings) == {"plant": {20, 100}}


@pytest.mark.parametrize("title", ["{}", "{}:", "--- {} ---"])
def test_title_lines_separate_repeated_keys(title, open_log):
    blocks = [
        f"{title.format(('Indoor', 'Outdoor')[index % 2])}\nTemperature: {generate_value(index)} C"
        + "\nHumidity: 40 %" * (1 - index % 2)
        for index in range(30)
    ]
    expected = {"Indoor": {20, 40}, "Outdoor": {100}}
    assert collect_levels(collect_readings(open_log("\n".join(blocks)))) == expected
    assert collect_levels(decode_live(ByteDecoder(), blocks)[14:]) == expected


def test_status_lines_are_not_titles(read_series):
    text = "".join(f"Heater {('on', 'off')[index // 30]}\nTemp: {index}\nHum: 4\n" for index in range(60))
    assert read_series(text) == {(None, "Temp"): list(range(60)), (None, "Hum"): [4] * 60}


def format_consecutive_series(names):
    rows = (
        f"{START_S + index},{names[index // 20]},{(20, 100)[index // 20] + index % 2 / 2}\n"
        for index in range(40)
    )
    return "time,what,value\n" + "".join(rows)


def test_consecutive_series_are_split_or_reported(open_log):
    log = open_log(format_consecutive_series(("temp", "flow")))
    assert collect_levels(collect_readings(log)) == {"temp": {20}, "flow": {100}}
    log = open_log(format_consecutive_series(("north", "south")))
    assert len(collect_readings(log)) == 40
    assert any(
        "several senders" in each.verdict and each.overrule == "device_column" for each in log.inferences
    )


def test_questionable_values_are_masked(read_series):
    rows = (f"TT101,{START_S + index},{index},{index == 1}\n" for index in range(4))
    assert read_series("Tag,Timestamp,Value,Questionable\n" + "".join(rows)) == {
        ("TT101", "Value"): [0, 2, 3]
    }


@pytest.mark.parametrize(("good_code", "expected"), [(192, [5, 7]), (0, [5, 6, 7])])
def test_quality_zero_is_bad_only_in_opc_da(good_code, expected):
    tags = [{"id": "T", "v": 5 + index, "q": code} for index, code in enumerate((good_code, 0, good_code))]
    lines = [json.dumps({"values": [tag | {"t": START_S + tag["v"]}]}) for tag in tags]
    decoder = ByteDecoder()
    assert [reading.channels["T"] for reading in decode_live(decoder, lines)] == expected
    assert any("taken as good" in each.verdict for each in decoder.inferences) == (good_code == 0)


def test_masked_sentinel_and_detected_total_name_the_option_that_keeps_them(open_log):
    values = [
        {"flow": {50: -200, 60: 9999}.get(index, 5 + index % 3), "boiler": index / 4} for index in range(200)
    ]
    text = "".join(f"{json.dumps(each)}\n" for each in values)
    log, decoder = open_log(text), MessageDecoder()
    collect_readings(log)
    decode_live(decoder, text.splitlines())
    for inferences in (log.inferences, decoder.inferences):
        assert {(each.name, each.verdict) for each in inferences if each.overrule == "keep"} == {
            ("flow", "-200 means no reading"),
            ("flow", "9999 means no reading"),
            ("boiler", "not a channel"),
        }
    assert DecodeResult(text, keep=("flow", "boiler")).values == values


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("Year,DOY", "2024,366", (2024, 12, 31)),
        ("Year,DOY,Hour", "2026,73,6.5", (2026, 3, 14, 6, 30)),
        ("Year,DOY,Hour,Minute", "2026,73,6,5", (2026, 3, 14, 6, 5)),
        ("Year_RTM,Day_RTM,Hour_Minute_RTM", "2026,73,5", (2026, 3, 14, 0, 5)),
        ("year,day,hhmm,seconds", "2026,73,2400,0", (2026, 3, 15)),
        ("year,julian_day,time", "2026,1,06:15", (2026, 1, 1, 6, 15)),
    ],
)
def test_year_and_day_of_year_are_a_time(header, cells, expected):
    decoded = DecodeResult(f"{header},temp\n{cells},20.5\n")
    assert decoded.times == [datetime(*expected, tzinfo=UTC).timestamp()]
    assert decoded.values == [{"temp": 20.5}]


@pytest.mark.parametrize("text", ["year,week,temp\n2026,11,20.5\n", "time,temp\n2026-W11-6,20.5\n"])
def test_unread_times_are_reported(text):
    assert DecodeResult(text).classifications["time"].startswith("not used")


def test_utc_offset_field_gives_the_zone(open_log):
    columns = {"time": [f"2026-03-14T02:{30 + index}" for index in range(10)], "temp": [20.5] * 10}
    readings = collect_readings(open_log(json.dumps({"utc_offset_seconds": -12_600, "hourly": columns})))
    assert [(each.time, each.channels) for each in readings] == [
        (START_S + 60 * index, {"temp": 20.5}) for index in range(10)
    ]


def test_hours_2a_and_2b_are_consecutive():
    rows = [
        f"25.10.2026 {hour}:{minute}:00;5\n" for hour in ("01", "2A", "2B", "03") for minute in ("00", "30")
    ]
    times = DecodeResult("Datum;Leistung\n" + "".join(rows), timezone="Europe/Berlin").times
    assert times == [datetime(2026, 10, 24, 23, tzinfo=UTC).timestamp() + 1800 * index for index in range(8)]
