"""Running totals reach `Batch.counters`, and are not channels."""

import numpy as np

from agent.inputs.machines import MachineMapper
from agent.settings.machine import MachineSettings
from tests.support.decoding import DecodeResult
from transport.decoding import ByteDecoder, DecodeOptions


def test_running_total_is_carried_beside_the_channels():
    (batch,) = DecodeResult(
        "power,energy_kwh\n" + "".join(f"{row % 3},{row}.5\n" for row in range(9))
    ).batches
    assert batch.channels == ("power",)
    assert batch.counters["energy_kwh"].tolist() == [row + 0.5 for row in range(9)]


def test_total_in_a_separate_message_joins_the_next_reading():
    decoder = ByteDecoder(DecodeOptions())
    lines = [line for row in range(60) for line in (f'{{"energy":{row}}}\n', f'{{"power":{row % 3}}}\n')]
    batches = [*decoder.decode_chunk(line.encode()) for line in lines] + decoder.finish_input()
    values = np.concatenate([batch.counters.get("energy", []) for batch in batches])
    assert values[~np.isnan(values)].tolist() == list(range(60))


def test_machine_settings_rename_and_scale_a_total():
    (batch,) = DecodeResult("device,power,pulses\npump,1,100\npump,2,300\n").batches
    machine = MachineSettings(devices=("pump",), rename={"pulses": "litres"}, scale={"litres": 0.5})
    mapped = MachineMapper({"well": machine}).map_batch(batch, now_s=0)
    assert {name: values.tolist() for name, values in mapped.counters.items()} == {"litres": [50, 150]}
