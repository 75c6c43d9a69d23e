"""Unoptimized density peaks on an extended grid, one cell and one pair of points at a time."""

import math
from collections import defaultdict

import numpy as np


class ReferenceExtendedGrid:
    def __init__(self, points, weights, cutoff, side):
        self.points, self.weights, self.cutoff, self.side = points, weights, cutoff, side
        self.point_indexes = range(len(points))
        self.point_cells = [tuple(math.floor(x / side + 0.5) for x in point) for point in points]
        self.cells = defaultdict(list)
        for point, cell in enumerate(self.point_cells):
            self.cells[cell].append(point)
        self.rho, self.density = {}, {}
        for cell in self.cells:
            self.extend_cell(cell)
        self.delta, self.parent = zip(*map(self.find_nearest_denser, self.point_indexes), strict=True)

    def compute_distance(self, a, b):
        return math.dist(self.points[a], self.points[b])

    def compute_rho(self, point, influences):
        return sum(
            self.weights[j] * x
            for j, x in influences.items()
            if self.compute_distance(point, j) < self.cutoff
        )

    def extend_cell(self, cell):
        members = self.cells[cell]
        influences = dict.fromkeys(members, 1.0)
        centre = max(members, key=lambda point: round(self.compute_rho(point, influences), 9))
        radius = max(self.compute_distance(centre, point) for point in members)
        centroid = np.average(self.points[members], axis=0, weights=self.weights[members])
        for point in self.point_indexes:
            if point not in members and self.compute_distance(centre, point) < radius:
                influences[point] = math.exp(-math.dist(self.points[point], centroid) / self.side)
        self.density[cell] = sum(self.weights[point] * x for point, x in influences.items())
        self.rho |= {point: self.compute_rho(point, influences) for point in members}

    def get_density_key(self, point):
        return round(self.rho[point], 9), -point

    def find_nearest_denser(self, point):
        for others in self.cells[self.point_cells[point]], self.point_indexes:
            if denser := [
                (self.compute_distance(point, j), j)
                for j in others
                if self.get_density_key(j) > self.get_density_key(point)
            ]:
                return min(denser)
        return max(self.compute_distance(point, other) for other in self.point_indexes), point

    def classify_cell(self, cell):
        densities = list(self.density.values())
        if self.density[cell] >= (max(densities) + np.mean(densities)) / 2:
            return "dense"
        return "sparse" if self.density[cell] < (min(densities) + np.mean(densities)) / 2 else "transitional"

    def find_centre(self, point):
        parent = self.parent[point]
        has_local_parent = (
            self.point_cells[parent] == self.point_cells[point] and self.delta[point] <= 2 * self.cutoff
        )
        return self.find_centre(parent) if has_local_parent and parent != point else point

    def cluster_points(self, valley_ratio):
        """Return each point's cluster, before noise is removed."""
        groups = np.array([self.find_centre(point) for point in self.point_indexes])
        dense = {
            cell: max(self.cells[cell], key=self.get_density_key)
            for cell in self.cells
            if self.classify_cell(cell) == "dense"
        }
        for a in dense:
            for b in dense:
                if np.abs(np.subtract(a, b)).sum() == 1:
                    groups[groups == groups[dense[a]]] = groups[dense[b]]
        rho = np.array(
            [self.compute_rho(point, dict.fromkeys(self.point_indexes, 1)) for point in self.point_indexes]
        )
        order = np.argsort(-rho, kind="stable")
        for rank, a in enumerate(order):
            for b in order[:rank]:
                if self.compute_distance(a, b) < self.cutoff:
                    peak = min(rho[groups == groups[a]].max(), rho[groups == groups[b]].max())
                    if rho[a] >= valley_ratio * peak or peak - rho[a] < 3 * math.sqrt(peak + rho[a]):
                        groups[groups == groups[a]] = groups[b]
        return groups
