import numpy as np
import pytest

from agent.inputs.machines import MachineMapper
from agent.settings.machine import MachineSettings
from tests.support.decoding import collect_readings
from transport.errors import UserError
from transport.readings import Batch


def build_batch(device, times=None, **columns):
    return Batch(
        device, tuple(columns), np.array(list(columns.values()), float).T, times and np.array(times, float)
    )


def map_readings(mapper, batch, now_s=0):
    return [
        (reading.device, reading.channels) for reading in collect_readings([mapper.map_batch(batch, now_s)])
    ]


def test_default_machine_renames_and_scales_without_mutating_input():
    to_celsius = MachineSettings(rename={"k": "c"}, scale={"c": 0.5}, offset={"c": -273})
    mapper = MachineMapper({"*": to_celsius, "own": MachineSettings()})
    sent = build_batch(None, k=[600], x=[1])
    assert map_readings(mapper, sent) == [(None, {"c": 27, "x": 1})]
    assert map_readings(mapper, build_batch("own", k=[600])) == [("own", {"k": 600})]
    assert sent.values.tolist() == [[600, 1]]


def test_joined_devices_hold_values_until_expiry():
    mapper = MachineMapper({"pump": MachineSettings(devices=("a", "b"), rename={"b.t": "oil"}, hold="10s")})
    assert map_readings(mapper, build_batch("a", t=[1, 2]), now_s=0) == [
        ("pump", {"a.t": 1}),
        ("pump", {"a.t": 2}),
    ]
    assert map_readings(mapper, build_batch("b", t=[7]), now_s=5) == [("pump", {"oil": 7, "a.t": 2})]
    assert map_readings(mapper, build_batch("b", t=[8]), now_s=11) == [("pump", {"oil": 8})]


def test_held_values_are_sampled_at_source_times():
    mapper = MachineMapper({"pump": MachineSettings(devices=("a", "b"))})
    map_readings(mapper, build_batch("a", [10, 20, 30], x=[1, np.nan, 3]))
    found = map_readings(mapper, build_batch("b", [5, 25, 30], y=[0, 0, 0]))
    assert [channels.get("a.x") for _, channels in found] == [None, 1, 3]


def test_columns_renamed_to_same_channel_are_merged():
    mapper = MachineMapper({"m": MachineSettings(rename={"old": "new"})})
    found = map_readings(mapper, build_batch("m", old=[1, np.nan], new=[np.nan, 2]))
    assert found == [("m", {"new": 1}), ("m", {"new": 2})]


def test_scale_overflow_gives_infinity_for_gateway_to_count():
    mapper = MachineMapper({"m": MachineSettings(scale={"x": 1e10})})
    assert map_readings(mapper, build_batch("m", x=[1e308], y=[1])) == [("m", {"x": np.inf, "y": 1})]


def test_invalid_machine_settings_are_rejected():
    with pytest.raises(UserError, match="'a' is in two machines"):
        MachineMapper({"a": MachineSettings(), "pump": MachineSettings(devices=("a",))})
    with pytest.raises(ValueError, match="scale"):
        MachineSettings(scale={"x": 0})
