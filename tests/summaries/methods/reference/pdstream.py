"""Unoptimized PDStream, one point at a time, with nested dictionaries as the tree."""

import math


class ReferencePdStream:
    def __init__(self, dimension_count, interval_count, decay, beta, speed, period):
        self.dimension_count, self.interval_count = dimension_count, interval_count
        self.decay, self.beta, self.speed, self.period = decay, beta, speed, period
        self.root = {}
        self.time = -1

    def advance_time(self, points):
        """Insert the `points` of one time unit, which are in the unit cube."""
        self.time += 1
        for point in points:
            *branch, last = (min(math.floor(x * self.interval_count) + 1, self.interval_count) for x in point)
            node = self.root
            for interval in branch:
                node = node.setdefault(interval, {})
            node[last] = (self.compute_density(node.get(last, (0.0, self.time))) + 1, self.time)
        if self.time % self.period == 0:
            self.prune_branches(self.root)

    def compute_density(self, node):
        """Return a leaf's decayed density, or the maximum over the leaves of an inner node."""
        if isinstance(node, dict):
            return max(map(self.compute_density, node.values()))
        density, update_time = node
        return self.decay ** (self.time - update_time) * density

    def compute_threshold(self):
        cell_count = self.interval_count**self.dimension_count
        return self.beta * self.speed * (1 - self.decay ** (self.time + 1)) / (cell_count * (1 - self.decay))

    def prune_branches(self, node):
        for interval, child in list(node.items()):
            if self.compute_density(child) < self.compute_threshold():
                del node[interval]
            elif isinstance(child, dict):
                self.prune_branches(child)

    def collect_cells(self, node=None, path=()):
        node = self.root if node is None else node
        if not isinstance(node, dict):
            return {path: self.compute_density(node)}
        return {
            cell: x
            for key, child in node.items()
            for cell, x in self.collect_cells(child, (*path, key)).items()
        }

    def find_clusters(self):
        """Label each dense cell, by depth-first search from the densest unlabelled cell."""
        dense = {
            cell: density
            for cell, density in self.collect_cells().items()
            if density >= self.compute_threshold()
        }
        labels = {}
        for start in sorted(dense, key=dense.get, reverse=True):
            label, stack = len(set(labels.values())), [start]
            while stack:
                cell = stack.pop()
                if cell in dense and cell not in labels:
                    labels[cell] = label
                    for axis in range(self.dimension_count):
                        stack += [
                            (*cell[:axis], cell[axis] + offset, *cell[axis + 1 :]) for offset in (-1, 1)
                        ]
        return labels
