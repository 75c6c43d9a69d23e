"""The tuned constants of stream processing. The fault detector's are in `summaries.novelty`."""

import msgspec

from summaries.units import DAY_S, HOUR_S


class ModelParameters(msgspec.Struct, frozen=True):
    """When a stream's model is updated and reclustered."""

    min_batching_delay_s: float = 2.0
    """How long live readings stay pending. An update takes about 1 ms, however small the batch."""
    batching_delay_per_stream_s: float = 0.4
    min_cooldown_s: float = 10.0
    """The time between reclusterings. With the next value, it keeps clustering within 1% of a core."""
    cooldown_per_stream_s: float = 1.5
    recluster_growth_factor: int = 6
    """A reading count that has grown by this factor overrides the cooldown."""
    report_growth_factor: int = 2
    """The same at a report, which may be the last one after a burst of readings."""
    min_cluster_readings: int = 5
    deferred_cluster_readings: int = 100
    """Below this count, clustering waits until the age plus `age_offset_s` is a third of the cooldown."""
    age_offset_s: float = 15.0


class VoteParameters(msgspec.Struct, frozen=True):
    """The majority votes on the current mode and the current label."""

    window_s: float = 60.0
    min_votes: int = 4
    max_votes: int = 600
    majority_fraction: float = 0.75
    """The fraction of the votes that another mode needs to replace the current one."""
    label_votes: int = 9


class ScheduleParameters(msgspec.Struct, frozen=True):
    """When intervals close."""

    initial_delays_s: tuple[float, ...] = (15.0, 60.0, DAY_S, 3 * DAY_S)
    """A new stream reports early, so that a new user sees data, and a collector learns a slow interval."""
    event_delay_s: float = 2.0
    """The delay from an event to its report, so that a burst of events shares one report."""
    min_event_report_gap_s: float = 30.0
    csv_time_bytes: int = 20
    """With `csv_value_bytes`, the size of a reading as CSV: the reference for compression ratios."""
    csv_value_bytes: int = 6
    compression_ratio: float = 4.0
    """An interval closes once its report is this many times smaller than its readings."""
    relaxed_compression_ratio: float = 1.5
    """The ratio that suffices at an age within `relaxed_age_range_s`."""
    relaxed_age_range_s: tuple[float, float] = (HOUR_S, DAY_S)
    max_age_s: float = 4 * DAY_S
    """A report takes at least 75 bytes a channel, which is half a day of hourly readings as CSV."""
    max_lateness_s: float = 10.0
    """A reading that is further behind its stream's clock is put in an interval by its own timestamp."""
    clock_slew_rate: float = 0.1
    """How much slower than the gateway's a stream's clock can run, to follow delayed readings."""
    streams_per_phase: int = 25
    """The number of streams that close in the same second: about as many as fill one report."""


class EvictionParameters(msgspec.Struct, frozen=True):
    """Which stream a new one may replace when the memory pool is full."""

    established_readings: int = 30
    """A passing device sends fewer, in one burst."""
    recurring_readings: int = 3
    """With this many readings, over `recurring_duration_s`, a slow stream is established too."""
    recurring_duration_s: float = 600.0
    idle_timeout_s: float = 7 * DAY_S
    """The silence after which an established stream can be evicted."""
    transient_idle_timeout_s: float = 900.0
    """The silence after which a transient stream yields even to a device's first reading."""
    min_reuse_delay_s: float = 0.5
    """Readings that are closer together are repeats of one radio transmission."""
    checkpoint_resolution_s: float = DAY_S
    max_rejected_devices: int = 512
    max_logged_devices: int = 20
    """For each six hours, once for all rejected devices and once for those with `recurring_readings`."""
    retry_interval_s: float = 60.0
    """The delay after a search that found no idle stream."""


MODEL = ModelParameters()
VOTE = VoteParameters()
SCHEDULE = ScheduleParameters()
EVICTION = EvictionParameters()
