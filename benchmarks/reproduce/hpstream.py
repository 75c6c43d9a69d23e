"""HPStream: subspace recovery, purity on KDD Cup 99, and the classifier."""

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
from edgesketch.methods import Classifier, Projected
from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.methods.hpstream import HpStreamSummary

CHANNEL_COUNT, CLUSTER_COUNT, SUBSPACE_SIZE = 30, 4, 8
SEEDS = range(3)
HALF_LIFE_READINGS = 2_000
KDD_CLASS_COUNT = 23
# The classifier is tested on each batch of this many readings, and then learns them.
BATCH_SIZE = 100


def run_experiments(harness: Harness) -> None:
    measure_subspace_recovery(harness)
    if kdd := harness.load_dataset("streams/kdd99"):
        measure_kdd_purity(harness, *kdd)
        measure_kdd_accuracy(harness, *kdd)


def create_published_method(clusters: int, dimensions: int) -> Projected:
    return Projected(clusters=clusters, dimensions=dimensions, spread_factor=2, join_overlapping=False)


def predict_labels(method: Projected, summary: HpStreamSummary, points: Floats) -> Ints:
    readings = MicroClusters.from_readings(make_channel_names(points), points)
    return method.cluster_summary(summary)[
        method.build_projection(summary.table()).find_nearest_clusters(readings)[0]
    ]


def measure_subspace_recovery(harness: Harness) -> None:
    methods = {
        "published, k = 4, l = 8": create_published_method(CLUSTER_COUNT, SUBSPACE_SIZE),
        "published, k = 8, l = 8": create_published_method(2 * CLUSTER_COUNT, SUBSPACE_SIZE),
        "defaults": Projected(),
    }
    results = {name: [] for name in methods}
    baseline = []
    for seed in SEEDS:
        points, true_labels, true_subspaces = synthetic.make_subspace_clusters(
            seed, 20_000, CHANNEL_COUNT, CLUSTER_COUNT, SUBSPACE_SIZE
        )
        recent, true_labels = points[-HORIZON:], true_labels[-HORIZON:]
        baseline.append(scores.compute_ari(true_labels, harness.run_clustream(points, recent, CLUSTER_COUNT)))
        for name, method in methods.items():
            summary = method.create_summary(make_channel_names(points), MEMORY_BYTES, HALF_LIFE_READINGS)
            insert_readings(summary, points, np.arange(len(points), dtype=float))
            labels, defining = (
                predict_labels(method, summary, recent),
                method.find_defining_channels(summary, method.cluster_summary(summary)),
            )
            # Match each true cluster to the predicted cluster that has most of its points.
            matched = [
                np.bincount(labels[(true_labels == label) & (labels >= 0)]).argmax()
                for label in range(CLUSTER_COUNT)
            ]
            predicted = [{int(channel[1:]) for channel in defining[label]} for label in matched]
            results[name].append((scores.compute_ari(true_labels, labels), predicted, true_subspaces))
    rows = [build_subspace_row(name, runs) for name, runs in results.items()]
    header = ["Method", "ARI", "True channels found", "False positives"]
    print_table(
        f"HPStream, {CLUSTER_COUNT} clusters in {SUBSPACE_SIZE} of {CHANNEL_COUNT} channels",
        header,
        [*rows, ["CluStream, k = 4", float(np.mean(baseline)), "", ""]],
    )
    with harness.open_figure("hpstream_subspaces", 1) as (axes,):
        _, predicted, true_subspaces = results["defaults"][0]
        for subspaces, style in (
            (true_subspaces, {"marker": "s", "color": "lightgrey", "label": "planted"}),
            (predicted, {"marker": ".", "label": "found"}),
        ):
            axes.scatter(
                *zip(
                    *((axis, row) for row, subspace in enumerate(subspaces) for axis in subspace), strict=True
                ),
                **style,
            )
        axes.set(
            title="Each cluster's channels",
            xlabel="channel",
            ylabel="cluster",
            yticks=range(CLUSTER_COUNT),
            ylim=(-0.5, CLUSTER_COUNT),
        )
        axes.legend(fontsize=8, ncols=2)


def build_subspace_row(name: str, runs: list[tuple[float, list[set[int]], list[set[int]]]]) -> list[object]:
    pairs = [
        pair for _, predicted, true_subspaces in runs for pair in zip(predicted, true_subspaces, strict=True)
    ]
    correct, incorrect = sum(len(a & b) for a, b in pairs), sum(len(a - b) for a, b in pairs)
    return [
        name,
        float(np.mean([ari for ari, _, _ in runs])),
        f"{correct} of {SUBSPACE_SIZE * len(pairs)}",
        incorrect,
    ]


def measure_kdd_purity(harness: Harness, points: Floats, true_labels: Ints) -> None:
    ends = find_mixed_horizons(true_labels)
    methods = {"published, l = 20": create_published_method(KDD_CLASS_COUNT, 20), "defaults": Projected()}
    labels = {
        "CluStream, k = 23": [
            harness.run_clustream(points[:end], points[end - HORIZON : end], KDD_CLASS_COUNT) for end in ends
        ]
    }
    for name, method in methods.items():
        summary, labels[name] = (
            method.create_summary(make_channel_names(points), MEMORY_BYTES, HALF_LIFE_READINGS),
            [],
        )
        for start, end in zip([0, *ends], ends, strict=False):
            insert_readings(summary, points[start:end], np.arange(start, end, 1.0))
            labels[name].append(predict_labels(method, summary, points[end - HORIZON : end]))
    horizon_labels = [true_labels[end - HORIZON : end] for end in ends]
    purities = {
        name: list(map(scores.compute_purity, horizon_labels, predicted, strict=True))
        for name, predicted in labels.items()
    }
    rows = [
        [
            name,
            *purities[name],
            float(np.mean(list(map(scores.compute_ari, horizon_labels, labels[name], strict=True)))),
        ]
        for name in labels
    ]
    rows.append(["one cluster", *(scores.compute_purity(true, 0 * true) for true in horizon_labels), 0.0])
    print_table("HPStream, purity on KDD Cup 99", ["Method", *(f"{end:,}" for end in ends), "Mean ARI"], rows)
    with harness.open_figure("hpstream_kdd", 1) as (axes,):
        draw_lines(
            axes,
            [end // 1000 for end in ends],
            purities,
            title="KDD Cup 99",
            xlabel="thousand readings",
            ylabel="purity",
        )


def measure_kdd_accuracy(harness: Harness, points: Floats, true_labels: Ints) -> None:
    channels, starts = make_channel_names(points), range(BATCH_SIZE, len(points), BATCH_SIZE)
    predictions = {
        "the majority class so far": np.repeat(
            [np.bincount(true_labels[:start]).argmax() for start in starts], BATCH_SIZE
        ),
        "the last label learned": np.repeat(true_labels[BATCH_SIZE - 1 : -1 : BATCH_SIZE], BATCH_SIZE),
        "the previous reading's label": true_labels[BATCH_SIZE - 1 : -1],
    }
    for name, method in {
        "classifier, defaults": None,
        "classifier, published, l = 20": create_published_method(8, 20),
    }.items():
        classifier, predicted = Classifier(channels, method), []
        for start in starts:
            classifier.learn(
                channels,
                points[start - BATCH_SIZE : start],
                true_labels[start - BATCH_SIZE : start].astype(str).tolist(),
            )
            predicted += classifier.classify(channels, points[start : start + BATCH_SIZE])
        predictions[name] = np.array(predicted, int)
    test_labels = true_labels[BATCH_SIZE:]
    correct = {name: predicted[: len(test_labels)] == test_labels for name, predicted in predictions.items()}
    is_class_change = test_labels != true_labels[BATCH_SIZE - 1 : -1]
    rows = [[name, float(x.mean()), float(x[is_class_change].mean())] for name, x in correct.items()]
    print_table(
        "HPStream, accuracy on KDD Cup 99",
        ["Predictor", "Accuracy", f"At the {is_class_change.sum()} changes of class"],
        rows,
    )
    with harness.open_figure("hpstream_classifier", 1) as (axes,):
        axes.barh(list(correct), [row[1] for row in rows])
        axes.set(xlabel="accuracy on KDD Cup 99")
        axes.tick_params(labelsize=7)
