"""Regimes: the modes within one density cluster, which differ by their variance, oscillation or level."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from summaries.core.microclusters import Floats, MicroClusters
from summaries.temporal.parameters import REGIMES


@dataclass(frozen=True, slots=True, eq=False)
class Regime:
    """A model of one regime's readings over d channels, with independent channels."""

    fraction: float
    """Its fraction of the density cluster's weight."""
    window_length: int
    """The number of readings that are needed to recognize it."""
    mean: Floats
    deviation: Floats
    """(d,) NaN, as in `mean`, where the regime has no values."""
    step: Floats
    """(d,) The RMS difference between consecutive readings; NaN in the channels that are not evidence."""


def apply_regimes(clusters: MicroClusters, regimes: Sequence[Regime | None]) -> tuple[MicroClusters, Floats]:
    """Replace each row of `clusters` by its regime's moments, if it has one. Also return the (n, d) steps."""
    modes = clusters.scale_weights(
        np.array([regime.fraction if regime else 1.0 for regime in regimes])
    ).copy()
    steps = np.full(modes.mean.shape, np.nan)
    for row, regime in enumerate(regimes):
        if regime:
            is_known = ~np.isnan(regime.mean) & (modes.count[row] > 0)
            modes.mean[row, is_known] = regime.mean[is_known]
            modes.scatter[row, is_known] = (modes.count[row] * np.square(regime.deviation))[is_known]
            steps[row] = regime.step
    return modes, steps


def compute_regime_distance(first: Regime, second: Regime) -> float:
    """Return the RMS difference of the means, in deviations, and of the log deviations and log steps."""
    is_shared = ~np.isnan(first.step + second.step)
    if not is_shared.any():
        return np.inf
    first_moments, second_moments = (
        np.array([regime.mean, regime.deviation, regime.step])[:, is_shared] for regime in (first, second)
    )
    offsets = (first_moments[0] - second_moments[0]) / np.hypot(first_moments[1], second_moments[1])
    return float(np.sqrt(np.square([offsets, *np.log(first_moments[1:] / second_moments[1:])]).mean()))


def compute_evidence(regimes: list[Regime], values: Floats, *, use_steps: bool) -> Floats:
    """Return the (k, n) log-likelihood of `values` in each of `regimes`, relative to the best one."""
    columns = np.flatnonzero(~np.isnan(regimes[0].step))
    values = values.T[columns]
    steps = np.diff(values, prepend=np.nan)
    evidence = np.zeros((len(regimes), values.shape[1]))
    for row, regime in zip(evidence, regimes, strict=True):
        row += _compute_log_likelihood(values - regime.mean[columns, None], regime.deviation[columns, None])
        if use_steps:
            row += _compute_log_likelihood(steps, regime.step[columns, None])
    evidence -= evidence.max(axis=0)
    return evidence.clip(min=-REGIMES.max_log_likelihood_ratio)


def _compute_log_likelihood(offsets: Floats, scale: Floats) -> Floats:
    """Sum a Student's t log density over the channels, ignoring NaN. Its tails tolerate outliers."""
    degrees = REGIMES.degrees_of_freedom
    with np.errstate(over="ignore"):
        terms = (degrees + 1) / 2 * np.log1p(np.square(offsets / scale).clip(max=1e30) / degrees) + np.log(
            scale
        )
    log_likelihood: Floats = -np.nansum(terms, axis=0)
    return log_likelihood
