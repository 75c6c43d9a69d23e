import numpy as np

from summaries.core.microclusters import MicroClusters
from summaries.modes.description import describe_modes


def describe_centres(channels, centres, noise=1.0):
    centres = np.array(centres, float)
    values = np.concatenate([centres - noise, centres + noise])
    rows = MicroClusters.from_readings(channels, values)
    return describe_modes(rows.sum_by(np.tile(np.arange(len(centres)), 2)))


def test_channel_that_is_equal_in_all_modes_is_omitted():
    assert describe_centres(["current", "volts"], [[0, 230], [20, 230.5]]) == ["current low", "current high"]


def test_intermediate_modes_get_distinct_level_words():
    words = ["low", "fairly low", "medium", "fairly high", "high"]
    assert describe_centres(["a"], [[0], [20], [50], [80], [100]]) == [f"a {word}" for word in words]


def test_channel_that_separates_two_similar_modes_is_included():
    lines = describe_centres(["a", "b", "door"], [[0, 0, 0], [100, 100, 0], [100, 100, 10]])
    assert "door low" in lines[1]
    assert "door high" in lines[2]


def test_description_is_invariant_to_units():
    centres = np.array([[0, 30, 5], [40, 0, 5], [40, 30, 50]])
    units = np.array([1e-6, 1e5, 1])
    assert describe_centres(list("abc"), centres * units + 7, units) == describe_centres(list("abc"), centres)


def test_noiseless_and_missing_channels_are_handled():
    assert describe_centres(["relay", "gone"], [[0, np.nan], [1, 4]], noise=0) == ["relay low", "relay high"]


def test_description_has_at_most_three_channels():
    lines = describe_centres([f"c{n}" for n in range(30)], 50 * np.eye(30))
    assert max(line.count(",") for line in lines) <= 2
    assert all(f"c{n} high" in line for n, line in enumerate(lines))


def test_single_mode_has_a_fixed_description_and_an_empty_table_has_none():
    assert describe_centres(["a"], [[3]]) == ["the only mode"]
    assert describe_modes(MicroClusters.create_empty(["a"])) == []


def test_overlapping_modes_use_the_best_channel_or_a_fixed_description():
    assert describe_centres(["a", "b"], [[0, 0], [0.1, 1.2]]) == ["b low", "b high"]
    assert describe_centres(["a"], [[0], [0.1]]) == [
        f"overlaps the other modes in every channel ({number} of 2)" for number in (1, 2)
    ]


def test_channel_that_best_separates_the_nearest_mode_is_included():
    centres = [[0, 0, 20], [40, 40, 0], [44, 44, 20], [80, 80, 21]]
    assert "vibration high" in describe_centres(["flow", "bearing", "vibration"], centres)[2]
