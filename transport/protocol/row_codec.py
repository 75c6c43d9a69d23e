"""Lossy encoding of a micro-cluster table, in about three bytes per value.

A mean is quantized uniformly: it is a 16-bit number of steps above its channel's lower bound, and its
error is at most half a step. A standard deviation is quantized logarithmically to 8 bits, and its error
is at most 3%. Outliers are escaped and stored as float64, so they do not increase the step size.

>>> table = MicroClusters.from_readings(["pa"], np.array([[101325.25], [101327.5]]))
>>> unpack_rows(pack_rows([table])[0], ("pa",), newest_s=0.0).mean.ravel().tolist()
[101325.25, 101327.5]
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Annotated, Any

import msgspec
import numpy as np
lazy from numpy.typing import NDArray

from summaries.core.microclusters import MAX_ABS_VALUE, Floats, MicroClusters
from transport.limits import MAX_COUNT
from transport.protocol.schema import Count, InvalidMessageError

# An escape code means that the value is in `PackedRows.exact`.
_MEAN_ESCAPE_CODE = 0xFFFF
_SPREAD_ESCAPE_CODE = 0xFF
_CODES_PER_OCTAVE = 12
_UNIT_SPREAD_CODE = 48  # The code of a standard deviation of one step.
_STEPS_BY_SPREAD_CODE = np.r_[0.0, np.exp2((np.arange(1, 256) - _UNIT_SPREAD_CODE) / _CODES_PER_OCTAVE)]
# An upper bound on a mean's steps above its lower bound, plus its standard deviation's.
_MAX_STEPS = _MEAN_ESCAPE_CODE + float(_STEPS_BY_SPREAD_CODE[-1])
_MAX_MAGNITUDE = 4 * MAX_ABS_VALUE
# The quantized range extends past the interdecile range by at most this multiple of its width.
# The interdecile range therefore always has at least 1,000 steps.
_RANGE_EXTENSION_FACTOR = 16
_MIN_RELATIVE_STEP = 1e-15  # The relative rounding error in the means of a constant channel.
_MIN_EXPONENT = -1000  # Avoids subnormal float64 values.


class PackedRows(msgspec.Struct, omit_defaults=True, gc=False):
    """The wire form of a micro-cluster table. The field names are the keys in docs/formats.md."""

    weights: list[Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]]
    lows: bytes
    exponents: list[Annotated[int, msgspec.Meta(ge=_MIN_EXPONENT, le=-_MIN_EXPONENT)]]
    means: bytes
    spreads: bytes = b""
    """Omitted if all are zero, as when each row is one reading."""
    exact: bytes = b""
    missing: list[tuple[Count, list[Count]]] = []
    uncertainty: bytes = b""


def estimate_row_bytes(channel_count: int) -> int:
    """Return the typical encoded size of one row with `channel_count` channels."""
    return 1 + 3 * channel_count


def pack_rows(tables: Sequence[MicroClusters]) -> list[PackedRows | None]:
    """Return the wire form of each of `tables`, or None for an empty table.

    Tables of equal shape are quantized in one vectorized call.
    """
    tables_by_shape = defaultdict(list)
    for table in tables:
        tables_by_shape[table.mean.shape].append(table)
    packed = {shape: _pack_equal_shape_tables(group) for shape, group in tables_by_shape.items()}
    return [next(packed[table.mean.shape]) if len(table) else None for table in tables]


def unpack_rows(packed: PackedRows, channels: Sequence[str], *, newest_s: float) -> MicroClusters:
    """Return the table over `channels` that `packed` encodes, with `newest_s` as the time of every row.

    Raises:
        InvalidMessageError: The fields are inconsistent, or a value is out of range.
    """
    validate_rows(packed, channels)
    rows = unpack_row_batch([packed], channels)
    rows.newest[:] = newest_s
    return rows


def validate_rows(packed: PackedRows, channels: Sequence[str]) -> None:
    """Raise the error of `unpack_rows`, if any. Unless the values are near the limit, it decodes none."""
    row_count, channel_count = len(packed.weights), len(channels)
    if len(packed.exponents) != channel_count:
        raise InvalidMessageError(f"rows has {len(packed.exponents)} exponents for {channel_count} channels")
    mean_codes = unpack_array(packed.means, "<u2", (row_count, channel_count))
    if packed.spreads:
        unpack_array(packed.spreads, "u1", mean_codes.shape)
    values = unpack_array(packed.lows, "<f8", (channel_count,)).tolist()
    if packed.exact:
        exact_count = np.count_nonzero(mean_codes == _MEAN_ESCAPE_CODE)
        exact_count += packed.spreads.count(_SPREAD_ESCAPE_CODE)
        values += unpack_array(packed.exact, "<f8", (int(exact_count),)).tolist()
    if packed.missing:
        _unpack_counts(packed, np.array(packed.weights, np.float64), channel_count)
    if packed.uncertainty:
        uncertainty = unpack_array(packed.uncertainty, "<f8", (row_count,))
        if not ((uncertainty >= 0) & (uncertainty / MAX_ABS_VALUE**2 <= packed.weights)).all():
            raise InvalidMessageError("a row's uncertainty is negative, NaN or too large")
    if sum(map(abs, values)) + _MAX_STEPS * 2.0 ** max(packed.exponents, default=0) <= _MAX_MAGNITUDE:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        rows = unpack_row_batch([packed], channels)
        magnitudes: Floats = np.abs(rows.mean) + np.sqrt(rows.variance)
    if not (max_magnitude := magnitudes.max(initial=0.0)) <= _MAX_MAGNITUDE:  # Also rejects NaN.
        raise InvalidMessageError(f"a row has magnitude {max_magnitude:g}; the limit is {MAX_ABS_VALUE:g}")


def unpack_row_batch(batch: Sequence[PackedRows], channels: Sequence[str]) -> MicroClusters:
    """Return the concatenated rows of `batch`, at time 0. Each must have passed `validate_rows`."""
    lengths = [len(packed.weights) for packed in batch]
    shape = row_count, channel_count = sum(lengths), len(channels)
    weight = np.fromiter(chain.from_iterable([packed.weights for packed in batch]), np.float64, row_count)
    lows = unpack_array(b"".join([packed.lows for packed in batch]), "<f8", (len(batch), channel_count))
    steps = np.ldexp(1.0, np.array([packed.exponents for packed in batch], np.int32)).repeat(lengths, axis=0)
    mean_codes = unpack_array(b"".join([packed.means for packed in batch]), "<u2", shape)
    mean = mean_codes * steps
    mean += lows.repeat(lengths, axis=0)
    spread_bytes = b"".join([packed.spreads or bytes(len(packed.means) // 2) for packed in batch])
    spread_codes = unpack_array(spread_bytes, "u1", shape)
    spread = _STEPS_BY_SPREAD_CODE.take(spread_codes)
    spread *= steps
    count = weight.repeat(channel_count).reshape(shape)
    uncertainty, times = np.zeros(row_count), np.zeros(row_count)
    for packed, length, stop in zip(batch, lengths, accumulate(lengths), strict=True):
        part = slice(stop - length, stop)
        if packed.exact:
            exact = np.frombuffer(packed.exact, "<f8")
            is_exact_mean = mean_codes[part] == _MEAN_ESCAPE_CODE
            mean_count = np.count_nonzero(is_exact_mean)
            mean[part][is_exact_mean] = exact[:mean_count]
            spread[part][spread_codes[part] == _SPREAD_ESCAPE_CODE] = exact[mean_count:]
        if packed.missing:
            count[part] = _unpack_counts(packed, weight[part], channel_count)
            mean[part][count[part] == 0] = 0.0
        if packed.uncertainty:
            uncertainty[part] = np.frombuffer(packed.uncertainty, "<f8")
    spread *= spread
    spread *= count
    return MicroClusters(tuple(channels), weight, uncertainty, times, count, mean, spread)


def pack_floats(values: Floats) -> bytes:
    """Return `values` as little-endian float64, in row-major order."""
    return values.astype("<f8", copy=False).tobytes()


def unpack_array(data: bytes, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return a read-only array view of `data`. Raise InvalidMessageError if its size does not fit `shape`."""
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:
        raise InvalidMessageError(f"{len(data)} bytes are not a {dtype} array of shape {shape}") from error


def _pack_equal_shape_tables(tables: list[MicroClusters]) -> Iterator[PackedRows]:
    """Yield the wire form of each of `tables`. The array axes are (table, row, channel)."""
    weight, uncertainty, _, count, means, scatter = map(
        np.array, zip(*[table.get_arrays() for table in tables], strict=True)
    )
    missing = np.rint(weight[:, :, None] - count).astype(np.int64)
    if missing.any():
        # Fill missing means from the row with the channel's highest count, so they do not widen the range.
        means = np.where(count > 0, means, np.take_along_axis(means, count.argmax(1, keepdims=True), 1))
    divisor: Floats = np.where(count > 0, count, 1.0)
    spreads: Floats = np.sqrt(scatter / divisor)
    lows, exponents = _choose_quantization(means)
    steps = np.ldexp(1.0, exponents)[:, None]
    with np.errstate(over="ignore", divide="ignore"):
        mean_codes = np.rint((means - lows[:, None]) / steps)
        spread_codes = np.rint(np.log2(spreads / steps) * _CODES_PER_OCTAVE + _UNIT_SPREAD_CODE)
    is_exact_mean = (mean_codes < 0) | (mean_codes >= _MEAN_ESCAPE_CODE)
    is_exact_spread = spread_codes >= _SPREAD_ESCAPE_CODE
    mean_codes = np.where(is_exact_mean, _MEAN_ESCAPE_CODE, mean_codes).astype("<u2")
    spread_codes = spread_codes.clip(0, _SPREAD_ESCAPE_CODE).astype(np.uint8)
    weights, has_missing = np.rint(weight).astype(np.int64).tolist(), missing.any(axis=1).tolist()
    has_spreads, has_exact = spread_codes.any(axis=(1, 2)), (is_exact_mean | is_exact_spread).any(axis=(1, 2))
    for index, has_uncertainty in enumerate(uncertainty.any(axis=1)):
        exact = b""
        if has_exact[index]:
            exact = pack_floats(means[index][is_exact_mean[index]])
            exact += pack_floats(spreads[index][is_exact_spread[index]])
        yield PackedRows(
            weights[index],
            pack_floats(lows[index]),
            exponents[index].tolist(),
            mean_codes[index].tobytes(),
            spread_codes[index].tobytes() if has_spreads[index] else b"",
            exact,
            [
                (column, missing[index, :, column].tolist())
                for column, is_incomplete in enumerate(has_missing[index])
                if is_incomplete
            ],
            pack_floats(uncertainty[index]) if has_uncertainty else b"",
        )


def _choose_quantization(means: Floats) -> tuple[Floats, NDArray[np.int32]]:
    """Return each channel's lower bound and step exponent. Power-of-two steps keep integers exact."""
    sorted_means = np.sort(means, axis=1).swapaxes(0, 1)
    decile_index = (len(sorted_means) + 6) // 10
    lower_decile, upper_decile = sorted_means[decile_index], sorted_means[-1 - decile_index]
    extension = _RANGE_EXTENSION_FACTOR * (upper_decile - lower_decile)
    low = np.maximum(sorted_means[0], lower_decile - extension)
    high = np.minimum(sorted_means[-1], upper_decile + extension)
    min_step = _MIN_RELATIVE_STEP * np.abs(low) + 2.0**_MIN_EXPONENT
    return low, np.frexp(np.maximum((high - low) / (_MEAN_ESCAPE_CODE - 2), min_step))[1]


def _unpack_counts(packed: PackedRows, weight: Floats, channel_count: int) -> Floats:
    """Return the value count of each row and channel: the row's `weight` minus its missing count."""
    count = weight.repeat(channel_count).reshape(len(weight), channel_count)
    for column, missing in packed.missing:
        if column >= channel_count or len(missing) != len(weight):
            raise InvalidMessageError(
                f"missing has {len(missing)} counts for column {column} of a table of shape {count.shape}"
            )
        count[:, column] -= missing
    if packed.missing and (count < 0).any():
        raise InvalidMessageError("a row's missing count exceeds its weight")
    return count
