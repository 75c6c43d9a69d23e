"""Additive moments of a Gaussian mixture: micro-clusters that keep their cross-products.

Components are merged by the Kullback-Leibler bound of Runnalls, "Kullback-Leibler approach to Gaussian
mixture reduction" (2007). The covariance is block-diagonal, so memory is linear in the channel count.

>>> values = np.array([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]])
>>> Mixture.from_readings(values, np.zeros(3, int), 1, block_size=2).scatter[0, 0].tolist()
[[2.0, 4.0], [4.0, 8.0]]
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from numpy.typing import NDArray

from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.core.statistics import compute_weighted_quantile
from summaries.novelty.parameters import PARAMETERS

_TINY = np.finfo(float).tiny
# A component with few readings borrows the variance that all components have, with this weight.
_PRIOR_WEIGHT = 2.0
# Correlations shrink by a constant, for conditioning, and by this factor of block size over weight.
_MIN_SHRINKAGE, _SHRINKAGE_FACTOR = 1e-3, 0.2
# A light component is tested against this multiple of its own weight, not against its large neighbour's.
_MAX_WEIGHT_RATIO = 20.0
_SCRATCH_VALUE_COUNT = 2**13


def split_blocks[T: np.floating](array: NDArray[T], block_size: int) -> NDArray[T]:
    """Reshape the last axis to (block_count, block_size), with zeros after the last channel."""
    if padding := -array.shape[-1] % block_size:
        array = np.concatenate([array, np.zeros((*array.shape[:-1], padding), array.dtype)], axis=-1)
    return array.reshape(*array.shape[:-1], array.shape[-1] // block_size, block_size)


@dataclass(frozen=True, slots=True, eq=False)
class Mixture:
    """k components over d channels. A missing value lowers its channel's count and correlations."""

    weight: Floats
    """(k,)"""
    count: Floats
    """(k, d) The weight of the readings that had a value in each channel."""
    mean: Floats
    """(k, d)"""
    scatter: Floats
    """(k, block_count, block_size, block_size) Cross-products about the mean."""
    is_accepted: Bools
    """(k,) Whether a component holds readings that were declared normal, however few."""
    passing_weight: Floats
    """(k,) The weight of the readings that came soon after one in a far heavier component."""

    @classmethod
    def create_empty(cls, component_count: int, channel_count: int, block_size: int) -> Self:
        shape = component_count, channel_count
        scatter = np.zeros((component_count, -(-channel_count // block_size), block_size, block_size))
        weight, passing_weight = np.zeros((2, component_count))
        is_accepted = np.zeros(component_count, bool)
        return cls(weight, np.zeros(shape), np.zeros(shape), scatter, is_accepted, passing_weight)

    @classmethod
    def from_readings(cls, values: Floats, labels: Ints, component_count: int, block_size: int) -> Self:
        """Sum the (n, d) `values` by label. NaN is a missing value, and the label -1 skips a reading."""
        mixture = cls.create_empty(component_count, values.shape[1], block_size)
        sizes = np.bincount(labels + 1, minlength=component_count + 1)[1:]
        mixture.weight[:] = sizes
        for label in np.flatnonzero(sizes).tolist():
            # With each channel contiguous, numpy's inner loops are long.
            rows = values if sizes[label] == len(values) else values.T.compress(labels == label, axis=1).T
            is_missing = np.isnan(rows)
            if is_missing.any():
                mixture._set_component(label, np.where(is_missing, 0.0, rows), 1.0 - is_missing)
            else:
                mixture._set_component(label, rows, None)
        return mixture

    @classmethod
    def from_table(cls, table: MicroClusters, labels: Ints, block_size: int) -> Self:
        """Sum the rows of `table` by label. Correlations come from the spread of the rows' means."""
        labels = np.unique(labels, return_inverse=True)[1]
        mixture = cls.create_empty(int(labels.max(initial=-1)) + 1, len(table.channels), block_size)
        diagonal = np.arange(block_size)
        for label in range(len(mixture)):
            rows = table.take(labels == label)
            mixture.weight[label] = rows.weight.sum()
            mixture._set_component(label, rows.mean, rows.count)
            mixture.scatter[label][:, diagonal, diagonal] += split_blocks(
                rows.scatter.sum(axis=0), block_size
            )
        return replace(mixture, is_accepted=~mixture.is_accepted)

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def block_size(self) -> int:
        return int(self.scatter.shape[-1])

    @property
    def variance(self) -> Floats:
        """(k, d) 0 where a component has no value."""
        diagonal = self.scatter.diagonal(0, 2, 3).reshape(len(self), math.prod(self.scatter.shape[1:3]))
        diagonal = diagonal[:, : self.mean.shape[1]]
        variance: Floats = diagonal / np.maximum(self.count, _TINY)
        return variance

    def take(self, indexes: Ints | Bools) -> Self:
        return type(self)(*(getattr(self, name)[indexes] for name in self.__slots__))

    def concatenate(self, other: Mixture) -> Self:
        return type(self)(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in self.__slots__))

    def add_components(self, other: Mixture) -> Self:
        """Add each component of `other` to the one at the same index."""
        count = self.count + other.count
        fraction = other.count / np.maximum(count, _TINY)
        offset = other.mean - self.mean
        spread = split_blocks(offset * np.sqrt(self.count * fraction), self.block_size)
        scatter = self.scatter + other.scatter + spread[..., :, None] * spread[..., None, :]
        is_accepted = self.is_accepted | other.is_accepted
        weight, passing_weight = self.weight + other.weight, self.passing_weight + other.passing_weight
        return type(self)(weight, count, self.mean + offset * fraction, scatter, is_accepted, passing_weight)

    def scale_weights(self, factor: float) -> Self:
        names = "weight", "count", "scatter", "passing_weight"
        return replace(self, **{name: getattr(self, name) * factor for name in names})

    def select_channels(self, sources: Ints, block_size: int) -> Self:
        """Rearrange the channels: `sources` has each one's old index, or -1 for one with no values."""
        old = split_blocks(sources + 1.0, block_size).astype(int) - 1
        block, index = np.divmod(old, self.block_size)
        rows, columns = np.s_[..., :, None], np.s_[..., None, :]
        is_kept = (block[rows] == block[columns]) & (old[rows] >= 0)
        scatter = self.scatter[:, block[rows], index[rows], index[columns]] * is_kept
        count, mean = (array[:, sources] * (sources >= 0) for array in (self.count, self.mean))
        return replace(self, count=count, mean=mean, scatter=scatter)

    def compute_pooled_variance(self) -> Floats:
        """(d,) The weighted median of the components' variances, which outliers cannot move."""
        return compute_weighted_quantile(self.variance, self.count, 0.5)

    def estimate_shape(self, min_deviation: Floats, pooled_variance: Floats) -> tuple[Floats, Floats]:
        """Return the regularized deviations (k, d) and correlations (as `scatter`) of the components.

        `min_deviation` is added as independent noise, so a small or flat component stays invertible.
        """
        variance, size = self.variance, self.block_size
        noise = np.square(min_deviation) + pooled_variance * (_PRIOR_WEIGHT / (self.count + _PRIOR_WEIGHT))
        deviation = np.sqrt(variance + noise)
        factor = split_blocks(
            1 / (np.sqrt(np.maximum(self.count, _TINY)) * deviation) * (self.count > 0), size
        )
        retained = 1 / (1 + _MIN_SHRINKAGE + _SHRINKAGE_FACTOR * size / np.maximum(self.weight, 1e-6))
        correlation = (
            self.scatter * factor[..., :, None] * factor[..., None, :] * retained[:, None, None, None]
        )
        np.einsum("kbii->kbi", correlation)[:] = 1.0
        return deviation, correlation

    def reduce_components(self, max_count: int, min_deviation: Floats) -> Self:
        """Merge pairs until at most `max_count` remain, and each gains enough likelihood to stay apart."""
        mixture = self.take(self.weight > 0)
        if len(mixture) < 2:
            return mixture
        noise = min_deviation, mixture.compute_pooled_variance()
        gains = np.full((len(mixture), len(mixture)), np.inf)
        entropy = mixture._compute_entropy(*noise)
        rows, columns = np.nonzero(np.tri(len(mixture), k=-1, dtype=bool))
        step = max(len(mixture), _SCRATCH_VALUE_COUNT // mixture.scatter[0].size)
        for start in range(0, len(rows), step):
            pairs = rows[start : start + step], columns[start : start + step]
            gains[pairs] = mixture._compute_split_gains(*pairs, entropy, noise)
        is_alive = np.ones(len(mixture), bool)
        while is_alive.sum() > 1 and (gains.min() < 0 or is_alive.sum() > max_count):
            kept, removed = np.unravel_index(gains.argmin(), gains.shape)
            merged = mixture.take(np.array([kept])).add_components(mixture.take(np.array([removed])))
            for name in self.__slots__:
                getattr(mixture, name)[kept] = getattr(merged, name)[0]
            entropy[kept] = merged._compute_entropy(*noise)[0]
            gains[[kept, removed]] = gains[:, [kept, removed]] = np.inf
            is_alive[[kept, removed]] = False
            if len(others := np.flatnonzero(is_alive)):
                gains[kept, others] = mixture._compute_split_gains(np.array([kept]), others, entropy, noise)
            is_alive[kept] = True
        return mixture.take(is_alive)

    def _set_component(self, label: int, values: Floats, weights: Floats | None) -> None:
        # Summing about the first row keeps the mean of a constant channel exact.
        origin = values[0] if weights is None else values[weights.argmax(axis=0), np.arange(values.shape[1])]
        offsets, ones = values - origin, np.ones(len(values))
        self.count[label] = count = len(values) if weights is None else ones @ weights
        shift = ones @ (offsets if weights is None else offsets * weights) / np.maximum(count, _TINY)
        self.mean[label] = origin + shift
        offsets -= shift
        if weights is not None:
            offsets *= np.sqrt(weights)
        blocks = split_blocks(offsets, self.block_size).transpose(1, 0, 2)
        self.scatter[label] = blocks.transpose(0, 2, 1) @ blocks

    def _compute_entropy(self, min_deviation: Floats, pooled_variance: Floats) -> Floats:
        """(k,) The negative log-likelihood of each component's own readings, up to a constant per value."""
        deviation, correlation = self.estimate_shape(min_deviation, pooled_variance)
        of_correlation = np.linalg.slogdet(correlation)[1].sum(axis=1) / 2
        of_deviation = (self.count * np.log(deviation / min_deviation)).sum(axis=1)
        entropy: Floats = of_deviation + self.weight * (of_correlation - np.log(self.weight))
        return entropy

    def _compute_split_gains(
        self, indexes: Ints, others: Ints, entropy: Floats, noise: tuple[Floats, Floats]
    ) -> Floats:
        """The penalized log-likelihood that each pair of `indexes` and `others` gains by staying apart."""
        merged = self.take(others).add_components(self.take(indexes))
        lighter_weight = np.minimum(self.weight[others], self.weight[indexes])
        # Akaike's penalty for a second component's parameters, of which few readings can fit only so many.
        channel_count = self.mean.shape[1]
        penalty = np.minimum(channel_count * (self.block_size + 3) / 2, channel_count * lighter_weight)
        penalty += PARAMETERS.min_split_gain * np.minimum(merged.weight, _MAX_WEIGHT_RATIO * lighter_weight)
        gains: Floats = merged._compute_entropy(*noise) - entropy[others] - entropy[indexes] - penalty
        return gains
