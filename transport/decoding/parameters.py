"""The tuned thresholds of format detection. Changing one can change the decoded readings."""

import msgspec


class TableParameters(msgspec.Struct, frozen=True):
    """Thresholds for detecting a table and inferring its schema."""

    initial_row_count: int = 2
    """Consecutive rows of equal width that establish a schema without a header."""
    change_row_count: int = 3
    """Consecutive rows of a different width that replace the schema."""
    single_column_row_count: int = 5
    """Replaces both counts for single numbers, which are often status codes or truncated lines."""
    max_header_candidate_count: int = 8
    """Lines of text that are retained as possible headers."""
    max_preamble_row_count: int = 40
    """Rows such as "Interval,600" at the start of a file that can be discarded as logger settings."""
    max_aligned_column_count: int = 64
    """The widest table in which shifted columns are searched for. The search is quadratic in the width."""
    decimal_sample_row_count: int = 50
    """Rows that are examined for evidence of the decimal mark."""
    max_hexadecimal_gap_rows: int = 50
    """Two hexadecimal cells this close together show that a column is hexadecimal, and not corrupted."""
    epoch_range_s: tuple[float, float] = (1.5e9, 2.2e9)
    """A column without a time name holds epoch values only if they are in this range, 2017 to 2039."""


class CounterParameters(msgspec.Struct, frozen=True):
    """Thresholds for classifying a column as a monotonic counter."""

    sample_row_counts: frozendict[str, int] = frozendict(live=16, file=64, payload=1)
    """Rows of a device that are sampled before its candidates are classified, by input kind."""
    min_sample_count: int = 5
    """Values required to classify a column as a row number or a clock."""
    max_decrease_count: int = 3
    """The tolerance for decreases, which restarts and daily resets cause."""
    decrease_decay_per_row: float = 0.02
    """The amount by which each increasing row reduces the decrease score."""
    min_clock_step: int = 100
    """The median step from which a column is a millisecond clock, which may jitter and reset at any time."""
    step_tolerance: tuple[float, float] = (0.1, 0.8)
    """(relative deviation from the median step, minimum fraction of steps within that deviation)."""
    clock_step_tolerance: tuple[float, float] = (0.5, 0.65)
    """Replaces `step_tolerance` for a millisecond clock."""
    buffer_timeout_s: float = 5.0
    """The time for which live rows are buffered while a candidate is unclassified."""
    reset_fraction: float = 0.1
    """A total that falls to this fraction of its previous value, or less, has been reset."""
    reset_weight: float = 0.25
    """The number of decreases that a reset of a total counts as."""
    min_hinted_increase_count: int = 3
    """Increases required in the sample of a column whose name only suggests a total, such as `E1`."""
    trend_row_count: int = 180
    """Rows in which a column with an unknown name must behave as a total. It is below the stuck detector's
    warm-up, so that the channel's removal raises no event."""
    min_increase_count: int = 40
    """Increases required in those rows."""
    min_increases_per_reset: int = 8


class SentinelParameters(msgspec.Struct, frozen=True):
    """The values that are presumed to indicate a missing value."""

    values: tuple[float, ...] = (
        *(-127.0, -128.0, -200.0, -999.0, -999.9, -9999.0, -99999.0, 999.9, 9999.0, 9999.9, 99999.0, 9.9e37),
        # The limits of 16-bit registers, at the usual scales, and of 32-bit ones.
        *(32767.0, 3276.7, 327.67, -32768.0, -3276.8, -327.68, -32767.0, 65535.0, 6553.5, 655.35),
        *(2.0**31 - 1, -(2.0**31), 2.0**32 - 1),
        # The limit of a 32-bit float as it is usually printed, SCPI's NaN, and a weather logger's marker.
        *(3.4028234663852886e38, 3.4028235e38, 3.402823e38, 3.40282e38, -3.4028235e38, -3.402823e38),
        *(9.91e37, -99.9),
        # The markers of other loggers and of netCDF, absolute zero, and a missing DS18B20 in °F.
        *(-99.0, -99.99, -999.99, -9999.9, -6999.0, -7999.0, 1e30, 9.96921e36, -273.15, -196.6, -3276.7),
    )
    power_on_temperature: float = 85.0
    """What a DS18B20 reads after a reset. It is a sentinel only in a channel that may be a temperature."""
    relative_tolerance: float = 0.25
    """A sentinel is a valid value of a channel that has another value within this fraction of it."""
    invalid_temperatures: tuple[float, ...] = (
        *(-127.0, -128.0, -999.0, -999.9, -9999.0, -99999.0, -32768.0, -32767.0, -3276.8, -327.68),
        *(32767.0, 3276.7, 65535.0, 6553.5, 2.0**31 - 1, -(2.0**31), 2.0**32 - 1),
    )
    """Masked without history, in a channel that is named as a temperature."""


class SeriesParameters(msgspec.Struct, frozen=True):
    """Thresholds for detecting the key column of a long-format file from its timestamps."""

    min_rows_per_key: int = 3
    """A column with fewer rows per distinct value is a message id or free text."""
    min_explained_fraction: float = 0.9
    """The fraction of the repeated or restarted timestamps at which the key must change."""
    min_stalled_fraction: float = 0.3
    """The fraction of the key's changes at which the timestamp must repeat or restart."""
    min_interleaved_fraction: float = 0.2
    """The fraction of the rows at which a likely key must change, if the timestamps are no evidence."""
    numeric_key_row_count: int = 512
    """Rows that are examined for a channel of integers that is a key."""
    min_cycle_count: int = 4
    """The number of times that such a channel must take each of its values in those rows."""
    max_unnamed_key_count: int = 8
    """With more values, and only the other channels as evidence, it may be the step of a sweep."""
    max_examined_table_count: int = 32
    max_address: int = 255
    """A channel with a larger value is no key."""
    live_sample_row_count: int = 128
    """Live rows that are examined for a key, from a change of its value on."""
    live_sample_channel_count: int = 8
    live_sample_growth: float = 1.25
    """The factor by which a live sample grows between two examinations."""
    max_live_sample_count: int = 8


class HoldParameters(msgspec.Struct, frozen=True):
    """Constants for joining partial updates into readings."""

    max_catch_up_tick_count: int = 10
    """After a longer stall, the values during the stall are unknown, so no more samples are generated."""
    peak_step_factor: float = 6.0
    """A replaced value is a spike if it is this many mean steps outside the samples on either side."""
    step_smoothing: float = 1 / 64
    """The weight of each new step in the exponential mean of the steps between samples."""
    join_timeout_s: float = 65.0
    """The time for which a live reading waits for its remaining channels. Many sensors report each minute."""


class ProtocolLimits(msgspec.Struct, frozen=True):
    """Bounds on the state of the protocol parsers. Each is several times what its specification allows."""

    max_telegram_chars: int = 16_384
    max_block_line_count: int = 64
    max_block_line_chars: int = 128


class FileParameters(msgspec.Struct, frozen=True):
    """Limits for the file formats that are read whole."""

    max_document_bytes: int = 128 * 2**20
    max_workbook_bytes: int = 2**30
    """The size after decompression."""
    min_sheet_fraction: float = 0.25
    """A sheet with at most this fraction of the largest sheet's numeric rows holds notes or a summary."""


SERIES_PARAMETERS = SeriesParameters()
HOLD_PARAMETERS = HoldParameters()
PROTOCOL_LIMITS = ProtocolLimits()
FILE_PARAMETERS = FileParameters()
TABLE_PARAMETERS = TableParameters()
COUNTER_PARAMETERS = CounterParameters()
SENTINEL_PARAMETERS = SentinelParameters()
