"""Compares each stream of a group with the others, and classifies it.

>>> temps = (np.linspace(20, 21, 20) + np.array([[0.0], [0.1], [-0.1], [6.0]])).reshape(-1, 1)
>>> rows = MicroClusters.from_readings(["temp_c"], temps)
>>> fleet = compare_streams(rows, streams=np.repeat(np.arange(4), 20), periods=np.zeros(80, int))
>>> fleet[0].description, fleet[3].description
('like its peers', 'always different: temp_c high by 6')
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.oddness.causes import CauseFinder, ChannelContribution, ModeUsage
from summaries.oddness.features import MIN_STREAM_COUNT, compute_features
from summaries.oddness.model import fit_peer_model
from summaries.oddness.parameters import DEFAULT_PARAMETERS, OddnessParameters
from summaries.oddness.quantiles import compute_quantile, divide_or_nan
from summaries.oddness.scoring import ScoredOffsets, score_features

type Classification = Literal["normal", "always_different", "has_changed", "too_few_peers"]

_DESCRIPTION_PREFIXES = frozendict(always_different="always different", has_changed="has changed")


@dataclass(frozen=True, slots=True)
class PeerOutlierScore:
    """The result of comparing one stream with its peers."""

    score: float
    """The stream's oddness. Above 1, the stream is an outlier."""
    verdict: Classification
    changed_at: int | None = None
    """The first period after the change, if `verdict` is "has_changed"."""
    channels: tuple[ChannelContribution, ...] = ()
    """The causes, the most likely first. A normal stream has only its highest-scoring channel."""
    erratic_periods: tuple[int, ...] = ()
    """The periods in which an outlier's readings are noise, and so describe no mode."""

    @property
    def description(self) -> str:
        if self.verdict == "normal":
            return "like its peers"
        if self.verdict == "too_few_peers":
            return "too few peers over the same hours to compare with"
        details = ", ".join(contribution.description for contribution in self.channels)
        return f"{_DESCRIPTION_PREFIXES[self.verdict]}: {details}"


class History(NamedTuple):
    """Rows from before the compared periods. They show which modes and how much variation are usual."""

    rows: MicroClusters
    streams: Ints
    duration_s: float


def compare_streams(
    rows: MicroClusters,
    streams: Ints,
    periods: Ints,
    units: Mapping[str, str] = frozendict(),
    parameters: OddnessParameters = DEFAULT_PARAMETERS,
    *,
    duration_s: float | None = None,
    history: History | None = None,
) -> dict[int, PeerOutlierScore]:
    """Score each stream against the other streams.

    Args:
        rows: The micro-clusters of all streams of one group.
        streams: The stream id of each row.
        periods: The period number of each row. A period is the same time range for every stream, and a
            later period has a larger number.
        units: The unit of each channel, for the descriptions.
        parameters: The tuned constants.
        duration_s: The time that the periods cover. A short range needs a larger offset for the same score.
        history: Earlier rows of some or all of the streams, for a short range.

    Returns:
        The result for each stream id in `streams`.

    Raises:
        ValueError: If `rows`, `streams` and `periods` differ in length.
    """
    if not len(rows) == len(streams) == len(periods):
        raise ValueError(
            f"streams and periods must each have one entry for each of the {len(rows)} rows, "
            f"not {len(streams)} and {len(periods)}"
        )
    stream_ids, stream_indices = np.unique(streams, return_inverse=True)
    period_numbers, period_indices = np.unique(periods, return_inverse=True)
    results = dict.fromkeys(stream_ids.tolist(), PeerOutlierScore(0.0, "too_few_peers"))
    if len(stream_ids) < MIN_STREAM_COUNT or not rows.channels:
        return results
    model_rows, model_streams, observed_s = rows, streams, np.inf if duration_s is None else duration_s
    if history is not None:
        is_sampled = np.isin(streams, history.streams)
        is_sampled |= len(np.unique(history.streams)) < min(
            len(stream_ids), parameters.max_model_stream_count
        )
        model_rows = MicroClusters.from_tables(
            [rows.take(is_sampled), history.rows.align_channels(rows.channels)]
        )
        model_streams = np.concatenate([streams[is_sampled], history.streams])
        observed_s += history.duration_s
    model = fit_peer_model(
        model_rows,
        model_streams,
        parameters,
        has_seen_all_modes=observed_s >= parameters.all_modes_duration_s,
    )
    features = compute_features(rows, stream_indices, period_indices, model, parameters)
    means, changes, change_periods = score_features(features, duration_s, parameters)
    finder = CauseFinder(features.features, model, rows.channels, units, parameters)
    scores: Floats = np.maximum(means.score.max(axis=1), changes.score.max(axis=1))
    has_changed = _detect_changes(means.score, changes.score)
    first_periods = change_periods * has_changed
    weights: Floats = features.weights[..., -1] * (np.arange(len(period_numbers)) >= first_periods[:, None])
    own, peers = (
        divide_or_nan(np.vecmat(weights, np.nan_to_num(fractions)), weights.sum(axis=1, keepdims=True))
        for fractions in (features.mode_fractions, compute_quantile(features.mode_fractions))
    )
    for stream in np.flatnonzero(features.weights.any(axis=(1, 2))).tolist():
        score, is_change = float(scores[stream]), bool(has_changed[stream])
        scored = changes if is_change else means
        causes = finder.find_causes(
            ScoredOffsets(scored.offset[stream], scored.score[stream]),
            ModeUsage(own[stream], peers[stream]),
            is_change=is_change,
        )
        result = PeerOutlierScore(score, "normal", None, causes)
        if score > 1:
            result = PeerOutlierScore(
                score,
                "has_changed" if is_change else "always_different",
                int(period_numbers[first_periods[stream]]) if is_change else None,
                causes,
                tuple(period_numbers[features.is_erratic[stream]].tolist()),
            )
        results[stream_ids[stream].item()] = result
    return results


def _detect_changes(mean_scores: Floats, change_scores: Floats) -> Bools:
    """A change also moves the mean offset, so it is reported unless it explains little of the mean."""
    top_scores: Floats = mean_scores.max(axis=1)
    at_top_mean: Floats = change_scores[np.arange(len(mean_scores)), mean_scores.argmax(axis=1)]
    explains_mean = at_top_mean > (top_scores / 2).clip(1.0)
    has_changed: Bools = explains_mean | (change_scores.max(axis=1) > top_scores)
    return has_changed
