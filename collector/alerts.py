"""Debounced alerts for events and for gateway and broker outages, sent to each `AlertDestination`.

The `alerts` table is a transactional outbox: a row is deleted only after delivery. A collector takes a
lease on a row before sending it, so collectors that share a store do not send duplicates.
"""

import http.client
import logging
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, get_args
from urllib.parse import urlsplit

import msgspec
from sqlalchemy import Connection, case, select

from collector.store import Store
from collector.store.broker_status import read_broker_status
from collector.store.database import UNAVAILABLE_ERRORS, format_database_error
from collector.store.queries import read_streams
from collector.store.schema import alerts, broker_status, events, gateways, streams, withdrawn_alerts
from collector.views.status import BROKER_DOWN_MESSAGE, OUTAGE_MESSAGES, build_status_column
from collector.web.formatting import format_site
from summaries.units import DAY_S
from transport.errors import UserError
from transport.links.mqtt import MqttLink
from transport.protocol import topics
from transport.protocol.event_labels import format_event_labels
from transport.protocol.messages import to_datetime
from transport.protocol.report import Event, Severity

log = logging.getLogger(__name__)

DEFAULT_DEBOUNCE_S = 15.0
WEBHOOK_DESTINATION = "the webhook"
ALL_SEVERITIES: frozenset[Severity] = frozenset(get_args(Severity.__value__))
TEST_MESSAGE = "This is a test. Alerts from edgesketch will arrive here."
# The maximum delay of an alert under continuous changes, in debounce periods.
_MAX_DEBOUNCE_PERIODS = 4
_MAX_ITEMS = 100
_OUTAGE_SEVERITIES: frozenset[Severity] = frozenset({"alarm"})
_MAX_TEXT_ITEMS = 5
_MAX_ERROR_CHARS = 200
_SEND_TIMEOUT_S = 10
_LEASE_S = 3 * _SEND_TIMEOUT_S
# Older events, such as those of a replayed log, raise no alert. Older undelivered alerts are dropped.
_MAX_AGE_S = DAY_S
_ADVISORY_LOCK_KEY = 0x616C7274
_CHAT_ESCAPES = str.maketrans({"<": "‹", ">": "›", "@": "＠"})

type AlertSender = Callable[[bytes], None]
"""Delivers one payload, or raises OSError."""
type _AlertState = Literal["raised", "cleared"]


class AlertItem(msgspec.Struct):
    state: _AlertState
    kind: str
    """The event kind, "offline" or "broker"."""
    gateway: str
    """Empty for the kind "broker"."""
    device: str | None
    event: str | None
    message: str
    time: datetime
    severity: Severity = "alarm"
    previous_count: int = 0
    is_accepted: bool = False


class Alert(msgspec.Struct):
    text: str
    """A plain-text summary. Slack and Mattermost webhooks display this field."""
    raised: int
    cleared: int
    sites: int
    items: list[AlertItem]


class AlertChange(NamedTuple):
    """An item, with what its routing and its link need."""

    item: AlertItem
    severities: frozenset[Severity] = _OUTAGE_SEVERITIES
    """It goes to the destinations that receive any of these."""
    stream_id: int | None = None


@dataclass(frozen=True, slots=True)
class AlertDestination:
    name: str
    """Stored in `alerts.destination` and shown on the pages, so it must be stable and contain no secret."""
    send_payload: AlertSender
    encode_changes: Callable[[Sequence[AlertChange]], bytes]
    test_payload: bytes
    severities: frozenset[Severity] = ALL_SEVERITIES


def create_mqtt_destination(link: MqttLink) -> AlertDestination:
    def publish_alert(payload: bytes) -> None:
        if not (link.publish_message(topics.ALERTS, payload) and link.flush(_SEND_TIMEOUT_S)):
            raise OSError("the broker is disconnected or did not acknowledge the message")

    return _create_json_destination("the broker", publish_alert)


def create_webhook_destination(url: str) -> AlertDestination:
    """Return a destination that POSTs to `url`. Raises `UserError` unless `url` is a valid HTTP(S) URL."""
    if not is_valid_http_url(url):
        # The URL can contain a secret, so the message omits it.
        raise UserError(
            "The webhook is not a valid HTTP URL. Write it like https://example.org/hook, with no user name."
        )
    # There is no redirect handler, because following a redirect would turn the POST into a GET.
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.HTTPDefaultErrorHandler(),
    ):
        opener.add_handler(handler)

    def post_alert(payload: bytes) -> None:
        request = urllib.request.Request(url, payload, {"Content-Type": "application/json"})
        try:
            opener.open(request, timeout=_SEND_TIMEOUT_S).close()
        except http.client.HTTPException as error:
            raise OSError("the response is not valid HTTP") from error

    return _create_json_destination(WEBHOOK_DESTINATION, post_alert)


def _create_json_destination(name: str, send_payload: AlertSender) -> AlertDestination:
    return AlertDestination(
        name,
        send_payload,
        lambda changes: msgspec.json.encode(_build_alert([change.item for change in changes])),
        msgspec.json.encode(Alert(TEST_MESSAGE, 0, 0, 0, [])),
    )


def read_delivery_error(connection: Connection, destination: str) -> str | None:
    """Return why the oldest undelivered alert for `destination` failed, or None if none has."""
    errors = select(alerts.c.error).filter_by(destination=destination).where(alerts.c.error.is_not(None))
    return connection.execute(errors.order_by(alerts.c.id).limit(1)).scalar()


class AlertDispatcher:
    """Batches changes into one alert after `debounce_s` without a new one, for each destination."""

    def __init__(self, store: Store, destinations: Sequence[AlertDestination], debounce_s: float) -> None:
        self._store, self._destinations, self._debounce_s = store, destinations, debounce_s
        self._first_seen_s: dict[tuple[object, ...], float] = {}
        self._logged_failures: set[str] = set()

    def run(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(min(max(self._debounce_s / 3, 0.1), 5.0)):
            try:
                self.dispatch_alerts(time.time())
            except UNAVAILABLE_ERRORS as error:
                self._log_failure("the store", format_database_error(error))

    def dispatch_alerts(self, now_s: float) -> None:
        """Enqueue an alert if the debounce period has ended, then deliver every alert that is due."""
        ages_s = self._poll_change_ages(now_s)
        max_delay_s = _MAX_DEBOUNCE_PERIODS * self._debounce_s
        if ages_s and (min(ages_s) >= self._debounce_s or max(ages_s) >= max_delay_s):
            self._enqueue_alert(now_s)
        for destination in self._destinations:
            while self._deliver_oldest_alert(destination, now_s):
                pass

    def _poll_change_ages(self, now_s: float) -> list[float]:
        """Return the age of each pending change. A change that has reverted, as in a restart, is dropped."""
        with self._store.begin_read() as connection:
            query = select(events.c.stream_id, events.c.id).where(events.c.news_s.is_not(None))
            keys = [*map(tuple, connection.execute(query)), *_find_status_changes(connection, now_s).items()]
            keys += map(tuple, connection.execute(select(withdrawn_alerts.c.id)))
            broker = read_broker_status(connection)
        if broker.is_down != broker.is_outage_alerted:
            keys.append(broker)
        self._first_seen_s = {key: self._first_seen_s.get(key, now_s) for key in keys}
        return [now_s - seen_s for seen_s in self._first_seen_s.values()]

    def _enqueue_alert(self, now_s: float) -> None:
        with self._store.begin_write() as connection:
            self._store.acquire_advisory_lock(connection, _ADVISORY_LOCK_KEY)
            connection.execute(alerts.delete().where(alerts.c.created_s < now_s - _MAX_AGE_S))
            changes = [*consume_changes(connection, now_s) for consume_changes in _CHANGE_CONSUMERS]
            # Withdrawals go first, in their own alert, because a restored gateway raises them again.
            for batch in (_consume_withdrawals(connection, now_s), changes):
                for destination in self._destinations:
                    if routed := [change for change in batch if change.severities & destination.severities]:
                        row = {"destination": destination.name, "payload": destination.encode_changes(routed)}
                        connection.execute(alerts.insert(), row | {"created_s": now_s, "due_s": now_s})

    def _deliver_oldest_alert(self, destination: AlertDestination, now_s: float) -> bool:
        """Return whether an alert was delivered. FIFO order keeps "cleared" after its "raised"."""
        oldest = select(alerts).filter_by(destination=destination.name).order_by(alerts.c.id).limit(1)
        with self._store.begin_read() as connection:
            alert = connection.execute(oldest).first()
        if alert is None or alert.due_s > now_s or not self._acquire_lease(alert.id, alert.due_s, now_s):
            return False
        try:
            destination.send_payload(alert.payload)
        except OSError as error:
            self._log_failure(destination.name, str(error))
            reason = "".join(filter(str.isprintable, str(error)))[:_MAX_ERROR_CHARS] or type(error).__name__
            with self._store.begin_write() as connection:
                connection.execute(alerts.update().filter_by(id=alert.id).values(error=reason))
            return False
        self._logged_failures -= {destination.name, "the store"}
        with self._store.begin_write() as connection:
            connection.execute(alerts.delete().filter_by(id=alert.id))
        return True

    def _acquire_lease(self, alert_id: int, due_s: float, now_s: float) -> bool:
        """Compare-and-swap `due_s` to the retry time. Return False if another collector changed it first."""
        with self._store.begin_write() as connection:
            update = alerts.update().filter_by(id=alert_id, due_s=due_s).values(due_s=now_s + _LEASE_S)
            return connection.execute(update).rowcount > 0

    def _log_failure(self, component: str, reason: str) -> None:
        if component not in self._logged_failures:
            self._logged_failures.add(component)
            log.warning("Alert delivery failed at %s, and will be retried: %s", component, reason)


def is_valid_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
            return False
    except ValueError:
        return False
    return url.isascii() and url.isprintable() and " " not in url


def _find_status_changes(connection: Connection, now_s: float) -> dict[str, str]:
    """Return the status of each gateway whose outage has begun or ended since its last alert."""
    status = build_status_column(read_broker_status(connection), now_s)
    has_changed = case((gateways.c.told_offline, status == "online"), else_=status.in_(list(OUTAGE_MESSAGES)))
    return dict(connection.execute(select(gateways.c.name, status).where(has_changed)).all())


def _consume_broker_change(connection: Connection, now_s: float) -> list[AlertChange]:
    """If a broker outage has begun or ended since the last alert, mark it as alerted and return its item."""
    broker = read_broker_status(connection)
    if broker.is_down == broker.is_outage_alerted:
        return []
    connection.execute(broker_status.update().values(is_outage_alerted=broker.is_down))
    state: _AlertState = "raised" if broker.is_down else "cleared"
    message = BROKER_DOWN_MESSAGE if broker.is_down else "The broker is back"
    changed = to_datetime(broker.restored_s or broker.lost_s or now_s)
    return [AlertChange(AlertItem(state, "broker", "", None, None, message, changed))]


def _consume_withdrawals(connection: Connection, now_s: float) -> list[AlertChange]:
    """Delete the queued withdrawals, and return a "cleared" item for each."""
    changes = []
    for row in connection.execute(withdrawn_alerts.delete().returning(withdrawn_alerts)).all():
        kind, event_id, message = "offline", None, row.reason
        severities = _OUTAGE_SEVERITIES
        if row.event is not None:
            event = msgspec.msgpack.decode(row.event, type=Event)
            kind, event_id, message = event.kind, event.id, f"{event.message} ({row.reason.lower()})"
            # An event that has changed may have been alerted under either severity.
            severities = frozenset({event.severity}) if event.updated_s is None else ALL_SEVERITIES
        item = AlertItem("cleared", kind, row.gateway, row.device, event_id, message, to_datetime(now_s))
        changes.append(AlertChange(item, severities))
    return changes


def _consume_status_changes(connection: Connection, now_s: float) -> list[AlertChange]:
    """Mark the pending gateway status changes as alerted, and return their items."""
    changes = []
    for name, status in sorted(_find_status_changes(connection, now_s).items()):
        is_offline = status in OUTAGE_MESSAGES
        connection.execute(gateways.update().filter_by(name=name).values(told_offline=is_offline))
        state: _AlertState = "raised" if is_offline else "cleared"
        message = OUTAGE_MESSAGES.get(status, "Back online")
        changes.append(
            AlertChange(AlertItem(state, "offline", name, None, None, message, to_datetime(now_s)))
        )
    return changes


def _consume_event_changes(connection: Connection, now_s: float) -> list[AlertChange]:
    """Mark the pending event changes as alerted, and return items for those not muted, retired or expired."""
    update = events.update().where(events.c.news_s.is_not(None)).values(news_s=None)
    rows = connection.execute(
        update.returning(*events.c["stream_id", "muted", "event", "alerted_severities"])
    ).all()
    changes = []
    for stream_id, is_muted, encoded, alerted_text in rows:
        event = msgspec.msgpack.decode(encoded, type=Event)
        for stream in read_streams(connection, streams.c.id == stream_id):
            latest_s = stream.metadata.as_of_s if event.cleared_s is None else event.cleared_s
            if not is_muted and not stream.is_retired and latest_s > now_s - _MAX_AGE_S:
                state: _AlertState = "raised" if event.cleared_s is None else "cleared"
                changed = to_datetime(event.raised_s if event.cleared_s is None else event.cleared_s)
                source = stream.gateway, stream.device, event.id
                details = event.severity, event.previous_count, event.is_accepted
                item = AlertItem(state, event.kind, *source, event.message, changed, *details)
                severities = _record_severity(connection, stream_id, event, alerted_text or "")
                changes.append(AlertChange(item, severities, stream_id))
    return changes


def _record_severity(
    connection: Connection, stream_id: int, event: Event, alerted_text: str
) -> frozenset[Severity]:
    """Add the severity of `event` to those in `alerted_text`, and return them all.

    A destination that has received an event also receives its escalation and its clear.
    """
    is_clear_of_alerted_event = event.cleared_s is not None and alerted_text
    names = alerted_text.split() + ([] if is_clear_of_alerted_event else [event.severity])
    severities = frozenset(severity for severity in ALL_SEVERITIES if severity in names)
    update = events.update().filter_by(stream_id=stream_id, id=event.id)
    connection.execute(update.values(alerted_severities=" ".join(sorted(severities))))
    return severities


_CHANGE_CONSUMERS = _consume_broker_change, _consume_status_changes, _consume_event_changes


def get_item_order(item: AlertItem) -> tuple[bool, bool, str, datetime]:
    """Return a sort key that puts raised alarms first, and cleared items last."""
    return item.state == "cleared", item.severity != "alarm", item.gateway, item.time


def _build_alert(items: list[AlertItem]) -> Alert:
    items = sorted(items, key=get_item_order)
    raised_count = sum(item.state == "raised" for item in items)
    cleared_count = len(items) - raised_count
    site_count = len({item.gateway for item in items if item.gateway})
    lines = [_format_item(item) for item in items[:_MAX_TEXT_ITEMS]]
    if len(items) > _MAX_TEXT_ITEMS:
        lines.append(f"and {len(items) - _MAX_TEXT_ITEMS} more")
    if site_count > 1:
        lines.insert(0, f"{site_count} sites: {raised_count} raised, {cleared_count} cleared")
    return Alert("\n".join(lines), raised_count, cleared_count, site_count, items[:_MAX_ITEMS])


def _format_item(item: AlertItem) -> str:
    prefix = "over: " if item.state == "cleared" and item.event else ""
    return format_item_text(item, prefix, omitted_label="alarm")


def format_item_text(item: AlertItem, prefix: str = "", *, omitted_label: str) -> str:
    """Return one line, with no mention: the site, `prefix`, the message, and all labels but one."""
    site = item.gateway and f"{format_site(item.gateway, item.device)}: "
    labels = format_event_labels(item.severity, item.previous_count, is_accepted=item.is_accepted)
    notes = ", ".join(label for label in labels if label != omitted_label)
    line = site + prefix + item.message + (notes and f" ({notes})")
    # Chat services parse <…> and @… as links and mentions.
    return " ".join(line.split()).translate(_CHAT_ESCAPES)
