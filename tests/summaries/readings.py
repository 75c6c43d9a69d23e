"""Generators of labelled readings, builders of tables and sketches, and an assertion on totals."""

import numpy as np

from summaries.core.microclusters import MicroClusters
from summaries.sketch import Sketch


def make_channel_names(channel_count):
    return [f"c{column}" for column in range(channel_count)]


def generate_blobs(reading_count, channel_count=2, fractions=(0.5, 0.3, 0.2), seed=0):
    """Return shuffled readings with unit noise, and their labels. Cluster k is at 20 k in each channel."""
    random = np.random.default_rng(seed)
    labels = random.permutation(
        np.cumsum(fractions).searchsorted((np.arange(reading_count) + 0.5) / reading_count)
    )
    return random.normal(size=(reading_count, channel_count)) + 20.0 * labels[:, None], labels


def generate_gaussian(centre, reading_count, seed=0):
    return np.random.default_rng(seed).normal(centre, 1.0, (reading_count, len(centre)))


def build_table(values, times=None):
    return MicroClusters.from_readings(make_channel_names(values.shape[1]), values, times)


def build_sketch(values, times=None, **options):
    sketch = Sketch(make_channel_names(values.shape[1]), **options)
    sketch.update(values, times)
    return sketch


def assert_same_totals(table, expected):
    for actual_array, expected_array in zip(
        table.total().get_arrays(), expected.total().get_arrays(), strict=True
    ):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-9, atol=1e-6)
