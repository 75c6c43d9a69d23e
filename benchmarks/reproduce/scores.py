"""The papers' quality metrics. A label of -1 is noise, which is in no cluster."""

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix, pair_confusion_matrix

from summaries.core.microclusters import Ints


def compute_purity(true_labels: Ints, labels: Ints) -> float:
    """Return the mean over clusters of the majority class's fraction."""
    counts = contingency_matrix(true_labels[labels >= 0], labels[labels >= 0])
    return float(np.mean(counts.max(axis=0) / counts.sum(axis=0)))


def compute_precision_and_recall(true_labels: Ints, labels: Ints) -> tuple[float, float]:
    """Return the pairwise precision and recall, where a positive is a pair of points in one cluster."""
    (_, false_positives), (false_negatives, true_positives) = pair_confusion_matrix(
        _convert_noise_to_singletons(true_labels), _convert_noise_to_singletons(labels)
    )
    return float(true_positives / max(true_positives + false_positives, 1)), float(
        true_positives / max(true_positives + false_negatives, 1)
    )


def compute_ari(true_labels: Ints, labels: Ints) -> float:
    """Return the adjusted Rand index over the points whose true label is not noise."""
    return float(
        adjusted_rand_score(
            true_labels[true_labels >= 0], _convert_noise_to_singletons(labels)[true_labels >= 0]
        )
    )


def _convert_noise_to_singletons(labels: Ints) -> Ints:
    return np.where(labels < 0, -1 - np.arange(len(labels)), labels)
