"""The result of a timing test."""

from typing import Literal

import msgspec

from agent.timing.parameters import DURATION

type AnomalyKind = Literal["too_long", "overdue", "short_cycling", "duty_cycle", "missed_schedule"]


class TimingAnomaly(msgspec.Struct, gc=False):
    kind: AnomalyKind
    mode: int
    observed: float
    """Seconds for too_long and overdue, starts per slot for short_cycling, and otherwise a share of time."""
    typical: float
    elapsed_s: float
    """The time from its onset to its detection."""
    window_slots: int = 0
    """The length of the window that found it, if it is a deviation from the schedule."""
    recovery_count: int = 0
    is_reported: bool = False
    is_explained: bool = False
    """Whether another event has the same cause."""

    @property
    def is_urgent(self) -> bool:
        """Whether the machine has stopped doing its job, and does not only wear or waste energy."""
        if self.kind == "overdue":
            return self.typical >= DURATION.min_scheduled_absence_s
        return self.kind in ("too_long", "missed_schedule")

    @property
    def priority(self) -> tuple[bool, bool, bool]:
        """A sort key. Of several anomalies with one cause, the highest describes it best."""
        return self.is_urgent, self.kind == "short_cycling", self.kind in ("too_long", "duty_cycle")
