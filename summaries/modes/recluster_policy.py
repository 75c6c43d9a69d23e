"""Decides when a sketch's modes must be clustered again."""

import math
from dataclasses import dataclass

from summaries.core.microclusters import MicroClusters
from summaries.modes.registry import ModeRegistry
from summaries.parameters import MODE_PARAMETERS


@dataclass(slots=True, eq=False)
class ReclusterPolicy:
    """Tracks the change since the last clustering. There are two triggers:

    - `is_stale`: enough of the weight is new, or has decayed. This check is cheap.
    - `check_coverage`: more of the weight lies outside the modes than at the last clustering. This check
      classifies the whole table, so it runs only when `is_coverage_check_due`.
    """

    clustered_time_s: float
    """The time of the newest reading at the last clustering."""
    clustered_weight: float = 0.0
    """The total weight at the last clustering; negative after `invalidate_modes`."""
    unclustered_count: int = 0
    """The number of readings that were inserted into the summary since the last clustering."""
    checked_count: int = 0
    """The sketch's reading count at the last clustering or coverage check."""

    @property
    def is_incremental(self) -> bool:
        """Whether most of the weight was already there at the last clustering."""
        return self.unclustered_count < MODE_PARAMETERS.max_incremental_fraction * self.clustered_weight

    def record_readings(self, count: int) -> None:
        self.unclustered_count += count

    def record_clustering(self, weight: float, time_s: float, reading_count: int) -> None:
        self.clustered_weight, self.clustered_time_s = weight, time_s
        self.unclustered_count, self.checked_count = 0, reading_count

    def invalidate_modes(self) -> None:
        """Make `is_stale` true until the next clustering."""
        self.clustered_weight = -1.0

    def is_stale(self, buffered_count: int, time_s: float, half_life_s: float | None) -> bool:
        """Return whether `stale_fraction` of the weight is new, with `buffered_count`, or has decayed."""
        fraction = MODE_PARAMETERS.stale_fraction
        if self.unclustered_count + buffered_count > fraction * self.clustered_weight:
            return True
        return time_s - self.clustered_time_s > -math.log2(1 - fraction) * (half_life_s or math.inf)

    def is_coverage_check_due(self, reading_count: int) -> bool:
        """Return whether `reading_count` has grown enough since the last check for a new one to fail."""
        min_count = MODE_PARAMETERS.unassigned_fraction_increase * self.clustered_weight
        return reading_count - self.checked_count > min_count

    def check_coverage(self, registry: ModeRegistry, table: MicroClusters, reading_count: int) -> bool:
        """Record a check at `reading_count`, and return whether `registry`'s modes still cover `table`."""
        self.checked_count = reading_count
        max_fraction = registry.noise_fraction + MODE_PARAMETERS.unassigned_fraction_increase
        return not registry.compute_unassigned_fraction(table) > max_fraction
