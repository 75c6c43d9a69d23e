"""Validates the arguments of `Sketch`, and converts readings and times to float arrays.

Every function raises ValueError for invalid input. Data frames are detected by duck typing, so pandas is
never imported.

>>> validate_readings({"rh": 40, "temp_c": None}, ("temp_c", "rh")).tolist()
[[nan, 40.0]]
>>> validate_times(np.array(["1970-01-01T00:01"], "datetime64[m]"), 1).tolist()
[60.0]
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import numpy as np

from summaries.core.microclusters import Floats

MAX_SKETCH_CHANNELS = 4096
# Past the year 30,000. It rejects Unix times in milliseconds or nanoseconds, which would decay all weight.
MAX_TIME_S = 1e12


def validate_channels(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` as a tuple of 1 to `MAX_SKETCH_CHANNELS` distinct strings."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ValueError(f"channels must be a list of names, like ['temp_c', 'rh'], not {names!r}")
    channels = tuple(names)
    if not 1 <= len(channels) <= MAX_SKETCH_CHANNELS:
        raise ValueError(f"a sketch takes 1 to {MAX_SKETCH_CHANNELS} channels, not {len(channels)}")
    seen = set()
    for name in channels:
        if not isinstance(name, str):
            raise ValueError(f"a channel's name must be text, not {name!r}")
        if name in seen:
            raise ValueError(f"the channel {name!r} is named twice")
        seen.add(name)
    return tuple(map(str, channels))


def validate_half_life(half_life_s: object) -> float | None:
    """Return `half_life_s` as a positive float, or None for the default."""
    if half_life_s is None:
        return None
    if not (isinstance(half_life_s, int | float | np.number) and half_life_s > 0):
        raise ValueError(f"half_life_s must be a number of seconds above 0, not {half_life_s!r}")
    return float(half_life_s)


def validate_readings(readings: Any, channels: tuple[str, ...]) -> Floats:
    """Return `readings` as an (n, d) array. Frames and dicts are read by name, other input by position."""
    if not isinstance(readings, np.ndarray):
        readings = _order_by_channel(readings, channels)
    values = _convert_to_floats(readings, "readings")
    if values.ndim == 2 and values.shape[1] == len(channels):
        return values
    if values.ndim < 2 and (len(channels) == 1 or values.size in (0, len(channels))):
        return values.reshape(-1, len(channels))
    raise ValueError(
        f"readings must have shape (n, {len(channels)}) or ({len(channels)},), "
        f"a value for each channel, not {values.shape}"
    )


def validate_times(times: Any, reading_count: int) -> Floats:
    """Return `times` as `reading_count` values in seconds. A scalar is broadcast."""
    seconds = _convert_to_seconds(times)
    if seconds.shape not in ((), (reading_count,)):
        raise ValueError(
            f"times must have one entry for each of the {reading_count} readings, not {seconds.shape}"
        )
    if seconds.size and not (max_time_s := np.abs(seconds).max()) < MAX_TIME_S:
        if np.isfinite(max_time_s):
            raise ValueError(f"times must be in seconds, and {max_time_s:g} is too large; is it in ms or ns?")
        raise ValueError("times must all be known and finite; drop the readings that have no time")
    return seconds if seconds.ndim else np.full(reading_count, seconds)


def validate_uncertainty(uncertainty: Any, shape: tuple[int, ...]) -> Floats:
    """Return `uncertainty` as an index for each reading (n,), or as a variance for each value, of `shape`."""
    array = _convert_to_floats(uncertainty, "uncertainty")
    if array.shape not in ((), shape[:1], shape, (1, shape[1])):
        raise ValueError(
            f"uncertainty must be an index for each reading {shape[:1]}, or variances "
            f"of shape {shape} or {(1, shape[1])}, not {array.shape}"
        )
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError("uncertainty must be finite, and not negative")
    return np.broadcast_to(array, shape if array.ndim == 2 else shape[:1])


def _order_by_channel(readings: Any, channels: tuple[str, ...]) -> Any:
    if isinstance(readings, list | tuple):
        if readings and isinstance(readings[0], Mapping):
            return [_order_by_channel(reading, channels) for reading in readings]
        return readings
    if hasattr(readings, "columns"):
        if not any(isinstance(name, str) for name in readings.columns):
            return readings
        if missing_names := [name for name in channels if name not in readings.columns]:
            raise ValueError(f"the frame has no column {missing_names[0]!r}; it has {list(readings.columns)}")
        return np.column_stack(
            [_convert_to_floats(readings[name], f"the column {name!r}") for name in channels]
        )
    if hasattr(readings, "keys") and any(name in readings for name in channels):
        columns = [_convert_to_floats(readings.get(name), f"the channel {name!r}") for name in channels]
        return np.stack(np.broadcast_arrays(*columns), axis=-1)
    if isinstance(readings, Mapping):
        raise ValueError(f"the reading has none of the channels {list(channels)}; it has {list(readings)}")
    return readings


def _convert_to_floats(numbers: Any, argument_name: str) -> Floats:
    # Detect a masked array without importing numpy.ma.
    if isinstance(numbers, np.ndarray) and hasattr(numbers, "filled"):
        numbers = numbers.astype(np.float64).filled(np.nan)  # type: ignore[attr-defined]
    if getattr(getattr(numbers, "dtype", None), "kind", "f") in "cmM":
        raise ValueError(f"{argument_name} must hold real numbers, not {numbers.dtype}")
    try:
        return np.asarray(numbers, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{argument_name} must hold numbers, in rows of equal length: {error}") from None


def _convert_to_seconds(times: Any) -> Floats:
    if isinstance(times, datetime):
        return np.array(times.timestamp())
    if isinstance(times, list | tuple) and times and all(isinstance(time, datetime) for time in times):
        return np.array([time.timestamp() for time in times])
    timestamps = np.array(times) if isinstance(times, list | tuple) else times
    match getattr(getattr(timestamps, "dtype", None), "kind", "f"):
        case "M":
            elapsed = np.asarray(timestamps, "datetime64[us]") - np.datetime64(0, "us")
        case "m":
            elapsed = np.asarray(timestamps)
        case _:
            return _convert_to_floats(timestamps, "times")
    return np.asarray(elapsed / np.timedelta64(1, "s"), np.float64)
