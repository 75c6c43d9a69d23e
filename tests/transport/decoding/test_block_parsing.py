"""Runs of same-shaped records are parsed as blocks, with the same result as line by line."""

import json
import random
from datetime import UTC, datetime

import msgpack
import pytest

from tests.support.decoding import DecodeResult, sort_by_device
from transport.payloads import parse

START_S = 1_773_489_600
ROW_COUNT = 600
LINE_FORMATS = {
    "table": "{time},{a},{b}",
    "epoch table": "{epoch};{a};{b}",
    "table with units": "{time},{a} kW,{b}°C",
    "pairs": "temp={a} flow={b}",
    "pairs with a time and a device": "{time} device=007 temp={a} flow={b} kW",
    "strings with units": '{{"time": "{time}", "temp": "{a} °C", "flow": "{b}"}}',
}
IRREGULAR_VALUES = ["", "nan", "007", "1e3", "+4", "ERR", "1,5", "2 m", "-"]
IRREGULAR_LINES = [
    "# 1,2,3",
    "Total,1,2",
    "\x1b[0m",
    "2026-03-14,1,2",
    "temp=1",
    "",
    '"2026-03-14T12:00:00",1,2',
]


def generate_lines(format_name, rng, irregular_fraction):
    line_format = LINE_FORMATS[format_name]
    if "table" in format_name:
        yield (";" if ";" in line_format else ",").join(["time", "temp", "flow"])
    for row in range(ROW_COUNT):
        is_irregular = row > 100 and rng.random() < irregular_fraction
        if is_irregular and rng.random() < 0.5:
            yield rng.choice(IRREGULAR_LINES)
            is_irregular = False
        time = datetime.fromtimestamp(START_S + row, UTC).strftime("%Y-%m-%dT%H:%M:%S")
        a = rng.choice(IRREGULAR_VALUES) if is_irregular else round(rng.gauss(0, 9), 2)
        yield line_format.format(time=time, epoch=START_S + row, a=a, b=row % 7 - 0.25)


@pytest.mark.parametrize("format_name", LINE_FORMATS)
@pytest.mark.parametrize(("seed", "irregular_fraction"), [(0, 0), (1, 0), (2, 0.003), (3, 0.003), (4, 0.03)])
def test_blocks_give_the_same_readings_as_single_lines(format_name, seed, irregular_fraction):
    ending = "\r\n" if seed % 2 else "\n"
    data = (
        ending.join(generate_lines(format_name, random.Random(seed), irregular_fraction)) + ending
    ).encode()
    line_ends = [index + 1 for index, byte in enumerate(data) if byte == ord("\n")]
    expected, actual = (DecodeResult(data, chunk_boundaries=ends) for ends in (line_ends, line_ends[80::150]))
    assert (sort_by_device(actual), actual.skipped) == (sort_by_device(expected), expected.skipped)
    if not irregular_fraction:
        assert actual.get_column("flow") == [row % 7 - 0.25 for row in range(ROW_COUNT)]


@pytest.mark.parametrize("template", ["{a},{b}", "ok,{a},{b}", "a={a} b={b}", '{{"a": "{a}", "b": {b}}}'])
@pytest.mark.parametrize("cell", ["12E4", "01E8", "0x1F"])
def test_hexadecimal_cell_in_a_run_of_decimals_is_one_missing_value(template, cell):
    values = [None if row == 200 else 20.5 + row % 3 for row in range(300)]
    text = "".join(template.format(a=value or cell, b=0.5) + "\n" for value in values)
    header = (
        ""
        if "=" in template or "{{" in template
        else template.format(a="a", b="b").replace("ok", "status") + "\n"
    )
    decoded = DecodeResult(header + text, chunk_boundaries=[len(text) // 3])
    assert decoded.get_column("a") == values


def test_block_of_pairs_keeps_a_numeric_device_name_as_text():
    assert set(DecodeResult("device=007 temp=21.5\n" * ROW_COUNT).devices) == {"007"}


def test_column_of_quantities_converts_a_later_prefix():
    text = "".join(json.dumps({"power": power}) + "\n" for power in ["900 W"] * 80 + ["1.5 kW"] * 80)
    decoded = DecodeResult(text, chunk_boundaries=[text.index("1.5") - 11])
    assert decoded.get_column("power") == [900] * 80 + [1500] * 80


def test_messagepack_with_an_extension_type_is_still_read():
    [reading] = parse(msgpack.packb({"time": msgpack.Timestamp(START_S), "temp": 21.5}), "a/b")
    assert (reading.time, reading.channels) == (START_S, {"temp": 21.5})
