"""Decoder output: single readings for the public API, and batches for the agent."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from summaries.core.microclusters import Floats


@dataclass(frozen=True, slots=True)
class Reading:
    """The values that one device sent at one time."""

    device: str | None
    """The device name, or None if neither the payload nor the topic has one."""
    time: float | None
    """Unix seconds, or None if the payload has no timestamp."""
    channels: dict[str, float]
    """The finite values, by channel name."""


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """n readings of one device with d channels, in arrival order."""

    device: str | None
    channels: tuple[str, ...]
    values: Floats
    """Shape (n, d). Each value is finite, or NaN if it is missing."""
    times: Floats | None = None
    """Shape (n,). Unix seconds from the payloads, with no NaN; None if they have no timestamps."""
    labels: list[str] | None = None
    """Length n. The cells of `label_column`, if that option is set; "" for a reading with no label."""
    counters: Mapping[str, Floats] = frozendict()
    """The running totals, such as kWh, by name. Each has shape (n,), with NaN where it has no value."""

    def __len__(self) -> int:
        return len(self.values)

    def select_rows(self, rows: slice) -> Batch:
        return replace(
            self,
            values=self.values[rows],
            times=None if self.times is None else self.times[rows],
            labels=None if self.labels is None else self.labels[rows],
            counters={name: totals[rows] for name, totals in self.counters.items()},
        )

    def iter_readings(self) -> Iterator[Reading]:
        """Yield one `Reading` per row, without its missing values."""
        times = [None] * len(self) if self.times is None else self.times.tolist()
        for time_s, values in zip(times, self.values.tolist(), strict=True):
            channels = zip(self.channels, values, strict=True)
            yield Reading(
                self.device, time_s, {name: value for name, value in channels if not math.isnan(value)}
            )
