"""Exports of loggers, historians and web APIs: each value reaches one channel, with its time."""

import functools
import io
import json
import operator
from datetime import UTC, datetime

import openpyxl
import pytest

from tests.support.decoding import DecodeResult, collect_readings
from transport.decoding import MessageDecoder
from transport.errors import UserError
from transport.payloads import parse

START_S = 1_773_489_600
ROWS = range(12)
TIMES_S = [START_S + 60 * row for row in ROWS]
TIMES = [datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ") for time_s in TIMES_S]
FLOW = [3.5, 3.25, 3.75, 3.125, 3.625] * 2 + [3.0, 3.5]
HEAT = [value + 70 for value in FLOW]
# Two series that are logged at their own rates.
IRREGULAR_ORDER = [0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 1, 0] * 2


def format_lines(header, template, **columns):
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return "\n".join([header, *(template.format(**row) for row in rows)]) + "\n"


def format_interleaved(header, template, keys, order):
    values = [iter(FLOW), iter(HEAT)]
    return format_lines(
        header,
        template,
        time=[START_S + 7 * row for row in range(len(order))],
        key=[keys[index] for index in order],
        value=[next(values[index]) for index in order],
    )


@pytest.mark.parametrize(
    ("header", "template", "keys", "order"),
    [
        ("time,sensor,value", "{time},{key},{value}", (1, 2), [0, 1] * 12),
        ("time,phase,amps", "{time},{key},{value}", (1, 2), [0, 1] * 12),
        ("", "sensor={key} value={value}", (0, 1), [0, 1] * 12),
        ("", "{key};{value}", (49, 56), [0, 1] * 12),
        ("", "{key},{value}", ("A", "B"), [0, 1] * 12),
        ("time,what,value", "{time},{key},{value}", ("flow", "heat"), IRREGULAR_ORDER),
        ("time,description,value", "{time},{key},{value}", ("flow", "heat"), IRREGULAR_ORDER),
        ("time,sensor,value", "{time},{key},{value}", (1, 2), IRREGULAR_ORDER),
        ("", '{{"alias": {key}, "value": {value}}}', (0, 1), IRREGULAR_ORDER),
        ("", '{{"list": [{{"id": {key}, "value": {value}}}]}}', (7, 9), IRREGULAR_ORDER),
        ("", '{{"id": {key}, "temp": {value}}}', (7, 9), IRREGULAR_ORDER),
    ],
)
def test_interleaved_series_are_split(read_series, header, template, keys, order):
    assert sorted(read_series(format_interleaved(header, template, keys, order)).values()) == [FLOW, HEAT]


@pytest.mark.parametrize(
    ("header", "keys", "order"),
    [
        ("time,relay,amps", (0, 1), [0, 1] * 12),
        ("time,rpm,amps", (5, 90), [0, 1] * 12),
        ("time,mode,value", ("idle", "run"), IRREGULAR_ORDER),
        ("time,batch_id,value", (7, 9), [0] * 12 + [1] * 12),
    ],
)
def test_state_column_does_not_split_a_stream(read_series, header, keys, order):
    series = read_series(format_interleaved(header, "{time},{key},{value}", keys, order))
    assert {device for device, _ in series} == {None}


@pytest.mark.parametrize(
    ("flag_name", "flags", "masked_channels"),
    [
        ("air_quality", ("good", "bad"), []),
        ("air_temp_quality", ("Good", "Bad"), ["air_temp"]),
        ("air_temp_flag", ("Good", "Bad"), ["air_temp"]),
        ("air_temp_status", ("Good", "Bad"), ["air_temp"]),
        ("air_temp_status", ("true", "false"), []),
    ],
)
def test_flag_masks_only_the_channel_that_it_names(read_series, flag_name, flags, masked_channels):
    header, cells = f"air_temp,air_temp2,{flag_name}", [flags[row == 5] for row in ROWS]
    series = read_series(format_lines(header, "{a},{a},{flag}", a=FLOW, flag=cells))
    for channel in ("air_temp", "air_temp2"):
        assert series[None, channel] == (FLOW[:5] + FLOW[6:] if channel in masked_channels else FLOW)


@pytest.mark.parametrize(
    ("template", "flags"),
    [
        ('{{"value": {a}, "statusCode": {flag}}}', (0, 0x80310000)),
        ('{{"Value": {a}, "Good": {flag}}}', ("true", "false")),
        ('{{"x": {{"Value": {a}, "StatusCode": {{"Symbol": "{flag}"}}}}}}', ("Good", "BadNoCommunication")),
        ('[{{"id": "x", "v": {a}, "q": {flag}}}, {{"id": "y", "v": 1, "q": 192}}]', (192, 0)),
    ],
)
def test_flag_in_json_masks_its_value(read_series, template, flags):
    series = read_series(format_lines("", template, a=FLOW, flag=[flags[row == 5] for row in ROWS]))
    assert FLOW[:5] + FLOW[6:] in series.values()


@pytest.mark.parametrize("name_key", ["type", "value_type", "Name", "path", "resourceName"])
def test_list_elements_keep_their_channels_in_any_order(read_series, name_key):
    def format_message(row):
        items = [{name_key: "flow", "value": FLOW[row]}, {name_key: "heat", "value": HEAT[row]}]
        return json.dumps(
            {
                "items": [item | {"id": f"r{row}"} if "resource" in name_key else item for item in items][
                    :: row % 2 or -1
                ]
            }
        )

    assert sorted(read_series("\n".join(map(format_message, ROWS))).values()) == [FLOW, HEAT]


@pytest.mark.parametrize(
    "document",
    [
        {"list": [{"dt": TIMES_S[row], "main": {"flow": FLOW[row]}} for row in ROWS]},
        {"nodes": [{"from": TIMES[row], "flow": FLOW[row]} for row in ROWS]},
        {"hits": [{"source": {"timestamp": TIMES[row], "flow": FLOW[row]}} for row in ROWS]},
        {"log": {f"-key{row}": {"timestamp": TIMES_S[row], "flow": FLOW[row]} for row in ROWS}},
        [{"id": f"record{row}", "created_at": TIMES[row], "value": FLOW[row]} for row in ROWS],
        {"time": dict(enumerate(TIMES_S)), "flow": dict(enumerate(FLOW))},
        {"data": {"values": [TIMES_S, FLOW]}},
    ],
)
def test_json_export_gives_a_reading_per_record(open_log, document):
    readings = collect_readings(open_log(json.dumps(document)))
    assert [(reading.time, *reading.channels.values()) for reading in readings] == list(
        zip(TIMES_S, FLOW, strict=True)
    )


@pytest.mark.parametrize("document", [{"flow": FLOW * 6}, [[value] for value in FLOW * 6]])
def test_long_json_list_with_no_times_gives_a_reading_per_element(read_series, document):
    assert list(read_series(json.dumps(document)).values()) == [FLOW * 6]


def test_json_exports_keep_their_senders_apart(read_series):
    rooms = {"attic": FLOW, "cellar": HEAT}
    tags = [
        {"ts": TIMES_S[row], "device": room, "tag": "x", "value": rooms[room][row]}
        for row in ROWS
        for room in rooms
    ]
    histories = [
        [
            {"state": values[row], "last_changed": TIMES[row]} | ({} if row else {"entity_id": room})
            for row in ROWS
        ]
        for room, values in rooms.items()
    ]
    columns = [
        {"metric": {"room": room}, "values": values, "timestamps": TIMES_S} for room, values in rooms.items()
    ]
    for text in (json.dumps({"data": tags}), json.dumps(histories), "\n".join(map(json.dumps, columns))):
        assert sorted(read_series(text).values()) == [FLOW, HEAT]


@pytest.mark.parametrize(
    "header",
    [
        "Source,Site,Height,Zone\nsurvey,12,30.5,1\nHorodate,Debit,Chaleur",
        ",l/min,kW\ndd/MM/yyyy HH:mm:ss,Debit,Chaleur",
        '"Date\nand time","Debit\n",Chaleur',
    ],
)
def test_header_is_found_among_other_lines(read_series, header):
    series = read_series(format_lines(header, "{time},{a},{b}", time=TIMES, a=FLOW, b=HEAT))
    assert series == {(None, "Debit"): FLOW, (None, "Chaleur"): HEAT}


def test_quoted_cell_may_span_lines(read_series):
    notes = ['"checked\n12,5"' if row == 5 else "" for row in ROWS]
    text = format_lines("time,note,flow", "{time},{note},{a}", time=TIMES, note=notes, a=FLOW)
    assert read_series(text) == {(None, "flow"): FLOW}


def test_timestamped_row_is_kept_when_most_cells_are_invalid(read_series):
    cells = ["ERR,ERR" if row == 5 else "1,2" for row in ROWS]
    text = format_lines("time,flow,a,b", "{time},{a},{cells}", time=TIMES, a=FLOW, cells=cells)
    assert read_series(text)[None, "flow"] == FLOW


def test_workbook_with_a_line_of_csv_in_each_cell(read_series):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for line in ("flow;heat", "3,5;73,5", "3,25;73,25"):
        workbook.active.append([line])
    workbook.save(content)
    assert list(read_series(content.getvalue()).values()) == [FLOW[:2], HEAT[:2]]


def test_thousands_mark_after_many_rows_of_integers(read_series):
    text = "power;flow\n" + "987;3\n986;4\n" * 200 + "1.012;3\n"
    with pytest.raises(UserError, match=r"1\.012 could hold .* --decimal"):
        read_series(text)
    assert read_series(text + "990;3,5\n")[None, "power"][-2:] == [1012, 990]


def test_thousands_mark_in_a_json_string(read_series):
    text = '{"power": "950"}\n{"power": "1,234"}\n'
    with pytest.raises(UserError, match="--decimal"):
        read_series(text)
    assert read_series(text + '{"power": "1,300.5"}\n') == {(None, "power"): [950, 1234, 1300.5]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n512 MiB\n1.5 GiB\n", [512, 1536]),
        ("x\n900 B\n1.5 kB\n", [900, 1500]),
        ("x\n50 s\n1.5 min\n2 hours\n", [50, 90, 7200]),
        ("x: 1013 hPa\nx: 1.02 bar\n", [1013, 1020]),
        ("x: 900 W\nx: 1,234.5 W\n", [900, 1234.5]),
        ("x\n20.5\n-6999\n-273.15\n1e+30\n21\n", [20.5, 21]),
    ],
)
def test_values_of_a_channel_share_a_scale(read_series, text, expected):
    assert read_series(text) == {(None, "x"): expected}


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("time", "2026-03-14 13:00:00 CET", {"timezone": None}),
        ("time", "2026-03-14 20:00:00 PST", {"timezone": "Asia/Manila"}),
        ("time", "20260314:1200", {}),
        ("date,time", "3/14/2026,12:00 p", {}),
        ("time", "2026年3月14日 12:00", {}),
        ("date,hour", "2026-03-14,12", {}),
        ("date,hour,minute", "2026-03-14,12,0", {}),
        ("date,time", "260314,120000", {"date_order": "ymd"}),
    ],
)
def test_time_format(header, cells, options):
    assert DecodeResult(f"{header},flow\n{cells},3.5\n", **options).times == [START_S]


def test_text_key_beside_a_value_and_a_position(read_series):
    text = format_interleaved("pid,value,latitude", "{key},{value},40.9", ("flow", "heat"), IRREGULAR_ORDER)
    assert read_series(text)["heat", "value"] == HEAT


def test_file_that_starts_with_bad_quality_codes(read_series):
    text = format_lines("tag,value,quality", "x,{a},{code}", a=FLOW, code=[24] * 9 + [192] * 3)
    assert read_series(text) == {("x", "value"): FLOW[9:]}


@pytest.mark.parametrize("name", ["soc", "boiler (°C)", "Position"])
def test_rising_quantity_is_no_total(read_series, name):
    values = [20 + row / 4 for row in range(240)]
    assert read_series(format_lines(f"{name},flow", "{a},{b}", a=values, b=FLOW * 20))[None, name] == values


def test_dotnet_date_in_json():
    assert DecodeResult('{"time": "/Date(1773489600000+0100)/", "flow": 3.5}').times == [START_S]


def test_row_number_of_a_long_file_is_no_total(open_log):
    batches = list(open_log(format_lines("record,flow", "{row},{a}", row=range(5, 245), a=FLOW * 20)))
    assert {(batch.channels, *batch.counters) for batch in batches} == {(("flow",),)}


def test_time_with_an_unknown_word_is_not_taken_as_midnight():
    decoded = DecodeResult("time,flow\n2026-03-14 오후 01:00:00,3.5\n")
    assert (decoded.times, decoded.skipped["unreadable time"]) == ([None], 1)


@pytest.mark.parametrize(
    "template",
    [
        '12:00:00.123 MQT: tele/plug/SENSOR = {{"flow":{a}}} (retained)',
        """[2026-03-14 12:00:00] MQTT publish: topic 'zigbee2mqtt/plug', payload '{{"flow":{a}}}'""",
    ],
)
def test_publishers_own_log_is_read_as_its_messages(read_series, template):
    assert read_series(format_lines("", template, a=FLOW)) == {("plug", "flow"): FLOW}


def decode_messages(topic, messages):
    decoder = MessageDecoder()
    for second, message in enumerate(messages):
        decoder.add_message(topic, json.dumps(message).encode(), now_s=second)
    return [(reading.device, reading.channels) for reading in collect_readings(decoder.finish_input())]


@pytest.mark.parametrize("key", ["name", "serialNumber"])
def test_live_senders_on_one_topic_are_apart(key):
    readings = decode_messages("plant", [{key: "a", "temp": 20}, {key: "b", "temp": 70}])
    assert readings == [("plant", {"temp": 20}), ("plant/b", {"temp": 70})]


def test_wrapped_scalar_is_converted_to_its_first_unit():
    readings = decode_messages("pump/power", [{"value": 900, "unit": "W"}, {"value": 1.2, "unit": "kW"}])
    assert readings == [("pump", {"power": 900}), ("pump", {"power": 1200})]


def test_influx_measurement_may_be_a_unit():
    readings = parse("°C,entity_id=attic value=21.5\n%,entity_id=attic value=40".encode(), "home")
    assert [reading.channels for reading in readings] == [{"value": 21.5}, {"value": 40}]
    assert readings[0].device != readings[1].device


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("SDDBT,10.0,f,,M,,F", 3.048),
        ("WIMMB,30.00,I,,B", 1.015917),
        ("IIVHW,,T,,M,,N,18.52,K", 10),
    ],
)
def test_nmea_value_in_another_unit_is_converted(body, expected):
    decoded = DecodeResult(f"${body}*{functools.reduce(operator.xor, body.encode()):02X},{START_S}\n")
    assert ([*values.values() for values in decoded.values], decoded.times) == ([expected], [START_S])


def test_dsmr_power_factor_has_no_unit():
    text = "/ABC5 meter\r\n\r\n1-0:33.7.0(0.95)\r\n0-0:96.7.21(00003)\r\n!\r\n"
    assert DecodeResult(text).values == [{"power_factor_l1": 0.95}]


def test_vedirect_checksum_saved_as_utf8():
    block = b"\r\nPID\t0x203\r\nV\t12168\r\nChecksum\t"
    checksum = chr(-sum(block) % 256)
    assert not checksum.isascii()
    assert DecodeResult(block + checksum.encode() + b"\r\n").values == [{"voltage_v": 12.168}]
