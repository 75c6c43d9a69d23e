"""A stream's current mode and current classifier label, each by a majority vote of recent readings."""

from collections import Counter, deque

import msgspec
import numpy as np

from agent.events.batch import TimedBatch
from agent.streams.parameters import VOTE
from summaries.core.microclusters import Floats, Ints
lazy from summaries.methods.classifier import Classifier


class CurrentMode(msgspec.Struct):
    """The mode changes with hysteresis: another needs `VOTE.majority_fraction` of the votes."""

    mode: int | None = None
    """None while the readings are in no mode."""
    since_s: float | None = None

    def is_current(self, mode: int) -> bool:
        """Return whether `mode`, where -1 is no mode, won the last vote."""
        return self.since_s is not None and mode == self._mode_id

    @property
    def _mode_id(self) -> int:
        return -1 if self.mode is None else self.mode

    def count_votes(self, modes: Ints, weights: Floats, times_s: Floats) -> None:
        """Update the mode from weighted rows of recent readings, oldest first. In `modes`, -1 is no mode."""
        candidate = int(modes[-1])
        if self.is_current(candidate):
            return
        modes, weights, times_s = modes[::-1], weights[::-1], times_s[::-1]
        window_weight = weights[times_s > times_s[0] - VOTE.window_s].sum()
        vote_count = min(max(window_weight, VOTE.min_votes), VOTE.max_votes)
        newer_weights = weights.cumsum() - weights
        votes = np.clip(vote_count - newer_weights, 0.0, weights)
        totals = np.bincount(modes + 1, votes, self._mode_id + 2)
        is_unopposed = not totals[self._mode_id + 1] and totals.argmax() == candidate + 1
        if is_unopposed or totals[candidate + 1] >= VOTE.majority_fraction * totals.sum():
            self.mode = None if candidate < 0 else candidate
            # The change point maximizes the candidate's lead over all other modes, summed backward from now.
            self.since_s = float(times_s[np.where(modes == candidate, weights, -weights).cumsum().argmax()])


class CurrentLabel:
    """The most frequent classifier label among the last `VOTE.label_votes` readings."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._votes: deque[str | None] = deque([None], maxlen=VOTE.label_votes)

    def update(self, batch: TimedBatch) -> str | None:
        """Add the votes of `batch`, and return the label."""
        latest = batch[-VOTE.label_votes :]
        self._votes.extend(self._classifier.classify(latest.channels, latest.values))
        return Counter(reversed(self._votes)).most_common(1)[0][0]
