"""Encodings, workbooks, Parquet, JSON documents and the `pattern` option."""

import io
import json
import random
import shlex
import subprocess
import sys
from datetime import UTC, datetime

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.decoding import DecodeResult, collect_readings
from transport.decoding import DecodeOptions
from transport.errors import UserError
from transport.limits import MAX_LINE_BYTES
from transport.payloads import parse

START_S = 1_773_489_600
ROWS = [(START_S + 60 * row, 1.234 + row % 3) for row in range(3000)]


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(output := io.BytesIO())
    return output.getvalue()


def build_parquet(**columns):
    parquet.write_table(pa.table(columns), output := io.BytesIO())
    return output.getvalue()


def read_rows(log_file):
    return [(reading.time, *reading.channels.values()) for reading in collect_readings(log_file)]


@pytest.mark.parametrize(("encoding", "option"), [("utf-16", None), ("utf-32", None), ("cp1252", "cp1252")])
def test_text_encodings(read_series, encoding, option):
    content = "Kühlung\tDruck\r\n1.5\t2\r\n".encode(encoding)
    assert read_series(content, encoding=option) == {(None, "Kühlung"): [1.5], (None, "Druck"): [2]}


def test_workbook_with_a_title_and_a_sheet_of_notes(open_log):
    table = [
        ["Boiler log"],
        [],
        ["Time", "Flow"],
        [datetime(2026, 3, 14, 12), 1.234],
        [datetime(2026, 3, 14, 12, 1), "2,5"],
    ]
    content = build_workbook(Notes=[["Exported by hand"]], Data=table)
    assert read_rows(open_log(content)) == [(START_S, 1.234), (START_S + 60, 2.5)]


def test_workbook_with_two_tables_names_the_option(open_log):
    content = build_workbook(March=[["x"], [1]], April=[["x"], [2]])
    with pytest.raises(UserError, match=r"--sheet with one of \['March', 'April'\]"):
        list(open_log(content))
    assert read_rows(open_log(content, sheet="april")) == [(None, 2)]


def test_parquet_with_typed_nested_and_null_columns(open_log):
    content = build_parquet(
        when=pa.array(
            [datetime.fromtimestamp(START_S + row, UTC) for row in range(2)], pa.timestamp("ns", "Asia/Tokyo")
        ),
        device=pa.array(["a", "a"]).dictionary_encode(),
        motor=[{"rpm": None}, {"rpm": 1480}],
        flow=pa.array([0.1, 1.234], pa.float32()),
        spectrum=[[1], [2]],
    )
    assert [(r.device, r.time, r.channels) for r in collect_readings(open_log(content))] == [
        ("a", START_S, {"flow": 0.1}),
        ("a", START_S + 1, {"motor.rpm": 1480, "flow": 1.234}),
    ]


def check_mutated_file(open_log, content, seed):
    rng, mutated = random.Random(seed), bytearray(content)
    for _ in range(rng.choice([1, 5])):
        mutated[rng.randrange(4, len(mutated))] = rng.randrange(256)
    try:
        assert list(open_log(bytes(mutated[: rng.choice([None, None, len(mutated) // 2])])))
    except UserError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    "build_file", [lambda: build_workbook(a=ROWS[:9]), lambda: build_parquet(x=[1.5, 2.5])]
)
def test_corrupt_container_is_read_or_raises_a_user_error(open_log, build_file):
    content = build_file()
    for seed in range(40):
        check_mutated_file(open_log, content, seed)


def test_missing_extras_are_named(tmp_path):
    for name, magic in (("workbook", b"PK\x03\x04"), ("parquet", b"PAR1")):
        (tmp_path / name).write_bytes(magic)
        program = (
            "import sys; sys.modules.update(pyarrow=None, python_calamine=None);"
            "from transport.decoding.file_reader import read_file; list(read_file(sys.argv[1]))"
        )
        result = subprocess.run(
            [sys.executable, "-c", program, tmp_path / name], capture_output=True, text=True
        )
        assert f"pip install '.[{name}]'" in result.stderr.splitlines()[-1]


RECORDS = [{"time": time_s, "x": value} for time_s, value in ROWS]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        RECORDS,
        ROWS,
        [RECORDS[:9], RECORDS[9:]],
        {"x": dict(ROWS)},
        {"count": 3000, "site": {"unit": "W", "points": RECORDS}},
        {"latitude": 52.5, "hourly": {"time": [row[0] for row in ROWS], "x": [row[1] for row in ROWS]}},
        {"results": [{"series": [{"name": "m", "columns": ["time", "x"], "values": ROWS}]}]},
        [{"target": "m", "datapoints": [row[::-1] for row in ROWS]}],
    ],
    ids=["records", "rows", "pages", "time keys", "nested", "columns", "named rows", "value first"],
)
def test_json_document_gives_every_reading(open_log, document, indent):
    assert read_rows(open_log(json.dumps(document, indent=indent))) == ROWS


def test_lists_of_one_document_are_separate_series(read_series):
    results = [
        {"metric": {"job": job}, "values": [[START_S, value]]} for job, value in (("a", "1"), ("b", "2"))
    ]
    assert read_series(json.dumps({"data": {"result": results}})) == {
        ("a", "value"): [1],
        ("b", "value"): [2],
    }


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["US,GS+  12.50,kg", "US,GS-   0.25,kg"], [[12.5, -0.25]]),
        (["(230.5 012 00001001", "(229.0 013 00001001"], [[12, 13], [230.5, 229]]),
        (["<m><t>19.5</t><ch1>01281</ch1></m>", "<m><t>-1</t><ch1>00007</ch1></m>"], [[19.5, -1], [1281, 7]]),
        (["[S][x]: 'Tank 1' >> 4.5 C", "[S][x]: 'Flow' >> 7 C"], [[4.5], [7]]),
    ],
)
def test_unknown_format_is_refused_with_a_pattern_that_reads_it(read_series, lines, expected):
    text = "\r".join(lines * 3)
    with pytest.raises(UserError, match="No known format matches") as error:
        read_series(text)
    assert "UTF-8" not in str(error.value)
    [pattern] = shlex.split(str(error.value).partition("--pattern")[2])
    assert sorted(read_series(text, pattern=pattern).values()) == [values * 3 for values in expected]


def test_pattern_groups_give_the_time_the_device_and_named_values():
    pattern = r"@(?P<time>\d+) #(?P<device>\w+)|(?P<name>[a-z]+)>(?P<value>\S+)"
    [reading] = parse(f"@{START_S} #a rpm>9 valve>ON", "x", options=DecodeOptions(pattern=pattern))
    assert (reading.device, reading.time, reading.channels) == ("a", START_S, {"rpm": 9, "valve": 1})


@pytest.mark.parametrize("seed", range(10))
def test_pattern_records_are_independent_of_chunks_and_survive_an_overlong_record(seed):
    rng = random.Random(seed)
    weights = [rng.randrange(-99, 99) for _ in range(20)]
    records = [f"\x02W\n{weight}" for weight in weights]
    records.insert(rng.randrange(20), "W\n7" * MAX_LINE_BYTES)
    data = "\x03;".join(records)
    boundaries = rng.choices(range(len(data)), k=30)
    decoded = DecodeResult(
        data, chunk_boundaries=boundaries, pattern=r"W\n(?P<kg>-?\d+)", terminator=r"\x03;"
    )
    assert (decoded.get_column("kg"), decoded.skipped) == (weights, {"line too long": 1})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": r"\d+"}, "no named group"),
        ({"terminator": ";"}, "needs a pattern"),
        ({"encoding": "hex"}, "not a text encoding"),
    ],
)
def test_invalid_text_options_are_rejected(options, cause):
    with pytest.raises(ValueError, match=cause):
        DecodeOptions(**options)
