"""Half-open time ranges, and parsing of their bounds.

>>> TimeRange.parse("1h", None, now_s=10_000.0).since_s
6400.0
"""

import math
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, Self

from summaries.units import DAY_S, parse_seconds
from transport.errors import UserError
from transport.limits import MAX_TIMESTAMP_S, MIN_TIMESTAMP_S

# A smaller number is more likely a year or a day count than a Unix timestamp.
_MIN_UNIX_S = 1e8


@dataclass(frozen=True, slots=True)
class TimeRange:
    """The interval [`since_s`, `until_s`) in Unix seconds. A bound of None is unbounded."""

    since_s: float | None = None
    until_s: float | None = None

    @classmethod
    def parse(cls, since: str | None, until: str | None, *, now_s: float) -> Self:
        """Parse each bound as ISO 8601, Unix seconds, "now", or a duration before `now_s` such as "7d".

        The same date in both bounds selects that day.

        Raises:
            UserError: A bound is invalid, or `since` is not before `until`.
        """
        since_s, until_s = (_parse_time(text.strip(), now_s) if text else None for text in (since, until))
        if since_s is not None and since == until and re.fullmatch(r"\d{4}-\d\d-\d\d", since or ""):
            until_s = since_s + DAY_S
        if since_s is not None and until_s is not None and since_s >= until_s:
            raise UserError(f"The range from {since} to {until} is empty. Put the earlier time first.")
        return cls(since_s, until_s)

    def shrink_to_buckets(self, width_s: float) -> Self:
        """Return the range with its bounds rounded inward to multiples of `width_s`."""
        return type(self)(
            None if self.since_s is None else math.ceil(self.since_s / width_s) * width_s,
            None if self.until_s is None else math.floor(self.until_s / width_s) * width_s,
        )

    def subtract_range(self, inner: TimeRange) -> list[TimeRange]:
        """Return the parts of this range before and after `inner`, a result of `shrink_to_buckets`."""
        if inner.since_s is not None and inner.until_s is not None and inner.since_s >= inner.until_s:
            return [self]
        parts = TimeRange(self.since_s, inner.since_s), TimeRange(inner.until_s, self.until_s)
        return [part for part in parts if part.since_s != part.until_s]

    def compute_previous(self, now_s: float) -> Self:
        """Return the range of equal duration that ends at `since_s`. `now_s` replaces a missing `until_s`."""
        until_s = now_s if self.until_s is None else self.until_s
        if self.since_s is None or self.since_s >= until_s:
            raise UserError(
                "To compare with the range before, give this one a start in the past, such as 7d."
            )
        return type(self)(max(2 * self.since_s - until_s, MIN_TIMESTAMP_S), self.since_s)


class TimeRangeQuery(NamedTuple):
    """Unparsed bounds. As a cache key, a range that moves with time, such as "7d", keeps one entry."""

    since: str | None = None
    until: str | None = None
    is_previous: bool = False
    """Whether the query is for the range of equal duration that precedes the bounds."""

    def parse(self) -> TimeRange:
        now_s = time.time()
        time_range = TimeRange.parse(self.since, self.until, now_s=now_s)
        return time_range.compute_previous(now_s) if self.is_previous else time_range


def _parse_time(text: str, now_s: float) -> float:
    try:
        time_s = _parse_unix_seconds(text, now_s)
    except ValueError:
        time_s = math.nan
    if not MIN_TIMESTAMP_S <= time_s <= MAX_TIMESTAMP_S:
        raise UserError(
            f"{text[:60]!r} is not a time. Write it like 2027-01-05, 2027-01-05T14:30 (UTC unless it "
            "has an offset), or 7d for seven days ago."
        )
    return time_s


def _parse_unix_seconds(text: str, now_s: float) -> float:
    if text == "now":
        return now_s
    if text.replace(".", "", 1).isdecimal() and float(text) >= _MIN_UNIX_S:
        return float(text)
    if text[-1:].isalpha() and ":" not in text:
        return now_s - parse_seconds(text.removeprefix("-"))
    parsed = datetime.fromisoformat(text)
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
