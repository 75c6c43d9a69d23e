import numpy as np
import pytest

from summaries.novelty.mixture import Mixture
from summaries.novelty.model import NoveltyModel
from summaries.sketch import Sketch
from tests.summaries.readings import build_sketch, generate_blobs, generate_gaussian


def compute_novel_fraction(sketch, values):
    return (sketch.novelty(values) > 1).mean()


@pytest.mark.parametrize("channel_count", [1, 2, 6, 34])
@pytest.mark.parametrize("reading_count", [400, 8000])
def test_known_distribution_is_not_novel_but_the_gap_between_modes_is(channel_count, reading_count):
    sketch = build_sketch(generate_blobs(reading_count, channel_count)[0])
    assert compute_novel_fraction(sketch, generate_blobs(2000, channel_count, seed=1)[0]) < 0.01
    assert compute_novel_fraction(sketch, generate_gaussian([10] * channel_count, 200)) > 0.95


def test_small_persistent_shift_is_novel_only_with_smoothing():
    sketch = build_sketch(generate_gaussian([0] * 6, 400))
    shifted = generate_gaussian([2.5, 0, 0, 0, 0, 0], 500, seed=1)
    assert compute_novel_fraction(sketch, shifted) > 0.9
    assert np.mean([sketch.novelty(reading) > 1 for reading in shifted]) < 0.02


@pytest.mark.parametrize("outlier", [50, 1e30, 1e308, -np.inf])
def test_outlier_is_novel_and_the_following_readings_are_not(outlier):
    values = generate_gaussian([0, 0, 0], 40, seed=1)
    values[20, 1] = outlier
    scores = build_sketch(generate_gaussian([0, 0, 0], 2000)).novelty(values)
    assert np.flatnonzero(scores > 1).tolist() == [20]
    assert np.isfinite(scores).all()


def test_learned_outlier_does_not_mask_novelty():
    values = generate_gaussian([0, 0], 2000)
    values[100, 0] = 1e12
    assert compute_novel_fraction(build_sketch(values), np.array([[12.0, 0], [1e9, 0]])) == 1


def test_continued_drift_is_not_novel_during_warm_up():
    values = generate_gaussian([0, 0], 1000) + np.arange(1000)[:, None] * [0.05, 0]
    sketch = build_sketch(values[:400])
    assert compute_novel_fraction(sketch, values[400:]) < 0.02
    assert compute_novel_fraction(sketch, values[400:] + np.array([0, 8])) > 0.95


def test_mode_transitions_are_not_estimated_as_drift():
    values = generate_gaussian([0, 0], 600) + 30 * (np.arange(600) // 20 % 2)[:, None]
    assert compute_novel_fraction(build_sketch(values), generate_gaussian([42, 30], 100)) > 0.95


def test_constant_channel_is_novel_only_when_it_changes():
    values = np.column_stack([generate_gaussian([0], 900), np.full(900, 3.3), np.zeros(900)])
    sketch = build_sketch(values)
    assert [
        compute_novel_fraction(sketch, [reading]) for reading in ([0, 3.3, 0], [0, 3.2, 0], [0, 3.3, 1])
    ] == [0, 1, 1]


def test_missing_values_are_excluded_from_the_score():
    sketch = build_sketch(generate_blobs(900)[0])
    readings = [np.nan, 20], [np.nan, np.nan], [np.nan, 70]
    assert [compute_novel_fraction(sketch, [reading]) for reading in readings] == [0, 0, 1]


def test_scores_are_invariant_to_units():
    values, later = generate_gaussian([0, 0, 0], 400), generate_gaussian([0, 2, 0], 300, seed=1)
    factor, offset = np.array([1e5, 1e-7, 1]), np.array([101_325, 0, -273.15])
    converted = build_sketch(values * factor + offset).novelty(later * factor + offset)
    assert converted == pytest.approx(build_sketch(values).novelty(later), rel=1e-4)


def test_novelty_does_not_modify_the_sketch_and_reflects_all_updates():
    sketch, novel_values = build_sketch(generate_gaussian([0, 0], 5000)), generate_gaussian([40, 0], 60)
    snapshot, saved = sketch.reference(), sketch.to_bytes()
    assert compute_novel_fraction(sketch, novel_values) == 1
    assert sketch.to_bytes() == saved
    for reading in novel_values:
        sketch.update(reading)
    assert compute_novel_fraction(sketch, novel_values) == 0
    assert (snapshot.score(novel_values) > 1).all()


def test_novel_buffered_readings_invalidate_the_cached_reference():
    sketch = build_sketch(generate_gaussian([0, 0], 5000))
    for reading in [*generate_gaussian([0, 0], 20, seed=1), *generate_gaussian([40, 0], 20)]:
        sketch.novelty(reading)
        sketch.update(reading)
    assert compute_novel_fraction(sketch, generate_gaussian([40, 0], 1)) == 0


def test_decay_invalidates_the_cached_reference():
    sketch = Sketch(["a", "b"], half_life_s=60)
    sketch.update(
        np.concatenate([generate_gaussian([0, 0], 2000), generate_gaussian([40, 0], 2000)]), times=0
    )
    before = sketch.novelty([20, 0])
    sketch.update(generate_gaussian([0, 0], 10, seed=1), times=86_400)
    assert before != sketch.novelty([20, 0]) == sketch.reference().score(np.array([[20.0, 0]]))


def test_every_reading_is_novel_to_an_empty_sketch():
    assert compute_novel_fraction(Sketch(["a"]), [1.0, 2.0]) == 1


def test_scores_with_a_lead_in_match_the_full_batch():
    reference, values = (
        build_sketch(generate_gaussian([0, 0], 400)).reference(),
        generate_gaussian([2, 0], 20_000, seed=1),
    )
    assert reference.score(values[4993:])[7:] == pytest.approx(reference.score(values)[5000:], rel=1e-4)


def test_blame_returns_channels_and_offsets_in_channel_units():
    units = np.array([1, 1000, 0.01, 1])
    reference = build_sketch(generate_gaussian([0] * 4, 400) * units).reference()
    blame = reference.blame(generate_gaussian([0, -15, 40, 0], 50) * units)
    assert list(blame) == ["c2", "c1"]
    assert blame == pytest.approx({"c2": 0.4, "c1": -15_000}, rel=0.15)


def test_broken_relation_is_novel_although_each_value_is_in_range():
    random = np.random.default_rng(0)
    values = random.uniform(30, 50, (4000, 1)) * [1, 1.2, 0.1] + random.normal(0, [0.1, 0.4, 0.03], (4000, 3))
    sketch, clogged = build_sketch(values[:3000]), values[3000:][values[3000:, 0] > 40] * [1, 0.8, 1]
    assert values[:, 1].min() < clogged[:, 1].min()
    assert (
        compute_novel_fraction(sketch, values[3000:]) < 0.01 < 0.99 < compute_novel_fraction(sketch, clogged)
    )
    assert sketch.reference().blame(clogged) == {"c1": pytest.approx(-0.2 * 1.2 * 45, rel=0.05)}


@pytest.mark.parametrize("dwell_readings", [10, 60, 200])
def test_periodic_mode_transitions_add_no_drift_margin(dwell_readings):
    running = np.arange(800)[:, None] // dwell_readings % 2
    values = generate_gaussian([0, 0, 0, 0], 800) + running * [20, 10, 0, 0]
    sketch = build_sketch(values[:400])
    assert compute_novel_fraction(sketch, values[400:]) < 0.01
    assert compute_novel_fraction(sketch, values[400:] + np.array([6, 0, 0, 0])) > 0.9


def test_mean_reverting_channel_gets_no_drift_margin():
    impulse_response = 0.19**0.5 * 0.9 ** np.arange(100)
    values = np.column_stack(
        [np.convolve(steps, impulse_response, "same") for steps in generate_gaussian([0, 0, 0], 1000).T]
    )
    sketch = build_sketch(values[:400])
    assert compute_novel_fraction(sketch, values[400:]) < 0.02
    assert compute_novel_fraction(sketch, values[400:] + np.array([8, 0, 0])) > 0.9


@pytest.mark.parametrize("block_size", [5, 3])
def test_residuals_with_missing_channels_match_the_conditional_gaussian(block_size):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20_000, 5)) @ (np.eye(5) + 0.5)
    mixture = Mixture.from_readings(values, np.zeros(len(values), int), 1, block_size)
    blocks = np.arange(5) // block_size
    covariance = np.cov(values.T) * (blocks[:, None] == blocks)
    readings = np.where(rng.random((60, 5)) < 0.3, np.nan, values[:60])
    is_excluded = np.arange(5) == 1
    residuals = NoveltyModel("abcde", mixture).compute_residuals(readings, is_excluded).standardized.T
    offsets = readings - values.mean(axis=0)
    for row, channel in np.argwhere(~np.isnan(readings)):
        used = np.flatnonzero(~np.isnan(readings[row]) & ~is_excluded & (np.arange(5) != channel))
        slopes = np.linalg.solve(covariance[np.ix_(used, used)], covariance[used, channel])
        deviation = np.sqrt(covariance[channel, channel] - slopes @ covariance[used, channel])
        expected = (offsets[row, channel] - slopes @ offsets[row, used]) / deviation
        assert residuals[row, channel] == pytest.approx(expected, abs=0.05)


def test_single_readings_score_and_invalidate_the_cache_as_the_batch_path_does():
    history = np.concatenate([generate_gaussian([0, 0, 0], 10_000), generate_gaussian([20, 5, 0], 10_000)])
    single, batched = build_sketch(history), build_sketch(history)
    readings = generate_gaussian([20, 5, 0], 120, seed=1)
    readings[30, 1], readings[50, 0], readings[70, 2] = np.nan, np.inf, 1e300
    readings[90:, 0] += 2.5
    for reading in readings:
        expected = batched.novelty([reading, reading])[0]
        assert single.novelty(reading) == pytest.approx([expected], rel=1e-3)
        single.update(reading)
        batched.update(reading)


@pytest.mark.parametrize(
    "convert", [list, tuple, np.array, lambda values: dict(zip("ab", values, strict=True))]
)
def test_one_reading_scores_alike_in_every_container(convert):
    sketch = Sketch(["a", "b"])
    sketch.update(generate_gaussian([0, 5], 2000))
    for values in [0.5, 4.0], [9.0, 5.0], [None, 20.0], ["1.5", 5]:
        expected = sketch.novelty([values, values])[0]
        assert sketch.novelty(convert(values)) == pytest.approx([expected], rel=1e-3)
    with pytest.raises(ValueError, match="a value for each channel"):
        sketch.novelty([1.0, 2.0, 3.0])


def test_lasting_shift_to_a_rare_level_of_a_quantized_channel_is_novel():
    random = np.random.default_rng(0)
    levels = random.choice([31.0, 32.0, 33.0], 600, p=[0.04, 0.86, 0.1])
    values = np.column_stack([levels, random.normal(size=600)])
    sketch = build_sketch(values[:400])
    assert compute_novel_fraction(sketch, values[400:]) < 0.02
    values[400:, 0] = 31
    assert compute_novel_fraction(sketch, values[400:]) > 0.9
