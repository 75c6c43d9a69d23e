"""Reading log files: compression, lookahead and error messages."""

import gzip
import subprocess
import sys

import pytest

from tests.support.decoding import collect_readings
from transport.decoding.file_reader import read_file
from transport.errors import UserError

MARCH_4_UNIX_S = 1_772_582_400.0


def test_gzip_is_detected_by_content_and_progress_reaches_the_file_size(tmp_path):
    text = b"a,b\n" + b"1.5,2\n" * 100_000
    (tmp_path / "log").write_bytes(compressed := gzip.compress(text))
    steps = []
    log_file = read_file(tmp_path / "log", progress=lambda *step: steps.append(step))
    assert (sum(map(len, log_file)), log_file.input_bytes, steps[-1]) == (
        100_000,
        len(text),
        (len(compressed),) * 2,
    )


@pytest.mark.parametrize(
    ("first", "conclusive_date"), [("04/03/2026", "13/03/2026"), ("03/04/2026", "03/13/2026")]
)
def test_later_date_resolves_the_date_order_of_the_whole_file(open_log, first, conclusive_date):
    batches = list(
        open_log("time,x\n" + f"{first} 00:00:00,1.5\n" * 30_000 + f"{conclusive_date} 00:00:00,1.5\n")
    )
    assert (batches[0].times[0], sum(map(len, batches))) == (MARCH_4_UNIX_S, 30_001)


def test_midnight_rollover_resolves_the_date_order(open_log):
    assert (
        collect_readings(open_log("time,x\n03/03/2026 23:59,1\n03/04/2026 00:00,1\n"))[1].time
        == MARCH_4_UNIX_S
    )


@pytest.mark.parametrize(
    ("text", "flag", "options"),
    [
        ("time,x\n04/03/2026 00:00,1\n", "--date-order", {"date_order": "dmy"}),
        ("x\ty\n1,234\t5\n", "--decimal", {"decimal": "comma"}),
        ("temp,rh\n21,5,40\n21,6,41\n", "--columns", {"columns": ("a", "b", "rh")}),
    ],
)
def test_unresolved_ambiguity_raises_an_error_that_names_the_flag(open_log, text, flag, options):
    with pytest.raises(UserError, match=flag):
        list(open_log(text))
    assert list(open_log(text, **options))


def test_later_row_resolves_the_decimal_mark_of_an_earlier_row(open_log):
    assert [r.channels["x"] for r in collect_readings(open_log("x;y\n1.013;1\n1.014;2,5\n"))] == [1013, 1014]


def test_default_decimal_mark_is_reported_as_an_inference(open_log):
    log_file = open_log("x;y\n1,013;1\n")
    assert collect_readings(log_file)[0].channels["x"] == 1.013
    assert [(d.name, d.verdict) for d in log_file.inferences] == [("decimal", "taken as comma")]


def test_missing_timestamp_is_forward_filled(open_log):
    assert [r.time for r in collect_readings(open_log("time,x\n2026-03-04,1\n,2\nTotal,3\n"))] == [
        MARCH_4_UNIX_S
    ] * 2


@pytest.mark.parametrize("header", ["Time,CH1", "No.,Time,CH1"])
def test_settings_preamble_is_skipped(open_log, header):
    rows = "".join(f"{f'{index},' * ('No' in header)}2026-03-04 00:0{index},4.5\n" for index in range(1, 9))
    log_file = open_log(f"Model,RC-5\nInterval,600\nHigh limit,8.0\nLow limit,2.0\n\n{header}\n{rows}")
    assert [r.channels for r in collect_readings(log_file)] == [{"CH1": 4.5}] * 8


@pytest.mark.parametrize(
    ("name", "start", "is_kept"), [("Fridge 1", 1, False), ("tank", 20, True), ("level", 0, True)]
)
def test_incrementing_first_column_is_a_row_number_unless_named_as_a_measurement(
    open_log, name, start, is_kept
):
    log_file = open_log(f"{name},rh\n" + "".join(f"{start + index},40\n" for index in range(80)))
    assert (name in collect_readings(log_file)[-1].channels) == is_kept


def test_running_totals_are_detected_in_descending_time_order(open_log):
    log_file = open_log(
        "time,energy,x\n" + "".join(f"2026-03-04 00:{index},{index},1\n" for index in range(59, 9, -1))
    )
    assert [r.channels for r in collect_readings(log_file)] == [{"x": 1}] * 50


def test_equivalent_device_names_are_merged_and_case_variants_are_reported(open_log):
    log_file = open_log("device,x\ncaf\u00e9,1\ncafe\u0301 ,2\nCAF\u00c9,3\n")
    assert [r.device for r in collect_readings(log_file)] == ["café", "café", "CAFÉ"]
    assert [(d.name, d.verdict) for d in log_file.inferences] == [("CAFÉ", "taken as another device")]


def test_sentinel_is_kept_if_later_values_are_near_it(open_log):
    assert [r.channels["x"] for r in collect_readings(open_log("x,y\n-200,1\n-190,1\n"))] == [-200, -190]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no readings"),
        ("temp,rh\n", "no readings"),
        ("a,b\n1,2\n".encode("utf-16-be") * 9, "not UTF-8 text.*--encoding"),
        (b"PK\x03\x04", "workbook"),
        (gzip.compress(b"a,b\n1,2\n")[:-9], "cut short"),
        (b"\x1f\x8b" + bytes(20), "Cannot read"),
    ],
    ids=range(6),
)
def test_unreadable_file_raises_an_error_with_the_cause(open_log, content, cause):
    with pytest.raises(UserError, match=cause):
        list(open_log(content))


@pytest.mark.parametrize("option", ["label_column", "time_column", "device_column"])
def test_missing_file_or_column_raises_a_user_error(open_log, tmp_path, option):
    with pytest.raises(UserError, match="No such file"):
        list(read_file(tmp_path / "absent"))
    with pytest.raises(UserError, match="no column 'state'"):
        list(open_log("a,b\n1,2\n", **{option: "state"}))


def test_standard_input_supports_lookahead():
    program = (
        "from transport.decoding.file_reader import read_file;"
        "print(sum(len(batch.times) for batch in read_file('-')))"
    )
    text = "time,x\n04/03/2026,1\n13/03/2026,2\n"
    assert subprocess.check_output([sys.executable, "-c", program], input=text, text=True) == "2\n"
