"""Numbers, times, totals and sentinels that are easy to misread."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from tests.support.decoding import DecodeResult, collect_readings
from transport.decoding import MessageDecoder
from transport.errors import UserError
from transport.payloads import parse

START_S = 1_773_489_600  # 2026-03-14T12:00:00Z
NOISE = [20.5, 20.25, 20.75] * 100


@pytest.mark.parametrize("prefix", ["2026-03-14T12:00:00Z ", "[2026-03-14 12:00:00] ", f"{START_S} "])
@pytest.mark.parametrize(
    ("row", "values"),
    [("12.421, 3.7966", [12.421, 3.7966]), ("512,498,730", [512, 498, 730]), ("-1.5;2", [-1.5, 2])],
)
def test_timestamp_before_a_row_with_another_separator(prefix, row, values):
    decoded = DecodeResult(f"{prefix}{row}\n" * 9)
    assert ([list(each.values()) for each in decoded.values], decoded.times) == ([values] * 9, [START_S] * 9)


@pytest.mark.parametrize(
    ("header", "template"), [("power\n", "{}\n"), ("", '{{"power":"{}"}}\n'), ("", "power: {}\n")]
)
def test_prefixed_units_are_converted_to_the_first_unit(header, template):
    text = header + "".join(map(template.format, ["897 W", "2.54 kW", "500 mW"] * 30))
    assert DecodeResult(text).get_column("power") == [897, 2540, 0.5] * 30


def test_units_of_scalar_topics_are_converted():
    decoder, batches = MessageDecoder(), []
    for second, payload in enumerate([b"897 W", b"2.54 kW"]):
        decoder.add_message("a/power", payload, now_s=second)
        batches += decoder.drain_batches(second + 1)
    assert [r.channels["power"] for r in collect_readings(batches)] == [897, 2540]


def test_inconvertible_unit_is_a_separate_channel_per_device(read_series):
    series = read_series("device,x\na,20 °C\nb,40 %\na,70 °F\n")
    assert series == {("a", "x"): [20], ("a", "x (°F)"): [70], ("b", "x"): [40]}


@pytest.mark.parametrize(
    ("header", "template"), [("raw_word,y\n", "{},1\n"), ("", '{{"raw_word":"{}","y":1}}\n')]
)
@pytest.mark.parametrize("cells", [["0124", "0130", "01E8"], ["1234", "12E4", "12AB", "12CD"]])
def test_hexadecimal_column_is_read_only_if_declared(read_series, header, template, cells):
    text = header + "".join(map(template.format, cells * 30))
    assert list(read_series(text)) == [(None, "y")]
    assert (
        read_series(text, hexadecimal=("raw*",))[None, "raw_word"] == [int(cell, 16) for cell in cells] * 30
    )


def test_scientific_notation_is_not_hexadecimal():
    assert parse("a=1e3 b=1.5E2 c=2E-2 d=01E8")[0].channels == {"a": 1000, "b": 150, "c": 0.02}


@pytest.mark.parametrize(("name", "cell"), [("extra", "204,205,204,206,204"), ("status", "101,102,103")])
def test_list_in_a_text_cell_is_not_a_number(read_series, name, cell):
    assert read_series(f'x,{name}\n1,\n2,"{cell}"\n') == {(None, "x"): [1, 2]}


@pytest.mark.parametrize("header", ["Moment;a;b", "Moment;a;b;", "a;b", "a;b;"])
@pytest.mark.parametrize("ending", ["", ";"])
def test_trailing_separator_does_not_shift_the_names(read_series, header, ending):
    assert read_series(f"{header}\n" + f"2026-03-14 12:00;1;2{ending}\n" * 2) == {
        (None, "a"): [1, 1],
        (None, "b"): [2, 2],
    }


def test_thousands_commas_between_semicolons(read_series):
    assert read_series("name;total_bytes\n" + "up;1,757,917.5\n" * 2) == {
        (None, "total_bytes"): [1_757_917.5] * 2
    }


def test_padded_sign_is_kept():
    assert DecodeResult("+   1.50 kg\n-   2.45 kg\n" * 5).get_column("c1") == [1.5, -2.45] * 5


def format_rows(name, values, step_s=60):
    rows = (f"{START_S + step_s * row},{NOISE[row]},{value}\n" for row, value in enumerate(values))
    return f"time,temp,{name}\n" + "".join(rows)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("YieldDay", [row % 24 * 7 for row in range(300)]),
        ("E2", [5000 + 3 * row + row % 2 for row in range(30)]),
        ("Ertrag", [row % 100 // 2 * 1.5 for row in range(300)]),
    ],
)
def test_running_total_is_a_counter_and_keeps_its_values(open_log, name, values):
    batches = list(open_log(format_rows(name, values)))
    assert {batch.channels for batch in batches} == {("temp",)}
    assert np.concatenate([batch.counters[name] for batch in batches]).tolist() == values


def test_live_total_with_an_unknown_name_stops_being_a_channel():
    column = DecodeResult(format_rows("Ertrag", [row * 1.5 for row in range(300)])).get_column("Ertrag")
    assert column == [row * 1.5 for row in range(180)] + [None] * 120


@pytest.mark.parametrize(
    ("name", "values"), [("usage", NOISE), ("tank_level", range(300)), ("E1", [7] * 300)]
)
def test_amount_per_interval_and_rising_measurement_are_channels(read_series, name, values):
    assert read_series(format_rows(name, values))[None, name] == list(values)


@pytest.mark.parametrize("scale", [1, 1000])
def test_epoch_under_any_key_is_the_time_of_a_file_and_never_a_channel(open_log, scale):
    text = "".join(json.dumps({"wann": (START_S + row) * scale, "x": 1}) + "\n" for row in range(5))
    assert [(r.time, r.channels) for r in collect_readings(open_log(text))] == [
        (START_S + row, {"x": 1}) for row in range(5)
    ]
    assert DecodeResult(text).values == [{"x": 1}] * 5


def test_large_quantity_is_not_an_epoch():
    assert DecodeResult(f'{{"free_bytes":{START_S}}}\n').values == [{"free_bytes": START_S}]


@pytest.mark.parametrize("sentinel_value", [85, 32767, 3276.7, 65535, -32768, -128, 9999])
def test_sentinel_far_from_other_values_is_masked_and_counted(sentinel_value):
    decoded = DecodeResult(format_rows("water_temp", [sentinel_value, 24.5, sentinel_value, 24.25]))
    assert (decoded.get_column("water_temp"), decoded.skipped) == (
        [None, 24.5, None, 24.25],
        {"sentinel value": 2},
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("boiler_temp", [85, 70.5, 85]),
        ("oven_temp", [20, 200, 85]),
        ("oven_temp", [85, 85]),
        ("humidity", [40, 85]),
        ("target_temp", [20, 85]),
        ("adc", [30_000, 32_767]),
    ],
)
def test_plausible_value_that_equals_a_sentinel_is_kept(read_series, name, values):
    assert read_series(format_rows(name, values))[None, name] == values


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("step_minutes", "device_count"), [(5, 1), (30, 2), (60, 1), (60, 3)])
@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Europe/Berlin", datetime(2026, 10, 24, 20, tzinfo=UTC)),
        ("America/Denver", datetime(2026, 11, 1, 3, tzinfo=UTC)),
    ],
)
def test_repeated_hour_gives_evenly_spaced_times(zone, start, step_minutes, device_count, order):
    times = [start + timedelta(minutes=minute) for minute in range(0, 600, step_minutes)][::order]
    text = "time,device,temp\n" + "".join(
        f"{time.astimezone(ZoneInfo(zone)):%F %T},d{device},1\n"
        for time in times
        for device in range(device_count)
    )
    for boundaries in ((), range(0, len(text), 97)):
        readings = DecodeResult(text, timezone=zone, chunk_boundaries=boundaries).readings
        assert [r.time for r in readings if r.device == "d0"] == [time.timestamp() for time in times]


@pytest.mark.parametrize(
    "text",
    [
        "20260314,1\n20260315,2\n",
        "x,YYYYMMDD,HH\n1,20260314,0\n",
        "day,x\n20260314,1\n",
        '{"date":20260314,"x":1}\n',
        "date,time,x\n20260314,0000,1\n",
        "date,time,x\n20260314,00:00,1\n",
        "period,x\n2026-03-14 00:00 to 2026-03-14 01:00,1\n",
        "period;x\n14.03.2026 00:00 - 14.03.2026 00:15;1\n",
        "period,x\n2026-03-14T00:00:00Z/2026-03-14T01:00:00Z,1\n",
        "period,x\n2026-03-14 00:00 – 01:00,1\n",
        "date,period,x\n2026-03-14,00:00-01:00,1\n",
        "date,x\n26/03/14,1\n26/03/15,1\n",
        "date,x\n14/03/26,1\n15/03/26,1\n",
        "date,x\n03/14/26,1\n",
        "date,x\n26.03.14,1\n26.03.15,1\n",
        "date,x\n14.03.26,1\n",
        '{"sampleTime":"2026-03-14 00:00","x":1}\n',
    ],
)
def test_date_formats_give_the_start_of_the_day(open_log, text):
    first = collect_readings(open_log(text))[0]
    assert (first.time, list(first.channels.values())) == (START_S - 12 * 3600, [1])


def test_two_digit_year_without_evidence_names_the_option(open_log):
    text = "time,x\n26/03/14 12:00,1\n26/03/14 13:00,1\n"
    with pytest.raises(UserError, match=r"two-digit year.*--date-order with dmy or ymd"):
        list(open_log(text))
    assert collect_readings(open_log(text, date_order="ymd"))[0].time == START_S
