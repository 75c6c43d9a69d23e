"""Table detection, schema changes, number formats and timestamps."""

import pytest

from tests.support.decoding import DecodeResult

EXPECTED_VALUES = [{"temp": 21.5, "rh": 40.0}, {"temp": -1.25, "rh": 41.0}]
NOON_UNIX_S = 1_773_489_600.0  # 2026-03-14 12:00 UTC


@pytest.mark.parametrize(
    "text",
    [
        "temp,rh\n21.5,40\n-1.25,41\n",
        "temp;rh\r\n21,5;40\r\n-1,25;41",
        "temp\trh\r21.5\t40\r-1.25\t41\r",
        "temp   rh\n 21.5  40\n-1.25  41\n",
        "temp | rh\n21.5 | 40\n-1.25 | 41\n",
        '\ufeff"temp","rh"\n"21,5","40"\n"-1,25","41"\n',
        "temp, rh,\n21.5, 40,\n\n,,\n-1.25, 41,\n",
        "Cellar log\nsite,north\n\ntemp,rh\n21.5,40\ntemp,rh\n-1.25,41\n",
        "sep=;\ntemp;rh\n21.5;40\n-1.25;41\n",
        "temp,rh,note\n21.5,40\n-1.25,41,door left open\n",
        "temp,rh\n<21.5,40>\n(-1.25, 41)\n",
        "temp,rh\n/*21.5,40*/\n$-1.25,41;\n",
        "temp,rh\n21.5,40;\n-1.25,41;\n",
        "temp,rh\n21.5;40\n-1.25;41\n",
        "temp,rh\n°C,%\n21.5,40\n-1.25,41\n",
        "# temp,rh\n21.5,40\n# paused\n-1.25,41\n",
        "temp,rh\n21.5 °C,40%\n−1.25 °C,41%\n",
        "temp rh\n21.5 C 40 %\n-1.25 C 41 %\n",
        "temp,rh\n21.5,40\n(1.25),41\nTotal,81\n",
        "temp,rh\nSensor found, starting\n21.5,40\nFailed to read, retrying\n-1.25,41\n",
        "5,39\ntemp,rh\n\x1b[32m21.5,40\x1b[0m\n\0\0\0-1.25,41\n",
        "12:00:00.100 -> temp,rh\n12:00:00.200 -> 21.5,40\n12:00:01.200 -> -1.25,41\n",
    ],
)
def test_table_formats_decode_to_the_same_values(text):
    assert DecodeResult(text).values == EXPECTED_VALUES


def test_a_clean_table_skips_nothing():
    assert not DecodeResult("temp,rh\n21.5,40\ntemp,rh\n-1.25,41\n").skipped


@pytest.mark.parametrize(
    "noise",
    [
        b"8.2,1009\n",
        b"3\n2\n1\n",
        b"1.5,48.1,1009\n",
        b"Sensor board active\n",
        b"Weather logger, v1.2, by us\n",
        b"Could not find sensor\n",
        b"Starting up, please wait, 3\n",
        b"load:0x3fff0030,len:1344\nho 0 tail 12 room 4\n",
        b"CPU clock: 240\nFlash size: 4\n",
        b"\x9c\xff\x01l\x00\xe0|\x02\n",
    ],
)
def test_noise_before_a_headerless_table_does_not_set_the_schema(noise):
    decoded = DecodeResult(noise + b"21.5,48.2,1009\n21.4,48.3,1008\n")
    assert decoded.values == [{"c1": 21.5, "c2": 48.2, "c3": 1009}, {"c1": 21.4, "c2": 48.3, "c3": 1008}]
    assert decoded.skipped.total() == noise.count(b"\n")


def test_invalid_cell_skips_one_value_and_invalid_row_skips_one_reading():
    decoded = DecodeResult("a,b,c\n1,2,3\n4,ERR,6\n7,8\n1,,NA\n")
    assert decoded.values == [{"a": 1, "b": 2, "c": 3}, {"a": 4, "c": 6}, {"a": 1}]
    assert decoded.skipped == {"unreadable value": 1, "row that fits no layout": 1}


def test_new_header_with_an_added_column_updates_the_schema():
    assert DecodeResult("temp,rh\n1,2\nrh,co2,temp\n3,400,5\n").values[1] == {"rh": 3, "co2": 400, "temp": 5}


def test_new_header_of_the_same_width_updates_the_schema():
    assert DecodeResult("temp,rh\n1,2\nrh,temp\n3,4\n").values[1] == {"rh": 3, "temp": 4}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("21.1,1009,3.3", {"temp": 21.1, "hpa": 1009, "c3": 3.3}),
        ("21.1,3.3,1009", {"temp": 21.1, "hpa": 1009, "c3": 3.3}),
    ],
)
def test_column_added_without_a_header_is_aligned_by_value_range(row, expected):
    decoded = DecodeResult("temp,hpa\n" + "21.0,1010\n" * 5 + f"{row}\n" * 3)
    assert decoded.values[5:] == [expected] * 3


def test_removed_column_does_not_shift_the_other_columns():
    decoded = DecodeResult("temp,rh,hpa\n" + "21.0,55,1010\n" * 5 + "21.1,1009\n" * 3)
    assert decoded.values[5:] == [{"temp": 21.1, "hpa": 1009}] * 3


def test_omitted_trailing_cells_are_accepted_after_three_rows():
    decoded = DecodeResult("temp,rh,co2\n" + ("20,40,400\n" + "20,40\n" * 3) * 2)
    assert decoded.get_column("co2") == [400, None, None, None] * 2


def test_log_message_between_headerless_rows_is_not_a_header():
    assert DecodeResult("1,7\n1,7\nSensor fault,no data\n1,7\n").values == [{"c1": 1, "c2": 7}] * 3


def test_unit_rows_are_not_selected_as_the_header():
    decoded = DecodeResult(
        "TIMESTAMP,RECORD,BattV,AirTC\nTS,RN,Volts,Deg C\n,,Smp,Avg\n2026-03-14 12:00,1,12,4\n"
    )
    assert list(decoded.values[0]) == ["RECORD", "BattV", "AirTC"]


def test_table_of_only_boolean_words_is_decoded():
    assert DecodeResult("door,error\nopen,OFF\n").values == [{"door": 1, "error": 0}]


def test_header_with_a_different_column_count_is_reported_as_ambiguous():
    decoded = DecodeResult("temp,rh\n21,5,40,1\n21,6,40,2\n")
    assert "temp" not in decoded.values[0]
    assert decoded.classifications["columns"] == "unclear"


def test_columns_option_names_a_headerless_table():
    assert DecodeResult("21.5,40\n-1.25,41\n", columns=("temp", "rh")).values == EXPECTED_VALUES


def test_single_named_column_accepts_decimal_commas():
    assert DecodeResult("temp\n21,5\n21,6\n").get_column("temp") == [21.5, 21.6]


@pytest.mark.parametrize(
    ("text", "hpa"),
    [
        ("hpa;temp\n1.013;21,5\n", 1013),
        ("hpa;temp\n1.013;21.5\n", 1.013),
        ("hpa;temp\n1,013;21.5\n", 1013),
        ("hpa;temp\n1 013,5;21\n", 1013.5),
        ('hpa,temp\n"1,013.5",21\n', 1013.5),
    ],
)
def test_decimal_mark_is_inferred_from_other_cells(text, hpa):
    assert DecodeResult(text).get_column("hpa") == [hpa]


@pytest.mark.parametrize(
    "cell",
    [
        "2026-03-14T12:00:00",
        "2026-03-14 12:00",
        "2026-03-14T13:30:00.000+01:30",
        "2026-03-14 07:00:00 -0500",
        "2026/3/14 12:00:00 UTC",
        "14/03/2026 12:00:00",
        "3/14/26 12:00:00 PM",
        "14.03.2026 12.00.00",
        "14-Mar-2026 12:00",
        '"March 14, 2026 12:00 pm"',
        "Sat Mar 14 12:00:00 2026",
        "Sat Mar 14 2026 13:00:00 GMT+0100 (Central European Standard Time)",
        "202603141200",
        "20260314T120000Z",
        "20260314120000",
        "1773489600",
        "1773489600000",
        "1.7734896e18",
        "46095.50000",
    ],
)
def test_timestamp_formats_parse_to_the_same_time(cell):
    decoded = DecodeResult(f"time,temp\n{cell},1\n")
    assert (decoded.times, decoded.values) == ([pytest.approx(NOON_UNIX_S, abs=1e-3)], [{"temp": 1}])


@pytest.mark.parametrize(
    "text",
    [
        "Date;Time;temp\n14/03/2026;12.00.00;1\n",
        "temp,clock,day\n1,12:00,2026-03-14\n",
        "Date Time temp\n2026-03-14 12:00:00 1\n",
        "year,month,day,hour,temp\n2026,3,14,12,1\n",
        "Time,temp\n14/03/2026,12:00:00,1\n",
        "Date        Time      temp\n2026-03-14  12:00:00  1\n",
        "#YY MM DD hh mm temp\n#yr mo dy hr mn degC\n2026 03 14 12 00 1\n",
        "MESS_DATUM;temp\n2026031412;1\n",
        "log_time,temp\n1773489600,1\n",
        "Year,Month,Day,Time,temp\n2026,3,14,12:00,1\n",
        "when,temp\n2026-03-14 12:00:00,1\n",
        "time,timestamp,temp\n5000,1773489600,1\n",
    ],
)
def test_timestamp_columns_are_detected(text):
    decoded = DecodeResult(text)
    assert (decoded.times, decoded.values) == ([NOON_UNIX_S], [{"temp": 1}])


@pytest.mark.parametrize(("name", "hour"), [('"Date Time, GMT-05:00"', 7), ("Time (UTC)", 12)])
def test_time_zone_in_the_header_overrides_the_option(name, hour):
    assert DecodeResult(f"{name},x\n2026-03-14 {hour}:00,1\n", timezone="Asia/Tokyo").times == [NOON_UNIX_S]


def test_date_part_columns_are_detected_without_a_header():
    decoded = DecodeResult("2026,3,14,12,0,0,21.5\n" * 2)
    assert (decoded.times, decoded.values) == ([NOON_UNIX_S] * 2, [{"c1": 21.5}] * 2)


def test_a_quoted_time_may_follow_a_space():
    assert DecodeResult("x, time\n" + '1.5, "2026/3/14 12:0:0"\n' * 20).times == [NOON_UNIX_S] * 20


def test_header_may_omit_the_row_name_column():
    assert DecodeResult('"temp","rh"\n"1",21.5,40\n"2",-1.25,41\n').get_column("rh") == [40, 41]


def test_naive_timestamps_use_the_timezone_option_with_daylight_saving():
    decoded = DecodeResult("time,x\n2026-03-14 13:00,1\n2026-04-14 14:00,1\n", timezone="Europe/Berlin")
    assert decoded.times == [NOON_UNIX_S, NOON_UNIX_S + 31 * 86_400]


@pytest.mark.parametrize("cell", ["1970-01-01 00:00:19", "734512", "12:00:01", "2026-02-30 10:00", ""])
def test_reading_with_an_invalid_timestamp_is_kept_without_a_time(cell):
    decoded = DecodeResult(f"time,temp\n{cell},1\n")
    assert (decoded.times, decoded.values) == ([None], [{"temp": 1}])


def test_ambiguous_dates_have_no_time_until_the_date_order_is_known():
    decoded = DecodeResult("time,x\n03/12/2026 12:00,1\n03/14/2026 12:00,1\n03/12/2026 12:00,1\n")
    assert decoded.times == [None, NOON_UNIX_S, NOON_UNIX_S - 2 * 86_400]


def test_device_column_groups_rows_and_text_column_is_excluded():
    decoded = DecodeResult("device,temp,mode\na,1,idle\nb,2,off\na,3,run\n")
    assert list(zip(decoded.devices, decoded.values, strict=True)) == [
        ("a", {"temp": 1}),
        ("a", {"temp": 3}),
        ("b", {"temp": 2}),
    ]
    assert decoded.classifications == {"mode": "not a channel"}


def test_long_format_table_yields_one_device_per_sensor():
    decoded = DecodeResult("time,sensor,value\n2026-03-14 12:00,temp1,20\n2026-03-14 12:00,pressure,990\n")
    assert (decoded.devices, decoded.get_column("value")) == (["temp1", "pressure"], [20, 990])


@pytest.mark.parametrize(
    ("text", "devices"),
    [
        ("device,metric,value\na,temp,20\na,rh,40\n", ["a/temp", "a/rh"]),
        ("room,temp\nattic,20\ncellar,9\n", ["attic", "cellar"]),
        ("node_id,temp\n1,20\n2,9\n", ["1", "2"]),
        ("time,model,id,channel,temp\n,TH,7,1,20\n,TH,8,1,9\n", ["TH/1/7", "TH/1/8"]),
        ("sensor,temp\n512,20\n513,9\n", [None, None]),
        ("type,state,temp\nalarm,1,20\nidle,0,9\n", [None, None]),
    ],
)
def test_sender_and_series_columns_set_the_device_name(text, devices):
    assert DecodeResult(text).devices == devices


def test_label_column_is_always_parsed_as_text():
    [batch] = DecodeResult("x,class\n1,2\n3,idle\n4,\n", label_column="Class").batches
    assert (batch.channels, batch.labels) == (("x",), ["2", "idle", ""])


def test_options_override_column_roles():
    text = "unit,at,rssi,aux_1,aux_2\np,1773489600,-60,1,2\n"
    decoded = DecodeResult(text, device_column="unit", time_column="at", keep=("RSSI",), ignore=("aux*",))
    assert (decoded.devices, decoded.times, decoded.values) == (["p"], [NOON_UNIX_S], [{"rssi": -60}])


def test_duplicate_column_names_get_a_suffix():
    assert DecodeResult("temp,temp,rh\n1,2,3\n").values == [{"temp": 1, "temp_2": 2, "rh": 3}]


@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize(
    "irregular_line", ["7,8", "7,8,9\n7", "7", "+7,.8", "7,", "7,1e999", "7,true", "7,[8]", "", "# 7,8"]
)
def test_numeric_block_parser_matches_the_line_parser(separator, irregular_line):
    rows = "".join(f"{row % 7 - 3.25},{row * 37 % 11}e-1\r\n" for row in range(150))
    data = f"temp,rh\r\n{rows}{rows}{irregular_line}\r\n{rows}".replace(",", separator).encode()
    block_result = DecodeResult(data, chunk_boundaries=[100, len(rows)])
    assert len(block_result.readings) >= 450
    assert block_result.readings == DecodeResult(data, chunk_boundaries=range(0, len(data), 9)).readings
