"""Tuned constants that affect the collector's results. Size limits and timeouts are beside their code."""

from dataclasses import dataclass

from summaries.units import DAY_S, HOUR_S


@dataclass(frozen=True, slots=True)
class AnalysisParameters:
    """Time resolution and row limits of a group's analysis."""

    max_clustered_rows: int = 2048
    """Rows are compressed to this count, which a `Sketch` holds without coarsening its grid."""
    min_bucket_count: int = 7
    """The analysis reads the coarsest roll-up level that yields at least this many time buckets."""
    short_range_bucket_count: int = 12
    """Bucket count of a range that is too short for any roll-up level."""
    max_last_bucket_splits: int = 24
    """The last bucket is subdivided to expose recent changes, by at most this factor to limit noise."""
    min_bucket_readings: int = 60
    """A bucket with fewer readings per stream is merged into its predecessor."""
    max_period_misalignment: float = 0.15
    """Buckets are joined into one period until its bounds differ between streams by this fraction or less."""
    peer_history_s: float = 7 * DAY_S
    """For a shorter range, this much earlier data shows the peer comparison what is usual."""
    max_mode_match_deviations: float = 2.0
    """A gateway's mode whose centre is in no group mode maps to the nearest within this many deviations."""
    max_mode_part_deviations: float = 3.0
    """A group mode within this many deviations of a gateway's mode is a part of it."""
    min_mode_part_separation: float = 5.0
    """Two such parts are distinct if a channel separates them by this many times their summed deviations."""
    min_mode_vote_readings: int = 1200
    """A stream with fewer readings cannot resolve close modes, so its own modes merge none of the group's."""
    max_cohort_streams: int = 256
    """A larger group is divided into cohorts of about half of this many streams, up to this many."""
    max_group_values: int = 500_000
    """Limit on rows × channels in memory for one cohort. Above it, each stream's rows are compressed."""
    stream_partition_bounds: tuple[int, int] = (12, 1024)
    """Minimum and maximum rows per bucket of a compressed stream."""
    min_codebook_streams: int = 48
    """From this many streams, they are compressed with one codebook."""
    codebook_candidate_count: int = 5
    """The codebook is chosen from the first streams, this many."""
    codebook_radius_deviations: float = 5.0
    """A row that is further from the codebook in any channel, as in a fault, is kept apart."""
    max_transition_fraction: float = 0.002
    """A far row with at most this fraction of its bucket's readings is summed with others like it."""
    max_unsummed_fraction: float = 0.05
    """If at most this fraction of a stream's rows are far and heavier, each is a part of its own."""


@dataclass(frozen=True, slots=True)
class RefreshParameters:
    """When stored analyses are computed again, and how many are kept."""

    cooldown_factor: float = 4.0
    """Work that takes t CPU seconds is not repeated for this many times t."""
    min_cooldown_cost_s: float = 0.25
    """Work that takes less has no cooldown."""
    max_age_s: float = 300.0
    """A relative range such as "1d" is analyzed again after this time, even if the store is unchanged."""
    max_stored_ranges: int = 12
    """The number of ranges whose results the store keeps, besides that of all time."""
    sketch_save_growth: float = 1.1
    """A group's sketch is saved again when its reading count has grown by this factor."""


@dataclass(frozen=True, slots=True)
class EventScopeParameters:
    """Thresholds that decide whether a peer has visited the operating point of an event."""

    concurrency_window_s: float = 6 * HOUR_S
    """Changes within this time are assumed to have a common cause, such as weather or a firmware update."""
    max_peer_delay_s: float = DAY_S
    """A peer that first reaches the point later than this after the event is not counted."""
    radius_deviations: float = 3.0
    """Per-channel radius around the point, in pooled within-mode standard deviations."""
    min_peer_readings: int = 5
    """Readings that a peer needs inside the radius."""
    max_event_count: int = 200
    """Events classified per group, open ones first. Each costs one pass over the group's rows."""


@dataclass(frozen=True, slots=True)
class GatewayHealthParameters:
    """Thresholds at which a gateway is overdue or has an issue."""

    missed_report_count: int = 3
    """A gateway is overdue after this many report intervals plus `overdue_margin_s` with no report."""
    overdue_margin_s: float = 900
    max_report_timeout_s: float = 26 * HOUR_S
    """Upper bound of that timeout. A gateway with readings sends a report or a heartbeat daily."""
    interval_decay_s_per_s: float = 0.25
    """Decay rate of the peak-hold estimate of the report interval. Starts and events shorten intervals."""
    broker_shutdown_s: float = 10
    """A last will this shortly before a broker outage came from the broker's own shutdown."""
    reconnect_timeout_s: float = 180
    """The time for gateways to return after a broker outage: three times their longest backoff."""
    min_disk_free_bytes: int = 50_000_000
    max_cpu_temperature_c: float = 85.0
    clock_tolerance_s: float = 600
    """A clock that is further ahead of the collector's is an issue."""
    quarantine_issue_s: float = 7 * DAY_S
    """How long a quarantined report remains an issue."""


@dataclass(frozen=True, slots=True)
class StreamMetricsParameters:
    """Bounds on the cardinality of /metrics. A stream has at most 178 series, and typically about 35."""

    default_max_streams: int = 500
    max_channels: int = 32
    max_modes: int = 16
    max_counters: int = 16


ANALYSIS = AnalysisParameters()
REFRESH = RefreshParameters()
EVENT_SCOPE = EventScopeParameters()
GATEWAY_HEALTH = GatewayHealthParameters()
STREAM_METRICS = StreamMetricsParameters()
