"""A cost model of the uplink, and a token bucket that keeps its monthly traffic within a budget.

One token is one byte on the wire. The bucket's capacity plus a month of refill is less than the budget,
so the limit holds for any 31 days, whenever the billing period starts.

>>> round(estimate_monthly_bytes(payload_bytes=2_000, message_count=1, duration_s=300) / 1e6)
25
"""

import msgspec

from agent.streams.report_schedule import ReportPolicy
from agent.streams.reports import DEFAULT_ROWS_BYTES, compute_max_rows, estimate_report_bytes
from transport.errors import UserError

MONTH_S = 31 * 86_400.0
_MIN_BUDGET_BYTES = 3_000_000
_UNLIMITED_BYTES = 10**15
_DEFAULT_KEEPALIVE_S = 240
_MAX_KEEPALIVE_S = 1200  # The maximum that AWS IoT accepts.


class WireCosts(msgspec.Struct, frozen=True):
    """The protocol overhead of MQTT over TLS, in both directions."""

    message_bytes: int = 260
    """The topic, MQTT and TLS headers, the broker's acknowledgement, and the TCP/IP headers of both."""
    segment_fraction: float = 0.08
    """Headers and acknowledgements for each further 1,400 bytes, as a fraction of the payload."""
    ping_bytes: int = 210
    connection_bytes: int = 10_000
    """The TLS handshake, subscriptions and the status."""
    query_bytes_per_hour: int = 900


class BudgetParameters(msgspec.Struct, frozen=True):
    """The allocation of a monthly budget."""

    capacity_fraction: float = 0.06
    refill_fraction: float = 0.92
    """With the capacity, this leaves 2% for bytes that are metered only after they are sent."""
    keepalive_fraction: float = 0.1
    report_fraction: float = 0.85
    """Of the refill that remains after idle traffic. The rest is for backlog, state and events."""
    max_full_size_interval_s: float = 1800.0
    """If the report interval would be longer than this, reports get half as many rows."""


_COSTS = WireCosts()
_PARAMETERS = BudgetParameters()


def estimate_monthly_bytes(
    *,
    payload_bytes: float,
    message_count: float,
    duration_s: float,
    keepalive_s: float = _DEFAULT_KEEPALIVE_S,
) -> float:
    """Return the monthly wire bytes of `message_count` messages, `payload_bytes` in all, per `duration_s`."""
    traffic_rate = _estimate_wire_bytes(payload_bytes, message_count) / duration_s
    return MONTH_S * (traffic_rate + _estimate_idle_rate(keepalive_s))


def plan_monthly_bytes(
    channel_counts: list[int], *, report_every_s: float | None = None, budget_bytes: int | None = None
) -> float:
    """Return the monthly wire bytes of streams with `channel_counts` that report in every interval.

    Raises:
        UserError: `budget_bytes` is below the minimum.
    """
    policy, budget = ReportPolicy(report_every_s), UplinkBudget(budget_bytes)
    budget.fit_report_policy(policy, channel_counts)
    return estimate_monthly_bytes(
        payload_bytes=_estimate_interval_bytes(channel_counts, policy.rows_bytes),
        message_count=1,
        duration_s=policy.interval_s,
        keepalive_s=budget.keepalive_s,
    )


class UplinkBudget:
    """A token bucket for uplink bytes, with a reserve for urgent messages.

    Args:
        budget_bytes: The monthly limit, or None for no limit.
        saved_bytes: The balance from `checkpoint_balance` in the previous run. None starts full.
        now_s: The gateway time of that balance.

    Raises:
        UserError: `budget_bytes` is too small to keep a connection open.
    """

    def __init__(
        self, budget_bytes: int | None, saved_bytes: float | None = None, *, now_s: float = 0.0
    ) -> None:
        if budget_bytes is not None and budget_bytes < _MIN_BUDGET_BYTES:
            raise UserError(
                f"An uplink budget of {budget_bytes:,} bytes a month is too small to keep a connection open. "
                f"Give at least {_MIN_BUDGET_BYTES // 10**6}MB."
            )
        self.is_limited = budget_bytes is not None
        budget_bytes = budget_bytes or _UNLIMITED_BYTES
        self.capacity_bytes = capacity_bytes = _PARAMETERS.capacity_fraction * budget_bytes
        ping_interval_s = MONTH_S * _COSTS.ping_bytes / (_PARAMETERS.keepalive_fraction * budget_bytes)
        self.keepalive_s = round(min(max(ping_interval_s, _DEFAULT_KEEPALIVE_S), _MAX_KEEPALIVE_S))
        self.can_connect = True
        self._refill_bytes_per_s = _PARAMETERS.refill_fraction * budget_bytes / MONTH_S
        self._balance_bytes = capacity_bytes if saved_bytes is None else min(saved_bytes, capacity_bytes)
        self._reserve_bytes = capacity_bytes / 4
        self._checkpoint_margin_bytes = min(4 * _COSTS.connection_bytes, capacity_bytes / 8)
        self._saved_bytes = self._balance_bytes
        self._metered_bytes = 0
        self._unmetered_bytes = 0.0
        self._refilled_s = now_s
        self.refill_tokens(now_s)

    @property
    def needs_checkpoint(self) -> bool:
        """Whether the balance is below the saved one, so that a power cut would refund spent bytes."""
        return self.is_limited and self._balance_bytes < self._saved_bytes

    @property
    def has_recovered(self) -> bool:
        """Whether the balance is above twice the reserve."""
        return self._balance_bytes > 2 * self._reserve_bytes

    def checkpoint_balance(self, *, is_final: bool) -> float | None:
        """Return the balance to save. Unless `is_final`, it excludes a margin for use until the next save."""
        margin_bytes = 0 if is_final or not self.can_connect else self._checkpoint_margin_bytes
        self._saved_bytes = self._balance_bytes - margin_bytes
        return self._saved_bytes if self.is_limited else None

    def refill_tokens(self, now_s: float) -> None:
        """Add the tokens accrued until `now_s`, and update `can_connect`."""
        elapsed_s, self._refilled_s = now_s - self._refilled_s, now_s
        refill_bytes = elapsed_s * self._refill_bytes_per_s
        self._balance_bytes = min(self._balance_bytes + refill_bytes, self.capacity_bytes)
        # Without this hysteresis, handshakes would consume the whole refill.
        self.can_connect = self._balance_bytes > (0 if self.can_connect else 3 * _COSTS.connection_bytes)

    def can_send(self, payload_bytes: int, *, is_urgent: bool) -> bool:
        """Whether the balance covers a message of `payload_bytes`. Only an urgent one can use the reserve."""
        min_balance_bytes = _COSTS.connection_bytes if is_urgent else self._reserve_bytes
        return self._balance_bytes - _estimate_wire_bytes(payload_bytes) >= min_balance_bytes

    def charge_message(self, payload_bytes: int) -> None:
        """Subtract the estimated wire size of a message of `payload_bytes`."""
        wire_bytes = _estimate_wire_bytes(payload_bytes)
        self._balance_bytes -= wire_bytes
        self._unmetered_bytes += wire_bytes

    def record_wire_bytes(self, total_bytes: int) -> None:
        """Subtract what the link's `total_bytes` has beyond the estimates: pings, handshakes and retries."""
        new_bytes, self._metered_bytes = max(total_bytes - self._metered_bytes, 0), total_bytes
        self._balance_bytes -= max(new_bytes - self._unmetered_bytes, 0)
        self._unmetered_bytes = max(self._unmetered_bytes - new_bytes, 0)

    def fit_report_policy(self, policy: ReportPolicy, channel_counts: list[int]) -> None:
        """Fit the interval and report size of `policy` to the budget, for streams with `channel_counts`."""
        rate = _PARAMETERS.report_fraction * (
            self._refill_bytes_per_s - _estimate_idle_rate(self.keepalive_s)
        )
        max_interval_s = max(_PARAMETERS.max_full_size_interval_s, policy.requested_interval_s or 0)
        for rows_bytes in (DEFAULT_ROWS_BYTES, DEFAULT_ROWS_BYTES // 2):
            policy.rows_bytes = rows_bytes
            wire_bytes = _estimate_wire_bytes(_estimate_interval_bytes(channel_counts, rows_bytes))
            policy.budget_interval_s = wire_bytes / rate
            if policy.budget_interval_s <= max_interval_s:
                return


def _estimate_wire_bytes(payload_bytes: float, message_count: float = 1) -> float:
    return payload_bytes * (1 + _COSTS.segment_fraction) + message_count * _COSTS.message_bytes


def _estimate_interval_bytes(channel_counts: list[int], rows_bytes: int) -> int:
    """Return the payload bytes of one full-size report from each stream."""
    return sum(estimate_report_bytes(count, compute_max_rows(count, rows_bytes)) for count in channel_counts)


def _estimate_idle_rate(keepalive_s: float) -> float:
    """Return the bytes per second of pings, receipt queries and one reconnection a day."""
    return (
        _COSTS.ping_bytes / keepalive_s
        + _COSTS.query_bytes_per_hour / 3600
        + _COSTS.connection_bytes / 86_400
    )
