import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from edgesketch import Sketch
from edgesketch.methods import Peaks
from summaries.core.microclusters import MicroClusters
from summaries.methods.density_peaks import CELL_KINDS, find_peaks
from summaries.methods.pyramid import PyramidalTimeFrame
from tests.summaries.methods.reference.density_peaks import ReferenceExtendedGrid
from tests.summaries.methods.streams import is_same_partition, make_blobs


@pytest.mark.parametrize(
    ("seed", "channel_count", "cutoff"), [(0, 2, 0.03), (1, 2, 0.02), (2, 3, 0.05), (3, 4, 0.06)]
)
def test_matches_reference(seed, channel_count, cutoff):
    points, _ = make_blobs(seed, 250, channel_count, spread=0.04, noise=0.1)
    weights = np.random.default_rng(seed).uniform(1, 20, len(points))
    peaks = find_peaks(points, weights, cutoff, 4 * cutoff, merge_dense=True)
    reference = ReferenceExtendedGrid(points, weights, cutoff, 4 * cutoff)

    np.testing.assert_allclose(peaks.rho, [reference.rho[point] for point in reference.point_indexes])
    np.testing.assert_allclose(peaks.delta, reference.delta)
    assert [CELL_KINDS[kind] for kind in peaks.cell_kind] == [
        reference.classify_cell(cell) for cell in reference.point_cells
    ]
    assert set(peaks.cell_kind) == {0, 1, 2}
    is_clustered = peaks.label >= 0
    assert is_clustered.mean() > 0.7
    assert is_same_partition(
        peaks.label[is_clustered], reference.cluster_points(valley_ratio=0.5)[is_clustered]
    )


def test_rho_includes_external_points_only_within_extended_cell():
    # The cell is [-2, 2). Its centre is at 1.5, so its extension ends at 5. Its centroid is at 1.
    points, weights = np.array([[-2.0], [1.5], [2.5], [5.5]]), np.array([1.0, 6.0, 2.0, 2.0])
    peaks = find_peaks(points, weights, cutoff=1.1, side=4, merge_dense=True)
    assert peaks.rho[1] == pytest.approx(6 + 2 * np.exp(-1.5 / 4))
    assert find_peaks(points[1:], weights[1:], cutoff=1.1, side=4, merge_dense=True).rho[0] == 6


@pytest.mark.parametrize(("merge_dense_cells", "mode_count"), [(True, 1), (False, 3)])
def test_merge_dense_cells_merges_modes_in_adjacent_cells(merge_dense_cells, mode_count):
    sketch = Sketch(["x"], method=Peaks(side=4, scales=1, merge_dense_cells=merge_dense_cells))
    sketch.update(np.random.default_rng(0).normal([0.0, 4.0, 8.0] * 1000 + [40.0], 0.05)[:, None])
    assert len(sketch.modes()) == mode_count


def test_finds_two_interleaved_arcs():
    rng = np.random.default_rng(0)
    angles, labels = rng.uniform(0, np.pi, 6000), rng.integers(2, size=6000)
    arcs = np.c_[np.cos(angles) + labels, np.sin(angles) * (1 - 2 * labels) + 0.4 * labels]
    sketch = Sketch(["x", "y"], method="peaks")
    sketch.update(points := arcs + rng.normal(0, 0.05, arcs.shape))
    assert adjusted_rand_score(labels, sketch.predict(points)) > 0.98


@pytest.mark.parametrize(("edge_cutoffs", "weight", "cluster_count"), [(1, 1, 2), (1.8, 1, 1), (1.8, 100, 2)])
def test_long_edges_cross_only_insignificant_gaps(edge_cutoffs, weight, cluster_count):
    line = np.r_[np.arange(0, 10, 0.3), np.arange(11.6, 20, 0.3)][:, None]
    peaks = find_peaks(
        line, np.full(len(line), float(weight)), 1, 4, merge_dense=False, edge_cutoffs=edge_cutoffs
    )
    assert len(set(peaks.label)) == cluster_count


def test_decision_graph_identifies_peaks_and_outliers():
    points, _ = make_blobs(0, 600, noise=0)
    table = MicroClusters.from_readings("xy", np.r_[points, [[3.0, 3.0]]])
    graph = Peaks(cutoff=0.03, scales=1).decision_graph(table)
    top = np.argsort(-graph.rho * graph.delta)[:3]
    assert sorted(graph.labels[top]) == [0, 1, 2]
    assert [graph.roles[row] for row in top] == ["centre"] * 3
    assert (graph.roles[-1], graph.cell_kinds[-1], graph.labels[-1]) == ("outlier", "sparse", -1)


def test_weight_decays_to_residual_weight_after_lifetime():
    sketch = Sketch(["x"], method=Peaks(lifetime_s=600, residual_weight=0.05))
    sketch.update([[0.0], [100.0]], times=[0, 600])
    assert sorted(sketch.table().weight) == pytest.approx([0.05, 1])


def test_snapshot_time_error_is_bounded_by_age():
    pyramid = PyramidalTimeFrame(2**20)
    for time_s in range(5000):
        pyramid.store_snapshot(time_s, MicroClusters.from_readings(["t"], np.array([[float(time_s)]])))
    assert len(pyramid.snapshots) <= 32
    for age_s in (0, 3, 30, 300, 3000, 4999):
        assert age_s <= 4999 - pyramid.at(4999 - age_s).mean.item() <= 2 * age_s
    assert pyramid.at(-1) is None


def test_history_round_trips_through_serialization():
    rng = np.random.default_rng(0)
    sketch = Sketch(["x"], method="peaks")
    for level in (0, 50):
        sketch.update(rng.normal(level, 1, (1000, 1)))
        sketch.modes()
    history = Sketch.from_bytes(sketch.to_bytes()).summary.history
    assert [len(history.at(time_s)) for time_s in (1500, 2000)] == [1, 2]
