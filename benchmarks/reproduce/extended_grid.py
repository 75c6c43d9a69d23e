"""Density peaks on non-convex shapes, which the patent claims to find but does not measure."""

import numpy as np

from benchmarks.reproduce import scores, synthetic
from benchmarks.reproduce.harness import Harness, draw_clusters, make_channel_names, print_table
from edgesketch import Sketch
from edgesketch.methods import Peaks
from summaries.core.microclusters import Floats

PUBLIC_SHAPES = ("jain", "spiral", "chainlink", "target", "compound", "t4_8k", "t7_10k", "t8_8k")
# The data is scaled to [0, 1]. The best cutoff is selected with the labels, so its score is an upper bound.
CUTOFFS = (0.015, 0.02, 0.03, 0.045, 0.07, 0.1)


def run_experiments(harness: Harness) -> None:
    generated = {
        "two arcs": synthetic.make_arcs(6_000),
        "three spirals": synthetic.make_spirals(6_000),
        "four shapes": synthetic.make_four_shapes(20_000, noise=1_000),
    }
    public = {name: dataset for name in PUBLIC_SHAPES if (dataset := harness.load_dataset(f"shapes/{name}"))}
    # The public sets number their clusters from 1, and their noise 0.
    datasets = generated | {name: (points, true_labels - 1) for name, (points, true_labels) in public.items()}
    rows = []
    for name, (points, true_labels) in datasets.items():
        methods = [Peaks(), Peaks(merge_dense_cells=True), *(Peaks(cutoff=x, scales=1) for x in CUTOFFS)]
        aris = [
            scores.compute_ari(true_labels, fit_sketch(method, points).predict(points)) for method in methods
        ]
        baseline = scores.compute_ari(
            true_labels, harness.run_clustream(points, points, true_labels.max() + 1)
        )
        rows.append([name, *aris[:2], max(aris[2:]), baseline])
    rows.append(["mean", *np.mean([row[1:] for row in rows], axis=0).tolist()])
    print_table(
        "Extended grid, ARI",
        ["Set", "Defaults", "With merge_dense_cells", "Best cutoff", "CluStream, true k"],
        rows,
    )

    with harness.open_figure("extended_grid", len(generated), row_count=2) as subplots:
        for column, (name, (points, _)) in enumerate(generated.items()):
            sketch = fit_sketch(Peaks(), points)
            draw_clusters(subplots[column], points, sketch.predict(points).clip(0) - 1, name)
            draw_decision_graph(subplots[len(generated) + column], sketch)


def fit_sketch(method: Peaks, points: Floats) -> Sketch:
    sketch = Sketch(make_channel_names(points), method=method)
    sketch.update(points)
    return sketch


def draw_decision_graph(axes, sketch: Sketch) -> None:
    graph = Peaks().decision_graph(sketch.table())
    for role, size in ("member", 3), ("centre", 10), ("outlier", 10):
        has_role = np.array(graph.roles) == role
        axes.scatter(graph.rho[has_role], graph.delta[has_role], s=size, label=role, linewidths=0)
    axes.set(title="decision graph", xlabel="ρ", ylabel="δ")
    axes.legend(fontsize=8)
