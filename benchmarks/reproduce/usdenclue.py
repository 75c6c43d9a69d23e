"""USDENCLUE: KDD Cup 99 and a synthetic stream, and sweeps of uncertainty, noise and evolution."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.reproduce import scores, synthetic
from benchmarks.reproduce.harness import (
    HORIZON,
    MEMORY_BYTES,
    Harness,
    draw_lines,
    find_mixed_horizons,
    insert_readings,
    make_channel_names,
    print_table,
)
from edgesketch.methods import Denclue, from_instances
from summaries.core.microclusters import Floats, Ints

WINDOW = 10_000
PUBLISHED = Denclue(sigma=0.3, threshold=5, reach=2, step=0.1, epsilon=0.1, window=WINDOW, scales=1)
INSTANCE_COUNT = 10
DEFAULTS = {"uncertainty": 0.2, "noise": 0.02, "evolution": 0.2}
SWEEPS = {"uncertainty": (0.1, 0.3, 0.5), "noise": (0.01, 0.05, 0.1), "evolution": (0.1, 0.3, 0.5)}
ENDS = range(50_000, 250_001, 50_000)
# A sweep is scored just after the clusters have changed.
SWEEP_END = 3 * WINDOW + HORIZON
COLUMNS = ["Precision", "Recall", "CluStream's precision", "CluStream's recall"]


def run_experiments(harness: Harness) -> None:
    streams = {
        "synthetic": synthetic.make_evolving_stream(
            ENDS[-1], WINDOW, DEFAULTS["evolution"], DEFAULTS["noise"]
        )
    }
    if kdd := harness.load_dataset("streams/kdd99"):
        streams["KDD Cup 99"] = kdd
    with harness.open_figure("usdenclue_streams", len(streams)) as subplots:
        for axes, (name, stream) in zip(subplots, streams.items(), strict=True):
            ends = ENDS if name == "synthetic" else find_mixed_horizons(stream[1])
            rows = list(compare_with_clustream(harness, *stream, DEFAULTS["uncertainty"], ends))
            report_scores(axes, name, "thousand tuples", [end // 1000 for end in ends], rows)
    with harness.open_figure("usdenclue_sweeps", len(SWEEPS)) as subplots:
        for axes, (name, values) in zip(subplots, SWEEPS.items(), strict=True):
            rows = [measure_sweep_point(harness, **DEFAULTS | {name: value}) for value in values]
            report_scores(axes, f"sweep of {name}", name, [f"{value:g}" for value in values], rows)


def measure_sweep_point(harness: Harness, uncertainty: float, noise: float, evolution: float) -> list[float]:
    return next(
        compare_with_clustream(
            harness,
            *synthetic.make_evolving_stream(SWEEP_END, WINDOW, evolution, noise),
            uncertainty,
            [SWEEP_END],
        )
    )


def compare_with_clustream(
    harness: Harness, points: Floats, true_labels: Ints, degree: float, ends: Sequence[int]
) -> Iterator[list[float]]:
    """Yield the precision and recall at each of `ends`, then those of CluStream with the true k."""
    means, variances = add_uncertainty(points, degree)
    summary, start = PUBLISHED.create_summary(make_channel_names(points), MEMORY_BYTES, None), 0
    for end in ends:
        insert_readings(summary, means[start:end], np.arange(start, end, 1.0), variances[start:end])
        start, recent = end, slice(end - HORIZON, end)
        # A tuple is in the cluster of its attractor, if that is above ξ.
        scaled_means = (means[recent] - summary.kernel.scaler.origin) / summary.kernel.scaler.scales
        _, density, row = summary.kernel.build_field(summary.table()).find_attractors(
            scaled_means, np.ones(HORIZON)
        )
        labels = np.where(density > PUBLISHED.threshold, PUBLISHED.cluster_summary(summary)[row], -1)
        baseline = harness.run_clustream(means[:end], means[recent], len(set(true_labels[recent]) - {-1}))
        yield [
            *scores.compute_precision_and_recall(true_labels[recent], labels),
            *scores.compute_precision_and_recall(true_labels[recent], baseline),
        ]


def add_uncertainty(points: Floats, max_degree: float) -> tuple[Floats, Floats]:
    """Return the means and variances of ten instances a point, with UD uniform in [0, `max_degree`]."""
    rng, chunks = np.random.default_rng(1), []
    for chunk in np.array_split(points, len(points) // 1000):
        index = -2 * PUBLISHED.sigma**2 * np.log1p(-rng.uniform(0, max_degree, (len(chunk), 1, 1)))
        offsets = rng.standard_normal((len(chunk), INSTANCE_COUNT, chunk.shape[1]))
        chunks.append(from_instances(chunk[:, None] + offsets * np.sqrt(index / chunk.shape[1])))
    means, variances = map(np.concatenate, zip(*chunks, strict=True))
    return means, variances


def report_scores(axes, title: str, x_label: str, x: Sequence[object], rows: list[list[float]]) -> None:
    print_table(
        f"USDENCLUE, {title}",
        [x_label.capitalize(), *COLUMNS],
        [[a, *row] for a, row in zip(x, rows, strict=True)],
    )
    draw_lines(axes, x, dict(zip(COLUMNS, zip(*rows, strict=True), strict=True)), title=title, xlabel=x_label)
