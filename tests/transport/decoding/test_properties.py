"""Readings are independent of chunk boundaries, and no input causes an exception, a hang or a memory leak."""

import json
import random
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.decoding import DecodeResult, sort_by_device
from transport.decoding import ByteDecoder, MessageDecoder
from transport.limits import (
    MAX_LINE_BYTES,
    MAX_MESSAGE_ELEMENTS,
    MAX_NESTING_DEPTH,
    MAX_READING_CHANNELS,
    MAX_SENSOR_MESSAGE_BYTES,
)
from transport.protocol.frames import encode_frame

pytestmark = pytest.mark.filterwarnings("error")
deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)

IRREGULAR_CELLS = [
    "",
    " ",
    "NA",
    "ERR",
    "ON",
    "-200",
    "1,5",
    "1.234",
    '"7"',
    '"',
    "inf",
    "5 V",
    "1e999",
    "Total",
    "é",
]
NOISE = [
    b"",
    b"Booting...",
    b"# note",
    b"\xff\x00\x9c",
    b"7",
    b"1,2",
    b"x: 3",
    b"{",
    b"temp,rh",
    b",,,",
    b"\0",
]
TOPICS = [
    *("a/b", "", "zigbee2mqtt/a", "tele/a/SENSOR", "tele/a/STATE", "a/events/rpc", "a/status/switch:0"),
    *("v1/gateway/telemetry", "v3/a/devices/b/up", "rtl_433/a/events", "a/sensor/b/state"),
]
KEYS = [
    *("ts", "time", "date", "device", "values", "fields", "tags", "params", "metrics", "name", "value", "n"),
    *(
        "v",
        "bn",
        "bt",
        "t",
        "model",
        "id",
        "channel",
        "energy",
        "temp",
        "end_device_ids",
        "",
        "a.b",
        "\0time",
    ),
]


def generate_random_lines(rng):
    """Yield lines in one format chosen by `rng`, with occasional irregular cells and noise lines."""
    separator, decimal = rng.choice([(",", "."), (";", ","), (";", "."), ("\t", "."), (" ", ".")])
    kind, irregular_probability = (
        rng.choice(["table", "table", "bare", "json", "pairs", "frames"]),
        rng.choice([0, 0.01, 0.1]),
    )
    names = rng.sample(["time", "device", "n", "temp", "rh", "energy", "mode"], rng.randint(2, 7))
    day_first = rng.random() < 0.5
    if kind == "table":
        yield separator.join(names).encode()
    for row in range(rng.randint(1, 200)):
        day = 10 + row // 40
        default_cells = {
            "time": f"{day}/03/2026T10:00:{row % 60:02}"
            if day_first
            else f"2026-03-{day}T10:00:{row % 60:02}",
            "device": rng.choice("ab"),
            "n": str(row),
            "energy": str(row // 3),
            "mode": rng.choice(["idle", "run"]),
        }
        number = f"{rng.gauss(0, 90):.2f}".replace(".", decimal)
        cells = {
            name: rng.choice(IRREGULAR_CELLS)
            if rng.random() < irregular_probability
            else default_cells.get(name, number)
            for name in names
        }
        if rng.random() < irregular_probability:
            yield rng.choice(NOISE)
        if kind == "json":
            yield json.dumps(cells).encode()
        elif kind == "frames":
            yield encode_frame(cells, row)
        elif kind == "pairs":
            yield " ".join(f"{name}={cell}" for name, cell in cells.items()).encode()
        else:
            yield separator.join(cells.values()).encode()


def generate_random_stream(seed):
    rng = random.Random(seed)
    ending = rng.choice([b"\n", b"\r\n"])
    return b"".join(line + ending for line in generate_random_lines(rng)), rng


def check_chunk_invariance(seed):
    data, rng = generate_random_stream(seed)
    expected = sort_by_device(DecodeResult(data))
    for count in (5, len(data) // 20):
        assert (
            sort_by_device(DecodeResult(data, chunk_boundaries=rng.choices(range(len(data)), k=count)))
            == expected
        )


# Seeds above 100 are fuzzing regressions: evidence in a line of another schema, and counter-only sources.
@pytest.mark.parametrize("seed", [*range(100), 139, 285, 1519, 438, 594, 1087])
def test_readings_are_independent_of_chunk_boundaries(seed):
    check_chunk_invariance(seed)


def test_one_byte_chunks_yield_the_same_readings():
    data = (
        b"a,b\r\n1,2\r\n" + encode_frame({"x": 10}, 0) + encode_frame({"x": 0}, 1) + "t=1°C\nt=2°C\n".encode()
    )
    assert DecodeResult(data, chunk_boundaries=range(len(data))).readings == DecodeResult(data).readings
    assert len(DecodeResult(data).readings) == 5


def assert_valid_batches(batches):
    for batch in batches:
        assert batch.values.shape == (len(batch), len(set(batch.channels)))
        assert (
            len(batch) and not np.isinf(batch.values).any() and not np.isnan(batch.values).all(axis=1).any()
        )
        assert batch.times is None or (len(batch.times) == len(batch) and np.isfinite(batch.times).all())
        assert batch.device is None or isinstance(batch.device, str)


def check_mutated_stream(seed):
    data, rng = generate_random_stream(seed)
    mutated = bytearray(data[:3000])
    for _ in range(rng.choice([3, 30, 300])):
        index = rng.randrange(len(mutated) + 1)
        mutated[index : index + rng.randint(0, 9)] = rng.choice(
            [rng.randbytes(1), bytes(rng.choices(b'\n,;:="{}[]-. 09e>|', k=2))]
        )
    assert_valid_batches(DecodeResult(bytes(mutated)).batches)
    decoder = MessageDecoder()
    for line in bytes(mutated).split(b"\n"):
        decoder.add_message(rng.choice(TOPICS), line, now_s=0)
    assert_valid_batches(decoder.finish_input())


@pytest.mark.parametrize("seed", range(100))
def test_corrupt_streams_yield_valid_batches(seed):
    check_mutated_stream(seed)


leaves = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=4)
messages = st.recursive(
    leaves | st.sampled_from(["2026-03-14", "12:00", 1_773_489_600, "ON"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=5),
    max_leaves=12,
)


@deterministic_settings
@given(st.lists(st.tuples(st.sampled_from(TOPICS), messages), max_size=4))
def test_arbitrary_messages_yield_valid_batches(topic_message_pairs):
    decoder = MessageDecoder()
    for topic, message in topic_message_pairs:
        decoder.add_message(topic, json.dumps(message).encode(), now_s=0)
        decoder.add_message(topic, msgpack.packb(message), now_s=0)
    assert_valid_batches(decoder.drain_batches(5) + decoder.finish_input())
    assert_valid_batches(
        DecodeResult("\n".join(json.dumps(message) for _, message in topic_message_pairs)).batches
    )


@deterministic_settings
@given(st.binary(max_size=200) | st.text(max_size=80).map(str.encode))
def test_arbitrary_bytes_yield_valid_batches(data):
    decoder = MessageDecoder()
    decoder.add_message("a/b", data, now_s=0)
    assert_valid_batches(decoder.finish_input() + DecodeResult(data * 3).batches)


# Catastrophic regex backtracking on these lines would exceed the test timeout.
@pytest.mark.parametrize(
    "unit", ["1", "1 ", " ", "a ", "a:", "a=1 ", '"\\', "'", "[", "{", '{"a":', ",", "\0", "(", "a,b=c"]
)
def test_long_repetitive_line_does_not_hang_or_affect_the_next_line(unit):
    line = (unit * MAX_LINE_BYTES)[: MAX_LINE_BYTES - 2].encode()
    for text in (line, b"{" + line, line + b"}"):
        assert DecodeResult(text + b'\n{"ok":1}\n').values[-1] == {"ok": 1}
        MessageDecoder().add_message("a/b", text, now_s=0)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b" " * (MAX_SENSOR_MESSAGE_BYTES + 1), "message too large"),
        (b'{"a":' * (MAX_NESTING_DEPTH + 1) + b"1" + b"}" * (MAX_NESTING_DEPTH + 1), "nested too deeply"),
        (b"[" * 60_000, "nested too deeply"),
        (b"[" + b"{}," * MAX_MESSAGE_ELEMENTS + b"{}]", "too many parts in one message"),
        (msgpack.packb([{}] * MAX_MESSAGE_ELEMENTS), "too many parts in one message"),
        (b"1,2\n" * (MAX_MESSAGE_ELEMENTS + 1), "too many parts in one message"),
        (b"\xdc\x40\x00" * 20_000, "undecodable bytes"),
        (
            json.dumps({f"k{index}": 1 for index in range(MAX_READING_CHANNELS + 1)}).encode(),
            "too many channels",
        ),
        (json.dumps({"device": "d" * 300, "x": 1}).encode(), "device name too long"),
    ],
    ids=["size", "objects", "lists", "parts", "packed parts", "lines", "messagepack", "channels", "name"],
)
def test_message_over_a_limit_is_skipped_with_its_reason(payload, reason):
    decoder = MessageDecoder()
    decoder.add_message("a", payload, now_s=0)
    assert (decoder.finish_input(), decoder.skipped) == ([], {reason: 1})


def test_a_thousand_channels_are_within_the_limits():
    names = [f"band{index}" for index in range(1000)]
    assert len(DecodeResult(",".join(names) + "\n" + ",".join(["1.5"] * 1000)).values[0]) == 1000


def test_overlong_line_is_skipped_and_counted_once():
    decoded = DecodeResult(b"a,b\n1,2\n" + b"9" * (20 * MAX_LINE_BYTES) + b",9\n3,4\n")
    assert (decoded.get_column("a"), decoded.skipped) == ([1, 3], {"line too long": 1})


PAYLOAD_FACTORIES = {
    "devices": lambda index: json.dumps({"device": f"d{index}", "n": index, "energy": 1, "x": -199}),
    "names": lambda index: json.dumps({f"id{index}_id": 1, f"k{index}": 1}),
    "labels": lambda index: f"k{index}=1V",
    "values": lambda index: "1.5",
    "text": lambda index: f"word{index}",
}


@pytest.mark.parametrize("payload_kind", PAYLOAD_FACTORIES)
@pytest.mark.parametrize("decoder_class", [ByteDecoder, MessageDecoder])
def test_memory_is_bounded_with_unbounded_distinct_names(decoder_class, payload_kind):
    decoder = decoder_class()

    def send_payloads(start, end):
        for first in range(start, end, 200):
            lines = {
                index: PAYLOAD_FACTORIES[payload_kind](index).encode() for index in range(first, first + 200)
            }
            if decoder_class is ByteDecoder:
                decoder.decode_chunk(b"\n".join(lines.values()) + b"\n")
            else:
                for index, line in lines.items():
                    decoder.add_message(f"site/{index}/x", line, now_s=0)
            decoder.drain_batches(0)

    send_payloads(0, 5000)
    tracemalloc.start()
    send_payloads(5000, 7000)
    grown_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown_bytes < 900_000
