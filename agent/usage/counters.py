"""Converts the values of a running total to increases, through resets, wraps and glitches.

>>> values = np.array([100.0, 102.0, 0.0, 103.0, 1.0, 3.0])  # A glitch to 0, and then a reset.
>>> CounterTracker().compute_increases(values, np.zeros(6, bool))[:, 0].tolist()
[0.0, 2.0, 0.0, 1.0, 0.0, 3.0]
"""

import math

import msgspec
import numpy as np

from agent.usage.parameters import COUNTER
from summaries.core.microclusters import MAX_ABS_VALUE, Bools, Floats

# Binary registers, which may hold decimal fractions of the unit, and the digits of an odometer.
_MODULI = sorted(
    {2.0**bits / 10**decimals for bits in (15, 16, 24, 31, 32) for decimals in range(4)}
    | {256.0, *(10.0**digits for digits in range(2, 13))}
)


class CounterTracker(msgspec.Struct, array_like=True, gc=False):
    """One running total. A discontinuity counts only when the next distinct value confirms it."""

    last_value: float | None = None
    max_step: float = 0.0
    """The largest regular increase so far."""
    unconfirmed_value: float | None = None
    """The value after an unconfirmed discontinuity."""
    has_gap: bool = False
    """Whether the data had a gap since `last_value`, so that any increase is plausible."""

    def compute_increases(self, values: Floats, is_gap: Bools) -> Floats:
        """Return shape (n, 2): the increase at each of `values` outside gaps, and that over a gap.

        NaN in `values` is missing. `is_gap` marks the rows that follow a gap.
        """
        increases = np.zeros((len(values), 2))
        rows = np.flatnonzero(np.abs(values) <= MAX_ABS_VALUE)
        if not len(rows):
            self.has_gap |= bool(is_gap.any())
            return increases
        if self.last_value is None:
            self.last_value = values.item(rows[0])
        steps = np.diff(values[rows], prepend=self.last_value)
        is_regular = steps.min() >= 0 and steps.max() <= COUNTER.jump_steps * self.max_step
        if is_regular and self.unconfirmed_value is None and not self.has_gap and not is_gap.any():
            increases[rows, 0] = steps
            self.last_value, self.max_step = values.item(rows[-1]), max(self.max_step, float(steps.max()))
            return increases
        gap_counts = is_gap.cumsum()[rows]
        follows_gap = np.diff(gap_counts, prepend=0) > 0
        increases[rows] = list(map(self._add_value, values[rows].tolist(), follows_gap.tolist(), strict=True))
        self.has_gap |= bool(is_gap.sum() > gap_counts[-1])
        return increases

    def _add_value(self, value: float, follows_gap: bool) -> tuple[float, float]:
        last, unconfirmed = self.last_value or 0.0, self.unconfirmed_value
        had_gap = self.has_gap
        self.has_gap |= follows_gap
        if value == unconfirmed:
            return 0.0, 0.0
        self.unconfirmed_value = None
        if unconfirmed is not None and not self._is_glitch(last, unconfirmed, value):
            jump = self._measure_discontinuity(last, unconfirmed, value - unconfirmed)
            if not self.has_gap:
                self.max_step = max(self.max_step, min(jump, value - unconfirmed))
            self.last_value, self.has_gap = unconfirmed, False
            increase, gap_increase = self._add_value(value, follows_gap)
            return (increase, gap_increase + jump) if had_gap else (increase + jump, gap_increase)
        step = value - last
        if 0 <= step <= COUNTER.jump_steps * (self.max_step or abs(last) / COUNTER.jump_steps or math.inf):
            self.max_step = self.max_step if self.has_gap else max(self.max_step, step)
            increases = (0.0, step) if self.has_gap else (step, 0.0)
            self.last_value, self.has_gap = value, False
            return increases
        if not 0 < -step <= min(COUNTER.jitter_steps * self.max_step, COUNTER.jitter_fraction * abs(last)):
            self.unconfirmed_value = value
        return 0.0, 0.0

    def _is_glitch(self, last: float, unconfirmed: float, value: float) -> bool:
        """Return whether `value` continues from `last`, and not from `unconfirmed`."""
        if value < last or value - last >= abs(value - unconfirmed):
            return False
        # A small total, such as a pulse count, can pass its previous value in one step after a reset.
        return not 0 <= value - unconfirmed <= self.max_step

    def _measure_discontinuity(self, last: float, value: float, next_step: float) -> float:
        """Return the increase from `last` to `value`: 0 if the meter was replaced or set."""
        step = max(self.max_step, next_step)
        max_increase = math.inf if self.has_gap else COUNTER.jump_steps * step
        if value > last:
            return value - last if value - last <= max_increase else 0.0
        modulus = next((modulus for modulus in _MODULI if modulus > last), math.inf)
        # A signed register wraps to the negative of its modulus.
        wrapped = modulus - last + value + modulus * (value < 0)
        if 0 <= wrapped <= COUNTER.wrap_steps * step:
            return wrapped
        return value if 0 <= value <= min(last / 2, max_increase) else 0.0
