"""NMEA 0183, DSMR P1, VE.Direct and Sparkplug B."""

import random
import subprocess
import sys

import pytest
from pynmeagps import NMEAReader

from tests.support.decoding import DecodeResult, collect_readings
from tests.support.protocols import (
    START_S,
    encode_block,
    encode_fields,
    encode_metric,
    encode_payload,
    encode_sentence,
    encode_telegram,
)
from transport.decoding import MessageDecoder
from transport.payloads import parse


@pytest.mark.parametrize(
    ("body", "attributes"),
    [
        ("GPRMC,120000.00,A,4807.038,S,01131.000,W,22.4,84.4,140326,3.1,W,A", ("lat", "lon", "spd", "cog")),
        ("GNGGA,120000,4807.038,N,01131.000,E,1,08,0.9,545.4,M,46.9,M,,", ("lat", "lon", "alt")),
        ("GPGLL,4916.45,N,12311.12,W,225444,A,A", ("lat", "lon")),
        ("GPVTG,54.7,T,34.4,M,5.5,N,10.2,K,A", ("cogt", "sogn")),
        ("WIMWV,214.8,R,0.1,K,A", ("angle", "speed")),
        ("WIMWD,10.1,T,12.1,M,12.0,N,6.2,M", ("dirT", "dirM", "speedN", "speedM")),
        ("SDDBT,17.0,f,5.2,M,2.8,F", ("depthm",)),
        ("IIVHW,245.1,T,243.0,M,6.1,N,11.3,K", ("hdgT", "hdgM", "spdN")),
        ("HCHDG,98.3,0.0,E,12.6,W", ("headingM",)),
        ("ERRPM,E,1,2418.2,10.5,A", ("rpm", "pitch")),
        ("IIRSA,-10.5,A,,V", ("stbdangle",)),
        ("IIVDR,10.1,T,12.3,M,1.2,N", ("dirT", "spd")),
        ("IIVBW,12.3,0.07,A,11.78,0.12,A,,V,,V", ("longwaterspd", "longgroundspd")),
        ("TIROT,-4.5,A", ("rot",)),
    ],
)
def test_nmea_values_agree_with_pynmeagps(body, attributes):
    message = NMEAReader.parse(encode_sentence(body))
    [reading] = parse(encode_sentence(body))
    assert list(reading.channels.values()) == pytest.approx([getattr(message, name) for name in attributes])


def test_nmea_sentences_of_one_cycle_form_one_timed_reading(open_log):
    cycles = (
        encode_sentence(f"GPGGA,12000{second},4800.0,N,01100.0,E,1,08,0.9,5,M,,M,,")
        + encode_sentence(f"GPZDA,12000{second},14,03,2026,00,00")
        + encode_sentence("GPGSV,1,1,00")
        + encode_sentence(f"WIMWV,10,R,{second},N,A")
        + encode_sentence("WIMWV,20,T,9,N,V")
        + encode_sentence("WIXDR,C,13.5,C,0,H,40,P,0")
        for second in range(3)
    )
    readings = collect_readings(open_log(b"".join(cycles)))
    assert [reading.time for reading in readings] == [START_S, START_S + 1, START_S + 2]
    assert readings[2].channels == {
        "GPGGA.latitude": 48,
        "GPGGA.longitude": 11,
        "GPGGA.altitude_m": 5,
        "WIMWV.apparent_wind_angle_deg": 10,
        "WIMWV.apparent_wind_speed_kn": 2,
        "WIXDR.0_temperature_c": 13.5,
        "WIXDR.0_humidity_p": 40,
    }


@pytest.mark.parametrize("prefix", ["2026-03-14T12:00:00Z ", f"{START_S}000;N;", f"\\s:a,c:{START_S}*00\\"])
def test_nmea_sentence_takes_the_time_of_its_prefix(prefix):
    assert DecodeResult(prefix.encode() + encode_sentence("YXMTW,17.0,C")).times == [START_S]


def test_nmea_sentences_between_table_rows_join_them():
    decoded = DecodeResult((b"1.5,2.5\n" + encode_sentence("SDDPT,9.5,0")) * 6)
    assert [
        decoded.get_column(name).count(value) for name, value in (("c1", 1.5), ("SDDPT.depth_m", 9.5))
    ] == [6, 6]


def test_nmea_sentence_needs_a_checksum_once_the_source_has_sent_one():
    decoded = DecodeResult(b"$SDDPT,1.5,0\n" + encode_sentence("SDDPT,25.5,0") + b"$SDDPT,2\n")
    assert decoded.get_column("SDDPT.depth_m") == [1.5, 25.5]


@pytest.mark.parametrize("line_ending", [b"\r\n", b"\n"])
def test_dsmr_telegram_gives_channels_totals_and_a_time(line_ending):
    data = encode_telegram(1.0)[40:] + encode_telegram(1.164) + encode_telegram(2.5, 913, "260314140001S")
    decoded = DecodeResult(data.replace(b"\r\n", line_ending), timezone=None)
    assert decoded.values == [{"power_import": power, "voltage_l2": 230.5} for power in (1.164, 2.5)]
    assert decoded.times == [START_S, START_S + 1]
    counters = {name: values.tolist() for name, values in decoded.batches[0].counters.items()}
    assert counters == {"energy_import_tariff1_total": [2210.4] * 2, "mbus1_total": [912.345, 913]}


def test_dsmr_2_telegram_has_no_checksum_and_a_gas_value_on_its_own_line():
    text = (
        "/ABC5\n\n1-0:1.7.0(0001.01*kW)\n0-1:24.3.0(161107190000)(00)(60)(1)(0-1:24.2.1)(m3)\n(00007.5)\n!\n"
    )
    [batch] = DecodeResult(text).batches
    assert (batch.values.tolist(), batch.counters["mbus1_total"].tolist()) == ([[1.01]], [7.5])
    assert parse(text, "p1/raw")[0].channels == {"power_import": 1.01}


def test_vedirect_accepts_every_checksum_byte_at_any_chunk_boundary():
    blocks = {
        (block := encode_block(PID="0xA057", V=12_500, FW=f"{first:c}{second:c}{third:c}"))[-1]: block
        for first in range(33, 127)
        for second in (33, 126)
        for third in (33, 126)
    }
    assert len(blocks) == 256
    data = b"".join(blocks.values())
    decoded = DecodeResult(data, chunk_boundaries=range(0, len(data), 13))
    assert (decoded.values, decoded.skipped) == ([{"voltage_v": 12.5}] * 256, {})


def test_vedirect_joins_a_history_block_and_ignores_hexadecimal_frames():
    main = encode_block(PID="0x203", V=26_201, I=-1500, SOC=876, TTG=-1, Relay="ON", T="---")
    history = encode_block(H1=-5, H17=46)
    data = (
        main[20:] + history + (main.replace(b"26201", b"26:A0102000345\n201") + b":A4F1000\n" + history) * 3
    )
    decoded = DecodeResult(data)
    assert (
        decoded.values
        == [{"voltage_v": 26.201, "current_a": -1.5, "state_of_charge_percent": 87.6, "relay": 1}] * 3
    )
    assert decoded.batches[-1].counters["discharged_kwh"][-1] == 0.46


def test_table_with_vedirect_labels_is_still_a_table():
    assert DecodeResult("V\tI\n" + "1.5\t2\n" * 9).values == [{"V": 1.5, "I": 2}] * 9


ENCODERS = frozendict(
    nmea=("SDDPT.depth_m", lambda value: encode_sentence(f"SDDPT,{value / 1000},0.4,")),
    dsmr=("power_import", lambda value: encode_telegram(value / 1000)),
    vedirect=("voltage_v", lambda value: encode_block(PID="0xA057", V=value, CS=3)),
)


def check_corrupt_message(protocol, seed):
    rng = random.Random(seed)
    channel, encode_value = ENCODERS[protocol]
    values = [rng.randrange(10_000, 60_000) for _ in range(7)]
    messages = [bytearray(encode_value(value)) for value in values]
    messages[3][rng.randrange(len(messages[3]))] ^= 1 << rng.randrange(8)
    data = b"".join(messages)
    decoded = DecodeResult(data, chunk_boundaries=rng.choices(range(len(data)), k=9))
    read_values = [round(value * 1000) for value in decoded.get_column(channel) if value is not None]
    assert read_values[:2] + read_values[-2:] == values[:2] + values[-2:]
    assert set(read_values) <= set(values)


@pytest.mark.parametrize("protocol", ENCODERS)
def test_bit_error_loses_at_most_adjacent_messages_and_gives_no_wrong_value(protocol):
    for seed in range(100):
        check_corrupt_message(protocol, seed)


BIRTH = encode_payload(
    {"name": b"Flow", "alias": 1, "datatype": 9, "float": 0.1},
    {"name": b"Offset", "alias": 2, "datatype": 2, "int": 2**32 - 5},
    {"name": b"Model", "alias": 3, "datatype": 12, "text": b"7"},
    {"name": b"Device Control/Rebirth", "alias": 4, "datatype": 11, "boolean": 0},
)
SESSION = [
    ("spBv1.0/site/NBIRTH/edge", encode_payload({"name": b"bdSeq", "datatype": 8, "long": 3})),
    ("spBv1.0/site/DBIRTH/edge/pump 1", BIRTH),
    ("spBv1.0/site/DDATA/edge/pump 1", encode_payload({"alias": 2, "int": 2**16 - 7}, time_s=START_S + 1)),
    ("spBv1.0/site/DCMD/edge/pump 1", encode_payload({"alias": 1, "float": 99.0})),
    ("spBv1.0/STATE/scada", b'{"online":true,"timestamp":1}'),
]


def run_session(messages, end_s):
    decoder, batches = MessageDecoder(), []
    for second in range(end_s):
        if second < len(messages):
            decoder.add_message(*messages[second], now_s=second)
        batches += decoder.drain_batches(second + 1)
    return collect_readings(batches), decoder


def test_sparkplug_aliases_and_types_come_from_the_birth_and_values_are_held():
    readings, _ = run_session(SESSION, 9)
    assert {reading.device for reading in readings} == {"site/edge/pump 1"}
    assert [r.channels for r in readings] == [{"Flow": 0.1, "Offset": -5}] + [{"Flow": 0.1, "Offset": -7}] * 7


@pytest.mark.parametrize(
    ("topic", "birth_sequence", "count"),
    [("DDEATH/edge/pump 1", 0, 4), ("NDEATH/edge", 3, 4), ("NDEATH/edge", 2, 8)],
)
def test_sparkplug_death_of_the_current_session_ends_the_readings(topic, birth_sequence, count):
    death = (f"spBv1.0/site/{topic}", encode_payload({"name": b"bdSeq", "long": birth_sequence}))
    assert len(run_session([*SESSION, death], 9)[0]) == count


def test_sparkplug_alias_is_not_guessed_after_a_new_node_birth():
    _, decoder = run_session([SESSION[1], SESSION[0], SESSION[2]], 3)
    assert decoder.skipped["Sparkplug alias with no birth"] == 1


def test_sparkplug_null_and_bad_metrics_are_missing_and_templates_are_flattened():
    payload = encode_payload(
        {"name": b"a", "datatype": 9, "float": 1.0, "is_null": 1},
        {
            "name": b"b",
            "datatype": 9,
            "float": 1.0,
            "properties": encode_fields((1, b"Quality"), (2, b"\x18\0")),
        },
        {"name": b"c", "datatype": 4, "long": 2**64 - 2},
        {"name": b"d", "datatype": 19, "template": encode_fields((2, encode_metric(name=b"e", boolean=1)))},
    )
    assert parse(payload, "spBv1.0/g/NDATA/n")[0].channels == {"c": -2, "d/e": 1}


def test_sparkplug_is_read_from_a_hexadecimal_log(open_log):
    readings = collect_readings(open_log("".join(f"{topic} {data.hex()}\n" for topic, data in SESSION)))
    assert [(r.time, r.channels) for r in readings] == [
        (START_S, {"Flow": 0.1, "Offset": -5}),
        (START_S + 1, {"Offset": -7}),
    ]


def check_mutated_session(seed):
    rng = random.Random(seed)
    messages = [(topic, bytearray(payload)) for topic, payload in SESSION[:3]]
    for _, payload in messages:
        payload[rng.randrange(len(payload))] = rng.randrange(256)
    readings, _ = run_session([(topic, bytes(payload)) for topic, payload in messages], 3)
    assert all(abs(value) < float("inf") for reading in readings for value in reading.channels.values())


def test_mutated_sparkplug_payloads_give_finite_values():
    for seed in range(200):
        check_mutated_session(seed)


def test_sparkplug_without_its_extra_is_skipped_with_the_cause():
    program = (
        "import sys; sys.modules['google.protobuf'] = None; from transport.decoding import MessageDecoder;"
        "decoder = MessageDecoder(); decoder.add_message('spBv1.0/g/NDATA/n', b'', now_s=0);"
        "print(*decoder.inferences)"
    )
    assert "pip install '.[sparkplug]'" in subprocess.check_output([sys.executable, "-c", program], text=True)
