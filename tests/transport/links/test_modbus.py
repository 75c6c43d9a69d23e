import math
from collections import Counter

import pytest

from agent.inputs.sources import build_sources
from agent.settings.source import parse_source_settings
from tests.support.modbus import REGISTERS, VALUES, SlowMeter, serve_rtu_meters, serve_tcp_meters
from tests.support.processes import find_free_port, wait_until
from transport.errors import UserError
from transport.links.base import Disconnected, PollResult, Rejected
from transport.links.modbus import ModbusLink, ModbusUnit
from transport.links.registers import Register, parse_registers, plan_requests
from transport.urls import parse_source


def create_link(*urls, registers=REGISTERS):
    return ModbusLink([ModbusUnit(parse_source(url), parse_registers(registers)) for url in urls])


def receive_until(link, is_complete):
    events = []
    wait_until(lambda: events.extend(link.receive_events(1)) or is_complete(events), interval_s=0)
    return events


def wait_for_event(link, event_type):
    return next(
        event
        for event in receive_until(link, lambda events: event_type in map(type, events))
        if isinstance(event, event_type)
    )


def test_tcp_link_reads_all_tables_with_read_functions_only_and_reconnects():
    port = find_free_port()
    with create_link(f"modbus://127.0.0.1:{port}?every=50ms") as link:
        assert "Check the host and the port" in wait_for_event(link, Disconnected).reason
        for _ in range(2):
            with serve_tcp_meters(port) as function_codes:
                assert wait_for_event(link, PollResult).values == VALUES
            assert function_codes == {1, 2, 3, 4}
            wait_for_event(link, Disconnected)


def test_unresponsive_rtu_unit_does_not_block_other_units():
    with (
        serve_rtu_meters() as path,
        create_link(*(f"modbus://{path}?unit={unit}&every=50ms" for unit in (1, 9, 2))) as link,
    ):
        events = receive_until(
            link, lambda events: sum(isinstance(event, PollResult) for event in events) >= 10
        )
    polls = [event for event in events if isinstance(event, PollResult)]
    assert all(poll.values == VALUES for poll in polls)
    assert Counter(poll.unit_index for poll in polls).keys() == {0, 2}
    assert "unit=9 does not answer" in next(event.reason for event in events if isinstance(event, Rejected))


def test_illegal_address_gives_nan_and_a_rejection():
    port = find_free_port()
    with (
        serve_tcp_meters(port),
        create_link(f"modbus://127.0.0.1:{port}", registers="a:0:int16,b:500") as link,
    ):
        events = receive_until(link, lambda events: PollResult in map(type, events))
    rejection, poll_result = events[1:3]
    assert "b (illegal address)" in rejection.reason
    assert poll_result.values["a"] == -41
    assert math.isnan(poll_result.values["b"])


def test_contiguous_registers_are_coalesced_up_to_protocol_limit():
    table = {f"r{address}": Register(address=address, type="float32") for address in [*range(0, 200, 2), 300]}
    assert [(request.address, request.count) for request in plan_requests(table)] == [
        (0, 124),
        (124, 76),
        (300, 2),
    ]


@pytest.mark.parametrize(
    ("options", "words", "value"),
    [
        ({"type": "int32"}, [0xFFFF, 0xFFFE], -2),
        ({"type": "float64", "word_order": "little"}, [0, 0, 0, 0x3FF8], 1.5),
        ({"type": "float32", "byte_order": "little"}, [0x2040, 0x0100], 2.5000002384),
        ({"type": "uint32", "byte_order": "little", "word_order": "little"}, [0x0403, 0x0201], 0x01020304),
        ({"scale": 0.5, "offset": -40}, [100], 10),
        ({"type": "float32"}, [0x7F80, 0], math.inf),  # The gateway counts it as out of range.
        ({"type": "float32"}, [0x7FC0, 0], math.nan),
    ],
)
def test_decode_words_applies_type_word_order_and_scale(options, words, value):
    assert Register(address=0, **options).decode_words(words) == pytest.approx(value, nan_ok=True)


@pytest.mark.parametrize("text", ["a", "a:x", "a:70000", "a:65535:int32", "a:0:int24", "a:0:float32::coil"])
def test_invalid_register_entry_is_rejected(text):
    with pytest.raises(ValueError, match="write it like"):
        parse_registers(text)


@pytest.mark.parametrize("transport", ["serial", "rtu_over_tcp", "tcp"])
@pytest.mark.parametrize(
    ("delays_s", "is_barrier_mapped"),
    [({1: 0.23}, True), ({0: 0.23, 3: 0.45, 4: 0.12}, False), ({1: None, 2: None, 5: 0.9}, False)],
)
def test_late_or_lost_response_is_never_stored_under_another_channel(transport, delays_s, is_barrier_mapped):
    addresses = range(100) if is_barrier_mapped else (10, 20, 30)
    with (
        SlowMeter(transport, {address: address for address in addresses}, delays_s) as meter,
        create_link(f"{meter.url}&every=10ms&timeout=100ms", registers="a:10,b:20,c:30") as link,
    ):
        expected = {"a": 10, "b": 20, "c": 30}
        events = receive_until(
            link, lambda events: sum(getattr(event, "values", None) == expected for event in events) >= 5
        )
    for poll in (event for event in events if isinstance(event, PollResult)):
        assert all(math.isnan(value) or value == expected[name] for name, value in poll.values.items())
    assert any("raise timeout" in event.reason for event in events if isinstance(event, Rejected))


@pytest.mark.parametrize("transport", ["serial", "tcp"])
def test_timeout_setting_admits_slow_unit(transport):
    with (
        SlowMeter(transport, {0: 7}, {0: 1.2}) as meter,
        create_link(f"{meter.url}&timeout=60s", registers="a:0") as link,
    ):
        events = receive_until(link, lambda events: len(events) > 1)
    assert events[1] == PollResult(0, {"a": 7})


def test_missing_and_ignore_apply_to_registers():
    registers = "raw:0:int16:0.1,scaled:1:int16:0.1,float:2:float32,valid:4,Unmapped_1:9"
    words = {0: 0x8000, 1: -9999 & 0xFFFF, 2: 0xC479, 3: 0xF99A, 4: 5}
    with SlowMeter("rtu_over_tcp", words) as meter:
        url = f"{meter.url}&registers={registers}&missing=-32768,-999.9&ignore=unmapped_*"
        (source,) = build_sources([parse_source_settings(url)])
        with source.link:
            batch = wait_until(lambda: next(source.read_batches(0.0), None))
    assert batch.channels == ("raw", "scaled", "float", "valid")
    assert batch.values[0].tolist() == pytest.approx([math.nan, math.nan, math.nan, 5], nan_ok=True)
    assert not source.skipped


def test_units_on_one_port_must_share_line_settings():
    with pytest.raises(UserError, match="differ in line settings"):
        create_link("modbus:///dev/ttyUSB0?unit=1", "modbus:///dev/ttyUSB0?unit=2&baud=19200")
