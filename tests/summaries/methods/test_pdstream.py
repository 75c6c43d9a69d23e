import numpy as np
import pytest

from edgesketch import Sketch
from summaries.methods.pdstream import Connected, cluster_dense_cells
from tests.summaries.methods.reference.pdstream import ReferencePdStream
from tests.summaries.methods.streams import LARGE_MEMORY_BYTES, insert_readings, make_blobs
from tests.summaries.readings import make_channel_names


def make_unit_ranges(channel_count):
    return dict.fromkeys(make_channel_names(channel_count), (0, 1))


def create_method_and_summary(channel_count=2, **parameters):
    method = Connected(ranges=make_unit_ranges(channel_count), **parameters)
    return method, method.create_summary(make_channel_names(channel_count), LARGE_MEMORY_BYTES, None)


def index_by_path(summary, values):
    return dict(zip(map(tuple, summary.tree.compute_paths().tolist()), values, strict=True))


@pytest.mark.parametrize("batch_size", [1, 37, 5000])
@pytest.mark.parametrize(
    ("seed", "channel_count", "intervals", "beta"), [(0, 2, 16, 2), (1, 3, 8, 6), (2, 5, 4, 30)]
)
def test_matches_reference_at_any_batch_size(seed, channel_count, intervals, beta, batch_size):
    speed, time_unit_count = 40, 27
    points, _ = make_blobs(seed, speed * time_unit_count, channel_count, spread=0.06, noise=0.2)
    reference = ReferencePdStream(channel_count, intervals, decay=0.9, beta=beta, speed=speed, period=5)
    for unit_points in np.split(points, time_unit_count):
        reference.advance_time(unit_points)
    method, summary = create_method_and_summary(
        channel_count, intervals=intervals, decay=0.9, beta=beta, period_s=5, spare_growing=False
    )
    insert_readings(summary, points, np.arange(len(points)) // speed * 1.0, batch_size)

    assert summary.threshold == pytest.approx(reference.compute_threshold())
    assert index_by_path(summary, summary.table().weight) == pytest.approx(reference.collect_cells())
    labels = index_by_path(summary, method.cluster_summary(summary))
    assert {path: label for path, label in labels.items() if label >= 0} == reference.find_clusters() != {}


def test_published_example_point_maps_to_cell_2_2():
    _, summary = create_method_and_summary(intervals=5)
    assert insert_readings(summary, np.array([[0.29, 0.37]])).tree.compute_paths().tolist() == [[2, 2]]


def test_only_face_adjacent_dense_cells_are_connected():
    paths = np.array([[1, 1], [1, 2], [2, 3], [3, 3], [4, 3]])
    assert cluster_dense_cells(paths, np.array([5.0, 5.0, 9.0, 1.0, 6.0]), 5.0).tolist() == [2, 2, 0, -1, 1]


def make_emerging_cluster_stream():
    """Return points and times. From t = 200, a new cell receives three times the dense rate."""
    rng = np.random.default_rng(0)
    times = np.arange(40_000) // 100 * 1.0
    points = rng.normal(0.25, 0.02, (len(times), 2))
    noise = rng.random(len(times)) < 0.05
    points[noise] = rng.random((noise.sum(), 2))
    points[(rng.random(len(times)) < 0.015) & (times >= 200)] = 0.825
    return points, times


@pytest.mark.parametrize(
    ("period_s", "spare_growing", "is_detected"), [(5, False, False), (5, True, True), (None, True, True)]
)
def test_emerging_cluster_is_detected_only_with_spare_growing(period_s, spare_growing, is_detected):
    method, summary = create_method_and_summary(
        intervals=20, decay=0.99, beta=2, period_s=period_s, spare_growing=spare_growing
    )
    insert_readings(summary, *make_emerging_cluster_stream(), batch_size=100)
    assert (index_by_path(summary, method.cluster_summary(summary)).get((17, 17), -1) >= 0) == is_detected
    assert len(summary.tree) < 100


def test_adaptive_pruning_bounds_cell_count_with_many_outliers():
    points, _ = make_blobs(0, 20_000, channel_count=3, noise=0.5)
    max_cell_counts = {}
    for period_s in (5000, None):
        _, summary = create_method_and_summary(3, intervals=30, beta=40, period_s=period_s)
        sizes = [
            len(insert_readings(summary, points[t : t + 100], np.arange(t, t + 100.0)).tree)
            for t in range(0, 20_000, 100)
        ]
        max_cell_counts[period_s] = max(sizes)
    assert max_cell_counts[None] < max_cell_counts[5000] / 4


def test_adaptive_pruning_skips_small_tree():
    _, summary = create_method_and_summary(intervals=5, beta=2, decay=1)
    insert_readings(summary, make_blobs(0, 5000)[0])
    assert summary.table().weight.sum() == 5000


def test_channel_without_range_is_summarized_in_one_interval():
    points, _ = make_blobs(0, 2000, channel_count=3, noise=0)
    sketch = Sketch(make_channel_names(2), method=Connected(ranges=make_unit_ranges(2), intervals=10))
    sketch.update(points[:1000, :2])
    sketch.add_channels(["c2"])
    sketch.update(points[1000:] * [1, 1, 1000])
    assert sorted(mode.centre["c2"] for mode in sketch.modes()) == pytest.approx([167, 500, 833], abs=10)


def test_beta_and_intervals_apply_without_ranges():
    points, _ = make_blobs(0, 3000, noise=0)
    summary = insert_readings(
        Connected().create_summary(make_channel_names(2), LARGE_MEMORY_BYTES, None), points
    )
    assert set(Connected(beta=1).cluster_summary(summary)) >= {-1, 0, 1, 2}
    assert set(Connected(beta=1000).cluster_summary(summary)) == {-1}
    assert len(set(Connected(beta=1, intervals=100).cluster_summary(summary))) > 10
