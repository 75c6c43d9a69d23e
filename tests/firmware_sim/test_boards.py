import numpy as np
import pytest

from firmware_sim import (
    AirLeak,
    Bias,
    Blockage,
    Cavitation,
    ColdRoom,
    Compressor,
    Dropout,
    Greenhouse,
    Pump,
    ShortCycling,
    Stuck,
    VariableSpeedPump,
    Wear,
)

WEEK_S = 7 * 86_400
parametrize_machine = pytest.mark.parametrize("machine", [Pump, ColdRoom, Greenhouse, Compressor])


@pytest.mark.parametrize("machine", [Pump, ColdRoom, Greenhouse, Compressor, VariableSpeedPump])
def test_seed_determines_readings_regardless_of_batch_size(machine):
    single_batch = machine(seed=3, rate_hz=0.02).read(5000)
    board = machine(seed=3, rate_hz=0.02)
    batches = [board.read(count) for count in (1, 0, 7, 1992, 3000)]
    assert np.array_equal(single_batch.values, np.concatenate([batch.values for batch in batches]))
    assert not np.array_equal(single_batch.values, machine(seed=4, rate_hz=0.02).read(5000).values)


@parametrize_machine
def test_median_of_each_mode_matches_its_nominal_centre(machine):
    board = machine(seed=1, rate_hz=0.1, start_s=1_790_000_000)
    samples = board.read_for(WEEK_S)
    tolerance = [1.5 * sensor.noise + abs(sensor.daily_swing) for sensor in board.sensors.values()]
    for name, centre in board.modes.items():
        median = np.median(samples.to_batch().values[samples.modes == name], axis=0)
        assert (np.abs(median - list(centre.values())) <= tolerance).all(), name


def test_fault_affects_only_its_channel_and_time_range():
    baseline = Pump(seed=1).read(400).values
    board = Pump(seed=1)
    board.inject(Bias("supply_v", 5, after_s=100, for_s=100))
    board.inject(Stuck("current_a", 7.5, after_s=300))
    board.inject(Wear("bearing_c", per_day=86_400))
    expected = baseline.copy()
    expected[100:200, 5] += 5
    expected[300:, 0] = 7.5
    expected[:, 4] += np.arange(400)
    assert board.read(400).values == pytest.approx(expected)


def test_dropout_suppresses_readings_until_repair():
    board = Pump()
    board.inject(Dropout())
    assert len(board.read(10)) == 0
    board.repair()
    assert board.read(2).times.tolist() == [10, 11]


def test_unknown_fault_channel_error_lists_valid_channels():
    with pytest.raises(ValueError, match="current_a"):
        Pump().inject(Bias("amps", 1))


def read_week(machine, *faults):
    board = machine(seed=1, rate_hz=1 / 60)
    for fault in faults:
        board.inject(fault)
    return board.read_for(WEEK_S)


def count_starts(samples):
    return np.count_nonzero(np.diff((samples.modes == "loaded").astype(int)) == 1)


def test_short_cycling_multiplies_starts_only_in_its_time_range():
    normal_count = count_starts(read_week(Compressor))
    faulty = read_week(Compressor, ShortCycling(0.25, after_s=WEEK_S / 4, for_s=WEEK_S / 2))
    assert count_starts(faulty) == pytest.approx(2.5 * normal_count, rel=0.03)


def test_air_leak_raises_loaded_time_and_the_energy_counter():
    normal, leaking = read_week(Compressor), read_week(Compressor, AirLeak(0.5))
    assert np.mean(leaking.modes == "loaded") == pytest.approx(44 / 74, abs=0.02)
    for batch in (normal.to_batch(), leaking.to_batch()):
        assert batch.counters["energy_kwh"][-1] == pytest.approx(batch.values[:, 0].sum() / 60, rel=0.01)


def test_variable_speed_pump_follows_affinity_laws_until_a_fault():
    def compute_ratios(*faults):
        samples = read_week(VariableSpeedPump, *faults)
        speed, flow, pressure, power = samples.values[samples.modes == "running", :4].T
        fraction = speed / 50
        assert np.percentile(fraction, 5) < 0.7 < 0.9 < np.percentile(fraction, 95)
        return np.array([flow / fraction / 60, pressure / fraction**2 / 5, power / fraction**3 / 11])

    assert np.median(compute_ratios(), axis=1) == pytest.approx([1, 1, 1], abs=0.02)
    assert np.median(compute_ratios(Blockage(0.2)), axis=1) == pytest.approx([0.8, 1, 1], abs=0.02)
    pressure_ratios = compute_ratios(Cavitation(0.2))[1]
    assert (pressure_ratios.mean(), pressure_ratios.std()) == pytest.approx((1, 0.14), abs=0.03)


def test_inapplicable_fault_is_rejected():
    with pytest.raises(ValueError, match="no mode 'loaded'"):
        Pump().inject(AirLeak())
    with pytest.raises(ValueError, match="factor must be above 0"):
        ShortCycling(0)
