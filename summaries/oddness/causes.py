"""Attributes a stream's scores to channels, and describes each cause in the channel's own units."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from summaries.core.microclusters import Floats
from summaries.oddness.features import Feature, FeatureKind
from summaries.oddness.model import PeerModel
from summaries.oddness.parameters import OddnessParameters
from summaries.oddness.scoring import ScoredOffsets


@dataclass(frozen=True, slots=True)
class ChannelContribution:
    """One channel's offset from the peers, or the change in that offset for a stream that has changed."""

    channel: str
    offset: float
    """Signed, in the channel's own units."""
    spread_ratio: float
    """The stream's deviation over its peers': above 1 for a noisy channel, and near 0 for a stuck one."""
    score: float
    description: str
    """For example, "vibration high by 0.8"."""


class ModeUsage(NamedTuple):
    """The fraction of the readings in each mode."""

    own: Floats
    peers: Floats


class CauseFinder:
    """Finds the causes of the scores of any stream of one comparison."""

    def __init__(
        self,
        features: Sequence[Feature],
        model: PeerModel,
        channels: Sequence[str],
        units: Mapping[str, str],
        parameters: OddnessParameters,
    ) -> None:
        self._features, self._model, self._parameters = features, model, parameters
        self._channels, self._units = channels, units
        self._columns = {feature: column for column, feature in enumerate(features)}
        self._scaled_centres: Floats = np.nan_to_num(model.mode_centres) / model.noise
        self._is_kind = {
            kind: np.array([feature.kind is kind for feature in features]) for kind in FeatureKind
        }
        targets, predictors = model.relations.targets, model.relations.predictors
        self._feature_channels = np.array([feature.subject for feature in features])
        relations = self._feature_channels[self._is_kind[FeatureKind.RELATION]]
        self._feature_channels[self._is_kind[FeatureKind.RELATION]] = targets[relations]
        self._predictors = predictors[relations]
        self._relation_priorities = parameters.relation_priority ** (1 + model.relations.ranks[relations])

    def find_causes(
        self, scored: ScoredOffsets, usage: ModeUsage, *, is_change: bool
    ) -> tuple[ChannelContribution, ...]:
        """Return the top-scoring cause and those that score above both 1 and a third of it, one a channel."""
        # Usage is attributed to the channel whose mean it moves most.
        shifts: Floats = np.abs((usage.own - usage.peers) @ self._scaled_centres)
        usage_channel = shifts.argmax()
        channels = np.where(self._is_kind[FeatureKind.USAGE], usage_channel, self._feature_channels).tolist()
        priorities = self._compute_priorities(scored.score)
        top, *others = np.argsort(-priorities).tolist()
        columns = {channels[top]: top}
        is_cause = ((scored.score > 1) & (priorities > priorities[top] / 3)).tolist()
        for column in others:
            if is_cause[column]:
                columns.setdefault(channels[column], column)
        causes = {
            channel: self._describe_cause(channel, column, scored, usage, is_change=is_change)
            for channel, column in columns.items()
        }

        def compute_importance(channel: int) -> float:
            # A score says how certain an offset is. Of several certain ones, the largest matters most.
            cause = causes[channel]
            size = max(abs(cause.offset) / self._model.noise[channel], abs(math.log(cause.spread_ratio)))
            return float(priorities[columns[channel]] * size)

        order = sorted(causes, key=compute_importance, reverse=True)
        return tuple(causes[channel] for channel in order[: self._parameters.max_contribution_count])

    def _compute_priorities(self, scores: Floats) -> Floats:
        """Return `scores`, lowered for features that are the effects of others and raised for usage."""
        priorities, is_relation = scores.copy(), self._is_kind[FeatureKind.RELATION]
        if is_relation.any():
            # A fault in either channel breaks a relation. The faulty one is further from its peers' level.
            is_level = self._is_kind[FeatureKind.LEVEL]
            evidence = np.zeros(len(self._channels))
            np.maximum.at(evidence, self._feature_channels[is_level], scores[is_level])
            targets = self._feature_channels[is_relation]
            # It also breaks all of its relations, while a healthy channel keeps some.
            relation_counts = np.bincount(targets, minlength=len(evidence)).clip(2)
            broken = np.bincount(targets, scores[is_relation].clip(max=1.0), len(evidence)) / relation_counts
            evidence *= 1 + broken
            priorities[is_relation] *= evidence[targets] >= evidence[self._predictors]
            priorities[is_relation] *= self._relation_priorities
        # A machine that runs more is also warmer, so unusual usage explains moderate offsets of the rest.
        is_usage = self._is_kind[FeatureKind.USAGE]
        priorities[is_usage & (scores > 1)] *= self._parameters.usage_priority
        return priorities

    def _describe_cause(
        self, channel: int, column: int, scored: ScoredOffsets, usage: ModeUsage, *, is_change: bool
    ) -> ChannelContribution:
        feature = self._features[column]
        kind, name = feature.kind, self._channels[channel]

        def get_offset(kind: FeatureKind, subject: int) -> float:
            return float(scored.offset[self._columns[Feature(kind, subject)]])

        spread_ratio = math.exp(get_offset(FeatureKind.SPREAD, channel))
        match kind:
            case FeatureKind.SPREAD:
                offset = get_offset(FeatureKind.LEVEL, channel)
            case FeatureKind.USAGE:
                offset = get_offset(FeatureKind.MEAN, channel)
            case _:
                offset = get_offset(kind, feature.subject)
        direction = (("low", "high"), ("down", "up"))[is_change][offset > 0]
        detail = f"{direction} by {self._format_value(abs(offset), channel, 2)}"
        if feature.is_ratio:
            detail += f" ({abs(scored.offset[column]):.0%})"
        if kind is FeatureKind.SPREAD:
            is_noisy = spread_ratio > 1
            detail = f"{max(spread_ratio, 1 / spread_ratio):.1f} times as {'noisy' if is_noisy else 'steady'}"
        elif kind is FeatureKind.RELATION:
            detail += f" for its {self._channels[self._model.relations.predictors[feature.subject]]}"
        elif kind is FeatureKind.USAGE:
            detail += f" from the time spent in each mode ({self._describe_usage(usage, channel)})"
        return ChannelContribution(
            name, offset, spread_ratio, float(scored.score[column]), f"{name} {detail}"
        )

    def _describe_usage(self, usage: ModeUsage, channel: int) -> str:
        own, peers = usage
        mode = int((own - peers).argmax())
        centre = self._format_value(self._model.mode_centres[mode, channel], channel, 3)
        return f"near {centre} for {own[mode]:.0%} of the time, against {peers[mode]:.0%} for its peers"

    def _format_value(self, value: float, channel: int, digit_count: int) -> str:
        number = np.format_float_positional(value, precision=digit_count, fractional=False, trim="-")
        return f"{number} {self._units.get(self._channels[channel], '')}".rstrip()
