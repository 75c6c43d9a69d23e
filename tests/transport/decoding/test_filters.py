"""Exclusion of columns by name, counter detection and sentinel values."""

import pytest

from tests.support.decoding import DecodeResult, collect_readings
from transport.decoding import ByteDecoder


def format_table(header, *columns):
    return (header and f"{header}\n") + "".join(
        ",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)
    )


STATIONARY_VALUES = [20.5, 20.7] * 20


@pytest.mark.parametrize(
    "name", ["id", "chipId", "fw_version", "seq", "msg_count", "millis", "Uptime (s)", "rssi", "freeHeap"]
)
def test_metadata_columns_are_excluded_and_reported_unless_kept(name):
    text = format_table(f"{name},temp", [3] * 40, STATIONARY_VALUES)
    assert DecodeResult(text).classifications == {name: "not a channel"}
    assert DecodeResult(text).get_column(name) == [None] * 40
    assert DecodeResult(text, keep=(name,)).get_column(name) == [3] * 40


@pytest.mark.parametrize(
    "name",
    [
        *("tank_temp", "level", "a", "duration", "noise", "frequency", "total_power", "TotalVOC", "humid"),
        *("battery", "Heat index", "particle_count", "fluid", "time_of_flight", "moving_energy", "rain_rate"),
    ],
)
def test_named_measurement_is_a_channel_even_if_it_increments(name):
    assert DecodeResult(format_table(f"{name},temp", range(40), STATIONARY_VALUES)).get_column(name) == list(
        range(40)
    )


@pytest.mark.parametrize(
    "counter",
    [
        range(500, 540),
        [1000 * row + row % 3 for row in range(40)],
        [*range(1, 8), *range(1, 34)],
        [row / 10 for row in range(40)],
        [1000 * row + 400 * (row % 4 == 0) for row in range(40)],
        [2011 + 60_013 * (row % 5) for row in range(40)],
    ],
)
def test_unnamed_counter_or_clock_is_excluded(counter):
    assert DecodeResult(format_table("", counter, STATIONARY_VALUES)).values == [
        {"c2": value} for value in STATIONARY_VALUES
    ]


@pytest.mark.parametrize(
    "rising",
    [
        [20 + row / 10 for row in range(40)],
        [300 + row // 2 for row in range(40)],
        [row**2 for row in range(40)],
        [(10, 900)[row % 2] for row in range(40)],
    ],
)
def test_unnamed_increasing_measurement_is_a_channel(rising):
    assert DecodeResult(format_table("", rising, STATIONARY_VALUES)).get_column("c1") == rising


def test_counter_that_stops_increasing_is_reclassified_as_a_channel():
    decoded = DecodeResult(format_table("", [*range(20), *[20] * 20], STATIONARY_VALUES))
    assert decoded.get_column("c1")[-10:] == [20] * 10
    assert decoded.classifications["c1"] == "a channel after all"


def test_counters_are_kept_if_the_source_has_no_other_channel():
    assert DecodeResult(format_table("", range(40), range(0, 400, 10))).get_column("c1") == list(range(40))


def test_energy_is_a_running_total_only_if_nondecreasing():
    assert (
        DecodeResult(format_table("energy,temp", sorted(STATIONARY_VALUES), STATIONARY_VALUES)).get_column(
            "energy"
        )
        == [None] * 40
    )
    assert (
        DecodeResult(format_table("energy,temp", STATIONARY_VALUES, STATIONARY_VALUES)).get_column("energy")
        == STATIONARY_VALUES
    )


def test_buffered_rows_are_released_after_the_timeout():
    decoder = ByteDecoder()
    assert decoder.decode_chunk(b"1000,20.5\n61000,20.7\n") + decoder.drain_batches(0.0) == []
    assert [r.channels for r in collect_readings(decoder.drain_batches(6.0))] == [{"c2": 20.5}, {"c2": 20.7}]


@pytest.mark.parametrize("sentinel_value", [-127, -200, -999, -9999])
def test_sentinel_outside_the_value_range_is_masked(sentinel_value):
    text = format_table("x,y", [sentinel_value, 5, -20, sentinel_value], [1] * 4)
    assert DecodeResult(text).get_column("x") == [None, 5, -20, None]
    assert DecodeResult(text).classifications == {"x": f"{sentinel_value} means no reading"}
    assert DecodeResult(text, keep=("x",)).get_column("x") == [sentinel_value, 5, -20, sentinel_value]


def test_sentinel_within_the_value_range_is_kept():
    assert DecodeResult(format_table("nitrogen_c,y", [-196, -200, -198], [1] * 3)).get_column(
        "nitrogen_c"
    ) == [
        -196,
        -200,
        -198,
    ]


def test_sentinel_is_masked_despite_an_outlier_or_another_devices_values():
    decoded = DecodeResult("device,x,y\na,-5000,1\na,-200,1\nb,-199,1\na,-200,1\n")
    assert decoded.get_column("x") == [-5000, None, None, -199]


def test_values_in_the_missing_option_are_always_masked():
    assert DecodeResult("co2,y\n0,1\n400,1\n", missing=(0,)).get_column("co2") == [None, 400]
