import math
import random
import struct
import tracemalloc
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from tests.support.reports import build_full_report, build_stream_report, encode_report
from transport.protocol import messages
from transport.protocol.report import Event, Report, StreamState
from transport.protocol.report_codec import (
    decode_report,
    decode_report_with_summaries,
    decode_summary,
    encode_summary,
)
from transport.protocol.schema import InvalidMessageError

GOLDEN = Path(__file__).parents[1] / "golden" / "report-v1.msgpack"
EDGE_CASE_VALUES = [
    None, True, -1, 0, 1, 2**31, 2**53, 2**64 - 1, -(2**63), 0.5, 1e308, math.nan, math.inf, "", "\0",
    "x" * 2000, b"", b"\xff" * 8, [], [[]], {}, {"": None}, msgpack.ExtType(1, b"x"),
]  # fmt: skip


def encode_and_decode(stream_report):
    return decode_report(encode_report(Report("g", "r", (stream_report,)))).streams[0]


def assert_equals_full_report(report):
    expected = build_full_report()
    assert (report.gateway, report.run, report.counters, report.sent_s) == (
        "site-1",
        "5f3a",
        {"bad line": 2},
        1.8e9 + 301,
    )
    for stream_report, original in zip(report.streams, expected.streams, strict=True):
        for name in stream_report.__slots__:
            assert name in ("rows", "totals") or getattr(stream_report, name) == getattr(original, name)
        for channel, statistics in original.totals.to_statistics().items():
            assert stream_report.totals.to_statistics()[channel] == pytest.approx(statistics, rel=1e-14)
        assert np.array_equal(stream_report.rows.count, original.rows.count)
        assert stream_report.rows.mean == pytest.approx(original.rows.mean, rel=1e-12, abs=1e-3)
        assert stream_report.rows.scatter == pytest.approx(original.rows.scatter, rel=0.06)


def test_round_trip_preserves_every_field():
    assert_equals_full_report(decode_report(encode_report(build_full_report())))


def test_version_1_golden_report_decodes():
    assert_equals_full_report(decode_report(GOLDEN.read_bytes()))


def test_rows_decode_with_plain_msgpack_as_documented():
    rows = msgpack.unpackb(GOLDEN.read_bytes())["streams"][0]["rows"]
    row_count, channel_count = len(rows["weights"]), len(rows["exponents"])
    lows, exact = (
        struct.unpack(f"<{channel_count}d", rows["lows"]),
        (x for (x,) in struct.iter_unpack("<d", rows["exact"])),
    )
    steps = [2.0**exponent for exponent in rows["exponents"]]
    codes = enumerate(struct.unpack(f"<{row_count * channel_count}H", rows["means"]))
    means = [
        next(exact) if code == 65535 else lows[i % channel_count] + code * steps[i % channel_count]
        for i, code in codes
    ]
    deviations = [
        next(exact) if code == 255 else code and steps[i % channel_count] * 2 ** ((code - 48) / 12)
        for i, code in enumerate(rows["spreads"])
    ]
    original = build_full_report().streams[0].rows
    is_present = original.count.ravel() > 0
    assert np.array(means)[is_present] == pytest.approx(
        original.mean.ravel()[is_present], rel=1e-12, abs=1e-3
    )
    assert deviations == pytest.approx(np.sqrt(original.variance).ravel(), rel=0.03)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    arrays(
        float,
        st.tuples(st.integers(1, 40), st.integers(1, 3)),
        elements=st.floats(-1e100, 1e100) | st.just(math.nan),
    ),
    st.integers(1, 20),
)
def test_round_trip_accepts_arbitrary_readings_and_keeps_totals_exact(values, row_count):
    stream_report = build_stream_report(values, row_count=row_count)
    decoded = encode_and_decode(stream_report)
    assert decoded.totals.to_statistics() == stream_report.totals.to_statistics()
    assert np.array_equal(decoded.rows.count, stream_report.rows.count)
    max_magnitude = np.nanmax(np.abs(values), axis=0, initial=1e-290)
    assert (np.abs(decoded.rows.mean - stream_report.rows.mean) <= max_magnitude / 30_000).all()


@pytest.mark.parametrize("row_count", [4, 20, 200])
def test_outlier_does_not_reduce_precision_of_other_rows(row_count):
    values = np.random.default_rng(0).normal(101_325, 1, (row_count, 1))
    values[1] = 1e15
    assert np.abs(encode_and_decode(build_stream_report(values)).rows.mean - values).max() < 0.002


def test_sparse_channel_keeps_small_values():
    values = [[0.001], [0.0], [0.0], [0.0], [0.0]]
    assert encode_and_decode(build_stream_report(values)).rows.mean.tolist() == values


def test_non_feature_channels_have_totals_but_no_rows():
    stream_report = build_stream_report([[3.1, 20.0], [3.0, 21.0]], ("battery", "temp_c"))
    decoded = encode_and_decode(replace(stream_report, rows=stream_report.rows.align_channels(["temp_c"])))
    assert decoded.totals.to_statistics() == stream_report.totals.to_statistics()
    assert decoded.rows.channels == ("temp_c",)
    assert decoded.rows.mean.tolist() == [[20.0], [21.0]]


def test_invalid_text_from_settings_is_sanitized():
    text = "\0" + "x" * 2000
    stream_report = build_stream_report(
        [[1.0]],
        units={text: text},
        group=text,
        state=StreamState(novelty=math.inf, label=text),
        modes=(Mode(1, 1.000001, {"c0": 1e99}, {"c0": 0.0}, text, text),),
        events=(Event("e", "limit", 0.0, message=text, samples=({"c0": math.nan},)),),
    )
    assert encode_and_decode(stream_report).group == " " + "x" * 255


def test_summary_round_trip_preserves_large_weights_and_uncertainty():
    stream_report = build_stream_report([[1.0], [2.0]])
    rows = replace(stream_report.rows.scale_weights(4e11), uncertainty=np.array([0.5, 0.0]))
    totals, stored, _ = decode_summary(encode_summary(stream_report.totals, rows))
    assert (stored.weight.tolist(), stored.uncertainty.tolist()) == ([4e11, 4e11], [0.5, 0.0])
    assert totals.to_statistics() == stream_report.totals.to_statistics()


@pytest.mark.parametrize(("clock_uncertain", "sent_s"), [(True, 400.0), (False, 4e9)])
def test_unset_or_fast_clock_is_corrected_from_receive_time(clock_uncertain, sent_s):
    stream_report = build_stream_report([[1.0]], start_s=sent_s - 310, end_s=sent_s - 10)
    payload = encode_report(
        Report("g", "r", (stream_report,), clock_uncertain=clock_uncertain, sent_s=sent_s)
    )
    report = decode_report(payload, received_s=1.8e9)
    assert (report.streams[0].start_s, report.clock_uncertain) == (1.8e9 - 310, True)


def test_delayed_report_keeps_its_timestamps():
    report = decode_report(encode_report(build_full_report()), received_s=1.9e9)
    assert (report.streams[0].start_s, report.clock_uncertain) == (1.8e9, False)


@pytest.mark.parametrize("clock_uncertain", [False, True])
def test_summaries_copy_totals_and_rows_from_the_payload(clock_uncertain):
    payload = encode_report(replace(build_full_report(), clock_uncertain=clock_uncertain))
    report, summaries = decode_report_with_summaries(payload, gateway="site-1", received_s=1.9e9)
    expected_report = decode_report(payload, received_s=1.9e9)
    pairs = list(zip(report.streams, expected_report.streams, strict=True))
    assert all((len(own.rows), own.rows.channels) == (0, full.rows.channels) for own, full in pairs)
    report = replace(report, streams=tuple(replace(own, rows=full.rows) for own, full in pairs))
    assert encode_report(report) == encode_report(expected_report)
    omitted_keys = {"modes", "mode_readings", "events", "units", "group"}
    expected = [
        {key: value for key, value in stream.items() if key not in omitted_keys} | {"device": None}
        for stream in msgpack.unpackb(payload)["streams"]
    ]
    assert list(map(msgpack.unpackb, summaries)) == expected
    assert np.array_equal(decode_summary(summaries[0])[1].mean, report.streams[0].rows.mean)


def test_preview_has_no_summaries():
    payload = encode_report(replace(build_full_report(), preview=True))
    assert decode_report_with_summaries(payload)[1] == []


def test_gateway_name_mismatch_is_rejected():
    with pytest.raises(InvalidMessageError, match="on the topic of site-2"):
        decode_report(encode_report(build_full_report()), gateway="site-2")


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b"", "malformed"),
        (b'{"version": 1}', "malformed"),
        (bytes(64_001), "oversized"),
        (msgpack.packb({"streams": "reshaped", "version": 2}), "future version"),
        (msgpack.packb({"version": 0}), "malformed"),
        (b"\x82\xa7version\x01\xa1x" + b"\x91" * 60_000, "malformed"),
        (b"\x82\xa7version\x01\xa7streams\xdd\xff\xff\xff\xff", "malformed"),
        (b"\x82\xa7version\x01\xa7streams" + b"\xdc\xff\xff" * 20_000, "malformed"),
        (b"\x82\xa7version\x01\xa7gateway\xa3\xed\xa0\x80", "malformed"),
    ],
    ids=range(9),
)
def test_invalid_payload_is_rejected_with_reason_in_bounded_memory(payload, reason):
    tracemalloc.start()
    with pytest.raises(InvalidMessageError) as error:
        decode_report(payload)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert error.value.reason == reason
    assert peak_bytes < 1_000_000


@pytest.mark.parametrize(
    ("field", "value", "expected_message"),
    [
        ("readings", 61, "row weights sum to 60, but readings is 61"),
        ("counts", [61, 60, 45], "count 61 exceeds readings 60"),
        ("counts", [60, 60], "counts has 2 entries for 3 channels"),
        ("channels", ["a", "a", "b"], "duplicate channel"),
        ("start", 2e9, "is before start"),
        ("totals", struct.pack("<12d", *[math.nan] * 12), "invalid totals"),
        ("totals", struct.pack("<12d", *[9.0] * 3, *[1.0] * 9), "invalid totals"),
        ("totals", struct.pack("<12d", *[1e300] * 12), "invalid totals"),
        ("mode_readings", [[1, 61]], "mode_readings sum to 61"),
        ("device", "door", "duplicate device"),
    ],
    ids=range(10),
)
def test_inconsistent_fields_are_rejected(field, value, expected_message):
    report = msgpack.unpackb(GOLDEN.read_bytes())
    report["streams"][0][field] = value
    with pytest.raises(InvalidMessageError, match=expected_message):
        decode_report(msgpack.packb(report))


def assert_rejected_or_usable(payload):
    """Assert that `payload` is rejected, or gives a report that can be summed, formatted and stored."""
    try:
        report = decode_report(payload, received_s=1.8e9)
    except InvalidMessageError as error:
        assert str(error).isprintable()
        return
    for stream_report in report.streams:
        with np.errstate(over="raise", invalid="raise"):
            statistics = ChannelTotals.from_parts(
                [stream_report.totals, stream_report.totals]
            ).to_statistics()
            rows = MicroClusters.from_tables([stream_report.rows, stream_report.rows]).total()
        assert all(math.isfinite(value) for channel in statistics.values() for value in channel.values())
        assert np.isfinite(rows.scatter).all() and rows.weight.sum() == 2 * stream_report.readings
        assert messages.to_datetime(stream_report.start_s) <= messages.to_datetime(stream_report.end_s)
        assert all(
            messages.encode_message(messages.EventMessage.from_event(stream_report.device, event))
            for event in stream_report.events
        )
        assert (
            decode_summary(encode_summary(stream_report.totals, stream_report.rows))[0].to_statistics()
            == stream_report.totals.to_statistics()
        )


def iter_elements(node):
    """Yield (container, key) for every element in the nested lists and dicts of `node`."""
    for key in range(len(node)) if isinstance(node, list) else list(node):
        yield node, key
        if isinstance(node[key], list | dict):
            yield from iter_elements(node[key])


@pytest.mark.filterwarnings("error")
def test_edge_case_value_in_any_field_is_rejected_or_usable():
    report = msgpack.unpackb(GOLDEN.read_bytes())
    for node, key in iter_elements(report):
        original = node[key]
        for node[key] in EDGE_CASE_VALUES:
            assert_rejected_or_usable(msgpack.packb(report))
        node[key] = original


@pytest.mark.filterwarnings("error")
def test_mutated_bytes_are_rejected_or_usable(iteration_count=10_000):
    golden, rng = GOLDEN.read_bytes(), random.Random(0)
    for _ in range(iteration_count):
        payload = bytearray(golden)
        for _ in range(rng.choice([1, 1, 2, 5])):
            offset, length = rng.randrange(len(payload)), rng.choice([1, 1, 1, 2, 8])
            replacement = rng.choice(
                [rng.randbytes(length), b"\xff" * length, b"\x7f" * length, bytes(length), b""]
            )
            payload[offset : offset + length] = replacement
        assert_rejected_or_usable(bytes(payload))
