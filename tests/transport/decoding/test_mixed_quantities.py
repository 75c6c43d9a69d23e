"""Unit columns, polled senders and markers that would otherwise put wrong numbers in a channel."""

import pytest

from tests.support.decoding import DecodeResult
from transport.decoding import ByteDecoder


def decode_ranges(header, format_row):
    """Return the minimum and maximum of the first channel of each device, in a table of 30 rows."""
    rows = (f"{1_773_489_600 + 7 * index},{format_row(index)}\n" for index in range(30))
    decoder = ByteDecoder(input_kind="file")
    batches = decoder.decode_chunk(f"time,{header}\n{''.join(rows)}".encode()) + decoder.finish_input()
    values = {}
    for batch in batches:
        values.setdefault(batch.device, []).extend(batch.values[:, 0].tolist())
    return {device: (min(each), max(each)) for device, each in values.items()}


def test_unit_column_of_a_channel_converts_its_values():
    ranges = decode_ranges("power,power_unit,temp", lambda index: ("900,W,20", "2.5,kW,21")[index % 2])
    assert ranges == {None: (900, 2500)}


@pytest.mark.parametrize(("column", "keys"), [("slave", "12"), ("phase", "AB"), ("unit_id", "37")])
def test_senders_that_are_polled_in_turn_are_separate_streams(column, keys):
    ranges = decode_ranges(
        f"{column},voltage,current", lambda index: f"{keys[index % 2]},{(230, 24)[index % 2]},5"
    )
    assert ranges == {keys[0]: (230, 230), keys[1]: (24, 24)}


def test_phase_of_a_process_is_not_a_key():
    ranges = decode_ranges("phase,temp,flow", lambda index: ("heat,80,5", "cool,20,6")[index // 5 % 2])
    assert ranges == {None: (20, 80)}


@pytest.mark.parametrize("marker", ["3.4028235e38", "-3.402823E+38", "9.91E37", "-99.9"])
def test_marker_far_from_all_values_is_masked(marker):
    assert decode_ranges("flow", lambda index: marker if index == 9 else 5 + index % 2) == {None: (5, 6)}


@pytest.mark.parametrize("line_format", ["pump,{}", "power={}", '{{"power": "{}"}}'])
def test_unit_option_gives_two_logs_one_scale(line_format):
    text = "device,power\n" + "".join(line_format.format(cell) + "\n" for cell in ["2.54 kW", "897 W"] * 4)
    inferred, declared = DecodeResult(text), DecodeResult(text, unit=("hPa", "W"))
    assert inferred.get_column("power") == [2.54, 0.897] * 4
    assert declared.get_column("power") == [2540, 897] * 4
    assert "'power': read in kW, as its first value has that unit (to overrule: unit)" in inferred.inferences
    assert not any("to overrule: unit" in inference for inference in declared.inferences)


def test_unit_option_must_be_convertible():
    with pytest.raises(ValueError, match="not an SI unit"):
        DecodeResult("", unit=("°F",))
