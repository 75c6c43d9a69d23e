"""Unoptimized UDENCLUE and USDENCLUE, one tuple at a time. A tuple is (mean, uncertainty index, weight)."""

import itertools
import math

import numpy as np


class ReferenceUdenclue:
    def __init__(self, sigma, threshold, reach, step):
        self.sigma, self.threshold, self.reach, self.step = sigma, threshold, reach, step

    def compute_degree(self, uncertainty):
        return 1 - math.exp(-uncertainty / (2 * self.sigma**2))

    def compute_influences(self, point, uncertainty, tuples):
        results = []
        for mean, other_uncertainty, weight in tuples:
            c, distance = (
                (1 - self.compute_degree(uncertainty)) * (1 - self.compute_degree(other_uncertainty)),
                math.dist(point, mean),
            )
            is_near = distance <= self.reach * self.sigma / (1 - self.compute_degree(uncertainty))
            results.append(is_near * weight * math.sqrt(c) * math.exp(-c * distance**2 / (2 * self.sigma**2)))
        return results

    def find_attractor(self, point, uncertainty, tuples):
        influences = self.compute_influences(point, uncertainty, tuples)
        while True:
            gradient = sum((mean - point) * x for (mean, _, _), x in zip(tuples, influences, strict=True))
            if not np.any(gradient):
                return point, influences
            candidate = point + self.step * gradient / np.linalg.norm(gradient)
            new_influences = self.compute_influences(candidate, uncertainty, tuples)
            if sum(new_influences) <= sum(influences):
                return point, influences
            point, influences = candidate, new_influences

    def has_path(self, start, end, tuples):
        step_count = max(1, math.ceil(math.dist(start, end) / self.step))
        points = (start + (end - start) * step / step_count for step in range(step_count + 1))
        return all(sum(self.compute_influences(point, 0.0, tuples)) > self.threshold for point in points)

    def cluster_tuples(self, tuples):
        ascents = [self.find_attractor(mean, uncertainty, tuples) for mean, uncertainty, _ in tuples]
        labels = [
            row if sum(influences) > self.threshold else -1 for row, (_, influences) in enumerate(ascents)
        ]
        for a, b in itertools.combinations(range(len(tuples)), 2):
            if labels[a] != labels[b] and min(labels[a], labels[b]) >= 0:
                start, end = tuples[a][0], tuples[b][0]
                is_near = math.dist(start, end) < 2 * self.reach * self.sigma
                is_same_attractor = math.dist(ascents[a][0], ascents[b][0]) < 2 * self.step
                if is_same_attractor or (is_near and self.has_path(start, end, tuples)):
                    labels = [labels[a] if label == labels[b] else label for label in labels]
        return labels


class ReferenceUsdenclue(ReferenceUdenclue):
    """A cluster is a list of buckets, oldest first: [n, newest, Σx, Σx², ΣUI]."""

    def __init__(self, window, epsilon, **parameters):
        super().__init__(**parameters)
        self.window, self.epsilon = window, epsilon
        self.clusters = []
        self.time = 0

    def get_tuples(self):
        results = []
        for buckets in self.clusters:
            n, _, sums, squares, uncertainty_sum = map(sum, zip(*buckets, strict=True))
            results.append((sums / n, (squares / n - (sums / n) ** 2).sum() + uncertainty_sum / n, n))
        return results

    def add_tuple(self, mean, uncertainty):
        self.time += 1
        _, influences = self.find_attractor(mean, uncertainty, self.get_tuples())
        if sum(influences) > self.threshold:
            buckets = self.clusters[np.argmax(influences)]
        else:
            self.clusters.append(buckets := [])
        buckets.append([1, self.time, mean, mean**2, uncertainty])
        size = 1
        while (
            len(level := [i for i, b in enumerate(buckets) if b[0] == size])
            == math.ceil(1 / self.epsilon) + 2
        ):
            older, newer = buckets.pop(level[0]), buckets[level[0]]
            newer[0] += older[0]
            newer[2:] = [a + b for a, b in zip(older[2:], newer[2:], strict=True)]
            size *= 2
        kept = ([b for b in buckets if b[1] > self.time - self.window] for buckets in self.clusters)
        self.clusters = [buckets for buckets in kept if buckets]
