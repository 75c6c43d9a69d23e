"""PDStream: Table 1, the shapes, CoverType, pruning, and an emerging cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.reproduce import scores, synthetic
from benchmarks.reproduce.harness import (
    MEMORY_BYTES,
    Harness,
    draw_clusters,
    draw_lines,
    insert_readings,
    make_channel_names,
    print_table,
)
from edgesketch.methods import Connected
from summaries.core.microclusters import Floats, Ints
from summaries.methods.pdstream import PdStreamSummary

NEVER_S = 1e12
TABLE_1 = np.array(
    [
        *[(0.29, 0.37), (0.21, 0.59), (0.99, 0.67), (0.30, 0.47), (0.90, 0.73)],
        *[(0.78, 0.90), (0.36, 0.54), (0.97, 0.10), (0.82, 0.94), (0.22, 0.30)],
        *[(0.93, 0.81), (0.24, 0.43), (0.70, 0.84), (0.33, 0.23), (0.61, 0.95)],
    ]
)
# Speed, horizon, and at each time the purity that a reference implementation of the paper gives.
COVERTYPE_RUNS = (
    (200, 1, {160: 0.925, 320: 0.899, 640: 0.776, 1280: 0.838, 2560: 0.862}),
    (100, 10, {200: 0.909, 400: 0.961, 800: 0.929, 1600: 0.821, 3200: 0.802}),
)
COVER_TYPE_COUNT = 7


def run_experiments(harness: Harness) -> None:
    reproduce_table_1(harness)
    measure_shapes(harness)
    if covertype := harness.load_dataset("streams/covertype"):
        measure_covertype_purity(harness, *covertype)
        speed, _, times = COVERTYPE_RUNS[1]
        measure_pruning(
            harness, "CoverType", create_covertype_method(covertype[0]), covertype[0], speed, list(times)
        )
    measure_emerging_cluster(harness)


def create_published_method(points: Floats, **parameters: float) -> Connected:
    return Connected(
        ranges=dict.fromkeys(make_channel_names(points), (0, 1)), spare_growing=False, **parameters
    )


def iterate_summaries(
    method: Connected, points: Floats, speed: int, times: Sequence[int]
) -> Iterator[PdStreamSummary]:
    """Yield the summary after each of the time units `times`, which are numbered from 0."""
    summary, start = method.create_summary(make_channel_names(points), MEMORY_BYTES, None), 0
    for time in times:
        end = (time + 1) * speed
        insert_readings(summary, points[start:end], np.arange(start, end) // speed * 1.0)
        start = end
        yield summary


def predict_labels(method: Connected, summary: PdStreamSummary, points: Floats) -> Ints:
    clusters = dict(
        zip(map(tuple, summary.tree.compute_paths().tolist()), method.cluster_summary(summary), strict=True)
    )
    return np.array(
        [clusters.get(tuple(path), -1) for path in summary.tree.grid.compute_paths(points).tolist()]
    )


def reproduce_table_1(harness: Harness) -> None:
    (summary,) = iterate_summaries(
        create_published_method(TABLE_1, intervals=5, decay=1, beta=0.1), TABLE_1, 1, [14]
    )
    cells = sorted(
        zip(
            map(tuple, summary.tree.compute_paths().tolist()), summary.table().weight.astype(int), strict=True
        )
    )
    first = tuple(summary.tree.grid.compute_paths(TABLE_1[0]).astype(int).tolist())
    print_table(f"PDStream, Table 1: (0.29, 0.37) lies in cell {first}", ["Cell", "Points"], cells)
    with harness.open_figure("pdstream_table_1", 2) as (grid, branches):
        grid.scatter(*TABLE_1.T)
        grid.set(title="The points on the grid", xlim=(0, 1), ylim=(0, 1))
        grid.grid()
        for leaf, ((a, b), _) in enumerate(cells):
            parent_x = np.mean([index for index, (path, _) in enumerate(cells) if path[0] == a])
            branches.plot(
                [(len(cells) - 1) / 2, parent_x, leaf], [2, 1, 0], "o-", color="lightgrey", markersize=18
            )
            branches.text(parent_x, 1, a, ha="center", va="center")
            branches.text(leaf, 0, b, ha="center", va="center")
        branches.set(title="Their dimension tree", ylim=(-0.3, 2.3))
        branches.axis("off")


def measure_shapes(harness: Harness) -> None:
    """Cluster the four shapes at two sizes, since the paper does not specify their area."""
    rows = []
    with harness.open_figure("pdstream_shapes", 4, row_count=2) as subplots:
        for size in (0.6, 1.0):
            points, true_labels = synthetic.make_four_shapes(100_000, noise=5_000, size=size)
            recent, true_labels = points[-10_000:], true_labels[-10_000:]
            methods = {
                "published": create_shapes_method(points),
                "never pruned": replace(create_shapes_method(points), period_s=NEVER_S),
                "sparing growing cells": replace(create_shapes_method(points), spare_growing=True),
            }
            predictions = {
                name: predict_labels(x, *iterate_summaries(x, points, 1000, [99]), recent)
                for name, x in methods.items()
            }
            predictions["CluStream, k = 4"] = harness.run_clustream(points, recent, 4)
            for name, labels in predictions.items():
                draw_clusters(subplots[len(rows)], recent, labels, name)
                coverage = float(np.mean(labels[true_labels >= 0] >= 0))
                rows.append(
                    [
                        f"{size:g}",
                        name,
                        len(set(labels) - {-1}),
                        coverage,
                        scores.compute_ari(true_labels, labels),
                    ]
                )
    print_table("PDStream, four shapes at t = 99", ["Size", "Method", "Clusters", "Coverage", "ARI"], rows)
    points, _ = synthetic.make_four_shapes(100_000, noise=5_000, size=0.6)
    measure_pruning(harness, "shapes", create_shapes_method(points), points, 1000, range(10, 100, 20))


def create_shapes_method(points: Floats) -> Connected:
    return create_published_method(points, intervals=100, decay=0.98, beta=2, period_s=10)


def create_covertype_method(points: Floats) -> Connected:
    return create_published_method(points, intervals=4, decay=0.9, beta=10_000, period_s=100)


def measure_covertype_purity(harness: Harness, points: Floats, true_labels: Ints) -> None:
    method, rows = create_covertype_method(points), []
    with harness.open_figure("pdstream_covertype", len(COVERTYPE_RUNS)) as subplots:
        for axes, (speed, horizon, reference_purities) in zip(subplots, COVERTYPE_RUNS, strict=True):
            for time, summary in zip(
                reference_purities, iterate_summaries(method, points, speed, reference_purities), strict=True
            ):
                recent = slice((time + 1 - horizon) * speed, (time + 1) * speed)
                predicted = predict_labels(method, summary, points[recent])
                baseline = harness.run_clustream(points[: recent.stop], points[recent], COVER_TYPE_COUNT)
                purities = [
                    scores.compute_purity(true_labels[recent], labels) for labels in (predicted, baseline)
                ]
                aris = [scores.compute_ari(true_labels[recent], labels) for labels in (predicted, baseline)]
                rows.append(
                    [
                        speed,
                        horizon,
                        time,
                        reference_purities[time],
                        *purities,
                        float(np.mean(predicted >= 0)),
                        *aris,
                    ]
                )
            lines = {"PDStream": [row[4] for row in rows[-5:]], "CluStream": [row[5] for row in rows[-5:]]}
            draw_lines(
                axes,
                reference_purities,
                lines,
                title=f"CoverType, speed {speed}, h = {horizon}",
                xlabel="time",
                ylabel="purity",
            )
    header = ["Speed", "h", "Time", "Reference", "Purity", "CluStream", "Coverage", "ARI", "CluStream's ARI"]
    print_table("PDStream, purity on CoverType", header, rows)
    max_difference = max(abs(row[4] - row[3]) for row in rows)
    print(f"\nLargest difference from the reference: {max_difference:.3f} (allowed: 0.03).")
    print(f"Purer than CluStream at {sum(row[4] > row[5] for row in rows)} of {len(rows)} times.")


def measure_pruning(
    harness: Harness, name: str, method: Connected, points: Floats, speed: int, times: Sequence[int]
) -> None:
    """Print the cell counts at `times`, and the effect of pruning on the last time unit's points."""
    unpruned, rows = replace(method, period_s=NEVER_S), []
    runs = zip(
        times,
        iterate_summaries(method, points, speed, times),
        iterate_summaries(unpruned, points, speed, times),
        strict=True,
    )
    for time, summary, unpruned_summary in runs:
        cell_count, recent = len(summary.tree), points[time * speed : (time + 1) * speed]
        summary.prune_sparse_cells()
        agreement = np.mean(
            (predict_labels(method, summary, recent) >= 0)
            == (predict_labels(unpruned, unpruned_summary, recent) >= 0)
        )
        # An unpruned tree also drops fully decayed cells, so count the occupied cells from the points.
        occupied = np.unique(summary.tree.grid.compute_paths(points[: (time + 1) * speed]), axis=0)
        rows.append([time, len(occupied), cell_count, len(summary.tree), float(agreement)])
    header = ["Time", "Never pruned", "Before pruning", "After pruning", "Points dense in both or neither"]
    print_table(f"PDStream, cells on {name}", header, rows)
    with harness.open_figure(f"pdstream_pruning_{name.lower()}", 1) as (axes,):
        lines = {header[column]: [row[column] for row in rows] for column in (1, 2, 3)}
        draw_lines(axes, times, lines, title=f"Cells on {name}", xlabel="time", yscale="log")


def measure_emerging_cluster(harness: Harness) -> None:
    """Measure the detection delay for nine cells that receive three times the dense rate from t = 155."""
    rng, speed, start, end = np.random.default_rng(0), 1000, 155, 400
    points = rng.normal(0.3, 0.03, (end * speed, 2))
    uniform = rng.random(len(points))
    points[uniform < 0.05] = rng.random((np.count_nonzero(uniform < 0.05), 2))
    is_new = (uniform > 1 - 9 * 3 * 2 / 50**2) & (np.arange(len(points)) >= start * speed)
    points[is_new] = rng.uniform(0.7, 0.76, (np.count_nonzero(is_new), 2))
    paper = create_published_method(points, intervals=50, decay=0.98, beta=2, period_s=10)
    methods = {
        "never pruned": replace(paper, period_s=NEVER_S),
        "published, period 10": paper,
        "published, period 100": replace(paper, period_s=100),
        "sparing, period 10": replace(paper, spare_growing=True),
        "adapting period": replace(paper, period_s=None),
        "sparing and adapting": replace(paper, period_s=None, spare_growing=True),
    }
    rows = []
    with harness.open_figure("pdstream_emerging", 2) as (detection, size):
        for name, method in methods.items():
            summaries = iterate_summaries(method, points, speed, range(end))
            trace = np.array(
                [
                    (np.mean(predict_labels(method, t, points[is_new][:200]) >= 0), len(t.tree))
                    for t in summaries
                ]
            )
            detection_times = np.flatnonzero(trace[:, 0] > 0.5)
            rows.append(
                [
                    name,
                    detection_times[0] - start if len(detection_times) else "never",
                    round(trace[:, 1].mean()),
                    int(trace[:, 1].max()),
                ]
            )
            detection.plot(trace[:, 0], label=name, linewidth=1)
            size.plot(trace[:, 1], linewidth=1)
        detection.set(title="Share of the new cluster found", xlabel="time", xlim=(start - 10, end))
        detection.legend(fontsize=7, loc="center right")
        size.set(title="Cells in the tree", xlabel="time")
    print_table(
        "PDStream, an emerging cluster", ["Pruning", "Detection delay", "Mean cells", "Max cells"], rows
    )
