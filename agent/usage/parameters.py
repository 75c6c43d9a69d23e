"""The tuned constants of usage measurement."""

import msgspec

from summaries.units import DAY_S


class MeterParameters(msgspec.Struct, frozen=True):
    """Which steps between readings are gaps, and which readings belong to a transition."""

    min_gap_s: float = 60.0
    max_hold_s: float = 4 * DAY_S
    """A longer step is always a gap. A load that reports only on change may be off for a long weekend."""
    gap_factor: float = 6.0
    gap_deviations: float = 4.0
    """A gap is `gap_factor` times a step that is this many deviations above the mode's mean, in log space."""
    step_window: int = 1000
    """The effective length of each mode's moving averages, in steps."""
    max_mode_count: int = 32
    """The number of recently seen modes that keep such averages."""
    max_ramp_readings: int = 3
    """Up to this many consecutive readings with no mode, such as an inrush, count for the next mode."""
    max_ramp_step_ratio: float = 2.0
    """Unless the step after such a reading is this many times the step before it: then it was held."""
    transition_weight: float = 1e-6
    """The weight of a transition in a mode's consumption rate: it matters only without other steps."""


class CounterParameters(msgspec.Struct, frozen=True):
    """How discontinuities of a running total are classified. A step is the largest regular increase."""

    jump_steps: float = 1000.0
    """A larger increase needs confirmation by the next value."""
    jitter_steps: float = 10.0
    jitter_fraction: float = 0.01
    """A decrease within both `jitter_steps` and this fraction of the value is rounding noise."""
    wrap_steps: float = 2.0
    """A decrease is a wrap if a modulus explains it as an increase of at most this many steps."""


METER = MeterParameters()
COUNTER = CounterParameters()
