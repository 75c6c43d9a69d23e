"""Unoptimized HPStream, one point at a time. A cluster is its sums, sums of squares and weight."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Cluster:
    sums: np.ndarray
    squares: np.ndarray
    weight: float
    update_time: float

    def add_point(self, point, time):
        return Cluster(self.sums + point, self.squares + point**2, self.weight + 1, time)

    def scale_weight(self, factor):
        return Cluster(self.sums * factor, self.squares * factor, self.weight * factor, self.update_time)

    @property
    def centre(self):
        return self.sums / self.weight

    @property
    def variance(self):
        return self.squares / self.weight - self.centre**2


class ReferenceHpStream:
    def __init__(self, clusters, time, max_cluster_count, dimensions, spread_factor, half_life):
        self.clusters, self.time = clusters, time
        self.max_cluster_count, self.dimensions, self.spread_factor, self.half_life = (
            max_cluster_count,
            dimensions,
            spread_factor,
            half_life,
        )

    def add_point(self, point, time):
        self.clusters = [
            cluster.scale_weight(2 ** (-(time - self.time) / self.half_life)) for cluster in self.clusters
        ]
        self.time = time
        candidates = [cluster.add_point(point, time) for cluster in self.clusters]
        ranked = sorted(
            (v, c, axis)
            for c, candidate in enumerate(candidates)
            for axis, v in enumerate(candidate.variance)
        )
        axes = {}
        for _, c, axis in ranked[: len(candidates) * self.dimensions]:
            axes.setdefault(c, []).append(axis)
        distance, c = min((np.abs(point - self.clusters[c].centre)[axes[c]].mean(), c) for c in axes)
        if distance <= self.spread_factor * np.sqrt(candidates[c].variance[axes[c]].mean()):
            self.clusters[c] = candidates[c]
            return
        if len(self.clusters) == self.max_cluster_count:
            del self.clusters[np.argmin([cluster.update_time for cluster in self.clusters])]
        self.clusters.append(Cluster(point, point**2, 1.0, time))
