"""Stability and retention of mode ids and names."""

import numpy as np
import pytest

from summaries.modes.registry import ModeRegistry
from summaries.sketch import Sketch
from summaries.units import DAY_S
from tests.summaries.readings import (
    build_sketch,
    build_table,
    generate_blobs,
    generate_gaussian,
    make_channel_names,
)

RUN, IDLE, WASH = [0, 0], [30, 0], [0, 40]


class SimulatedMachine:
    """Updates a sketch with a reading every 30 s, and queries its modes after each run."""

    def __init__(self):
        self.sketch, self.now_s = Sketch(make_channel_names(2), memory="48KiB"), 0

    def run_days(self, days, *states):
        reading_count = int(days * DAY_S / 30)
        values = generate_gaussian([0, 0], reading_count, self.now_s) + np.resize(states, (reading_count, 2))
        self.sketch.update(values, self.now_s + 30 * np.arange(reading_count))
        self.now_s += 30 * reading_count
        return {mode.id for mode in self.sketch.modes()}

    def predict_id(self, state):
        return self.sketch.predict(state).item()


def apply_clustering(registry, values, labels):
    registry.update_modes(build_table(values), np.asarray(labels, np.int64))
    return [mode.id for mode in registry.modes()]


def test_ids_are_stable_across_a_rank_change_and_serialization():
    machine = SimulatedMachine()
    machine.run_days(1, RUN, RUN, RUN, IDLE)
    assert (machine.predict_id(RUN), machine.predict_id(IDLE)) == (1, 2)
    machine.sketch = Sketch.from_bytes(machine.sketch.to_bytes())
    machine.run_days(3, RUN, IDLE, IDLE, IDLE)
    assert [mode.id for mode in machine.sketch.modes()] == [2, 1]
    assert (machine.predict_id(RUN), machine.predict_id(IDLE)) == (1, 2)


def test_drifting_mode_keeps_its_id():
    machine = SimulatedMachine()
    for day in range(12):
        assert machine.run_days(1, [0.7 * day, 0], IDLE) == {1, 2}


def test_weekly_mode_keeps_its_id_and_name_and_is_not_novel():
    machine = SimulatedMachine()
    machine.run_days(2, RUN, IDLE)
    machine.run_days(0.1, WASH)
    wash = machine.predict_id(WASH)
    machine.sketch.name_mode(wash, "wash")
    for _ in range(13):
        current = machine.run_days(1, RUN, IDLE)
    assert current == {1, 2}
    assert machine.predict_id(WASH) == wash == 3
    assert (machine.sketch.novelty(generate_gaussian(WASH, 1000)) > 1).mean() < 0.01
    assert machine.run_days(0.1, WASH) == {1, 2, 3}
    assert machine.sketch.modes()[-1].name == "wash"


def test_mode_expires_after_30_days_and_its_id_is_not_reused():
    machine = SimulatedMachine()
    machine.run_days(1, RUN, IDLE, WASH)
    for _ in range(8):
        machine.run_days(5, RUN, IDLE)
    assert machine.predict_id(WASH) == -1
    assert machine.sketch.novelty(WASH) > 1
    assert 4 in machine.run_days(0.2, WASH)


def test_unassigned_weight_triggers_reclustering_before_the_modes_are_stale():
    sketch = build_sketch(generate_gaussian(RUN, 20_000), memory="48KiB")
    assert len(sketch.modes()) == 1
    sketch.update(generate_gaussian(WASH, 450))
    assert not sketch.is_stale
    assert len(sketch.modes()) == 2


def test_clusters_that_merge_and_split_regain_their_ids():
    values, truth = generate_blobs(900)
    registry = ModeRegistry(make_channel_names(2), max_rows=64)
    assert apply_clustering(registry, values, truth) == [1, 2, 3]
    assert apply_clustering(registry, values, truth == 2) == [1, 3]
    assert registry.predict(np.array([[20.0, 20.0]])) == 1
    assert apply_clustering(registry, values, 2 - truth) == [1, 2, 3]


def test_heaviest_clusters_are_kept_when_they_exceed_max_rows():
    values = np.append(np.zeros(100), 10.0 * np.arange(1, 60))[:, None]
    registry = ModeRegistry(["c0"], max_rows=12)
    assert len(apply_clustering(registry, values, values[:, 0] / 10)) == 9
    assert registry.modes()[0].centre == {"c0": 0}


def test_table_with_only_noise_labels_has_no_modes():
    values, truth = generate_blobs(300)
    registry = ModeRegistry(make_channel_names(2), max_rows=64)
    assert apply_clustering(registry, values, np.full(300, -1)) == []
    apply_clustering(registry, values, truth)
    assert apply_clustering(registry, values, np.full(300, -1)) == []


def test_forget_clears_the_readings_but_retains_ids_and_names():
    machine = SimulatedMachine()
    machine.run_days(1, RUN, RUN, IDLE)
    machine.sketch.name_mode(2, "idle")
    machine.sketch.forget()
    assert (machine.sketch.readings, machine.sketch.modes(), machine.predict_id(RUN)) == (0, [], -1)
    machine.run_days(1, IDLE, IDLE, WASH)
    assert [(mode.id, mode.name) for mode in machine.sketch.modes()] == [(2, "idle"), (3, None)]


def test_naming_an_unknown_mode_lists_the_valid_ids():
    sketch = build_sketch(generate_blobs(3000)[0])
    sketch.modes()
    with pytest.raises(ValueError, match=r"no mode 9; the modes are \[1, 2, 3\]"):
        sketch.name_mode(9, "idle")


def test_predict_separates_concentric_rings():
    random = np.random.default_rng(0)
    angle, truth = random.uniform(0, 2 * np.pi, 4000), np.arange(4000) % 2
    rings = np.column_stack([np.cos(angle), np.sin(angle)]) * (random.normal(5, 0.1, 4000) + truth)[:, None]
    registry = ModeRegistry(make_channel_names(2), max_rows=512)
    apply_clustering(registry, rings[:2000], truth[:2000])
    ids = registry.predict(rings[2000:])
    assert (ids[:2].tolist() * 1000 == ids).mean() > 0.995
    assert sorted(ids[:2]) == [1, 2]
