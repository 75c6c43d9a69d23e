"""Alert destinations for people: Slack, Teams, Discord, ntfy, mail and Apprise's other services."""

import hashlib
import logging
import re
from collections.abc import Sequence
from functools import partial
from urllib.parse import quote, urlsplit

import msgspec
lazy import apprise

from collector.alerts import (
    ALL_SEVERITIES,
    TEST_MESSAGE,
    AlertChange,
    AlertDestination,
    format_item_text,
    get_item_order,
    is_valid_http_url,
)
from transport.errors import UserError
from transport.protocol.report import Severity

# Below the lease of an alert, so that no other collector sends it meanwhile.
_SEND_TIMEOUT_S = 20
_MAX_ITEMS = 10
_MAX_ITEM_CHARS = 300
# Room for the title and the last line. A service that rejects a long message would block later alerts.
_RESERVED_CHARS = 200
_ROUTE_PREFIX = re.compile(r"(\w+)=(.*)", re.DOTALL)
# The services share no escape syntax, and Discord parses even plain text, so lookalikes replace these.
_MARKUP_ESCAPES = str.maketrans("*~`|[]{}\\#", "∗∼ˋ∣［］｛｝＼＃")
# A single underscore within a word is not emphasis, and most channel names have one.
_EMPHASIS_UNDERSCORE = re.compile(r"(?<![0-9A-Za-z])_|_(?![0-9A-Za-z])")


class _Notification(msgspec.Struct):
    """The payload in the `alerts` table."""

    title: str
    body: str
    type: str
    """The value of an `apprise.NotifyType`, which selects the colour."""


def create_notifiers(routes: Sequence[str], public_url: str) -> list[AlertDestination]:
    """Return a destination for each distinct URL in `routes`.

    Args:
        routes: Apprise URLs. The prefix "alarm=" or "warning=" limits one to that severity.
        public_url: The address of the collector's pages, for the links.

    Raises:
        UserError: A route or `public_url` is invalid. The message omits the URL, which is a secret.
    """
    if not is_valid_http_url(public_url) or urlsplit(public_url)[2:] not in (("", "", ""), ("/", "", "")):
        raise UserError("--public-url must be like https://fleet.example.org, with no user name or path.")
    # Apprise's own log lines can contain a topic or an address. The dispatcher logs each failure.
    logging.getLogger("apprise").propagate = False
    severities_by_url: dict[str, frozenset[Severity]] = {}
    services = {}
    for number, route in enumerate(routes, 1):
        url, severities = _parse_route(route, number)
        severities_by_url[url] = severities_by_url.get(url, frozenset()) | severities
        services[url] = _load_service(url, number)
    return [
        _create_destination(url, service, severities_by_url[url], public_url.rstrip("/"))
        for url, service in services.items()
    ]


def _parse_route(route: str, number: int) -> tuple[str, frozenset[Severity]]:
    if not (match := _ROUTE_PREFIX.fullmatch(route)):
        return route, ALL_SEVERITIES
    if severities := frozenset(severity for severity in ALL_SEVERITIES if severity == match[1]):
        return match[2], severities
    raise UserError(f"--notify number {number} has an unknown severity. Write alarm=URL, warning=URL or URL.")


def _load_service(url: str, number: int) -> apprise.NotifyBase:
    # Without image URLs, a message makes its reader's client load nothing from a third party.
    asset = apprise.AppriseAsset(
        app_id="edgesketch", app_desc="edgesketch", image_url_mask="", image_url_logo=""
    )
    if (service := apprise.Apprise.instantiate(url, asset)) is None:
        raise UserError(
            f"--notify number {number} is not a valid Apprise URL, such as ntfys://ntfy.example.org/TOPIC. "
            "docs/alerts.md has each service's form. For a plain HTTP endpoint, use --webhook."
        )
    return service


def _create_destination(
    url: str, service: apprise.NotifyBase, severities: frozenset[Severity], public_url: str
) -> AlertDestination:
    is_markdown = service.resolve_format(apprise.NotifyFormat.TEXT) == apprise.NotifyFormat.MARKDOWN
    body = f"{TEST_MESSAGE}\n{_format_link(f'{public_url}/alerts', is_markdown)}"
    return AlertDestination(
        f"{service.service_name} {hashlib.sha256(url.encode()).hexdigest()[:8]}",
        partial(_send_notification, service, is_markdown),
        partial(_encode_notification, public_url, service.body_maxlen - _RESERVED_CHARS, is_markdown),
        msgspec.json.encode(_Notification("edgesketch: test", body, "info")),
        severities,
    )


def _encode_notification(
    public_url: str, max_chars: int, is_markdown: bool, changes: Sequence[AlertChange]
) -> bytes:
    changes = sorted(changes, key=lambda change: get_item_order(change.item))
    labels = [change.item.severity if change.item.state == "raised" else "cleared" for change in changes]
    paragraphs: list[str] = []
    for change, label in zip(changes[:_MAX_ITEMS], labels, strict=False):
        link = _format_link(public_url + _build_page_path(change), is_markdown)
        text = _escape_markup(format_item_text(change.item, omitted_label=change.item.severity))
        paragraph = f"{label.title()}: {text}\n{link}"
        if paragraphs and len("\n\n".join([*paragraphs, paragraph])) > max_chars:
            break
        paragraphs.append(paragraph)
    if omitted_count := len(changes) - len(paragraphs):
        paragraphs.append(f"And {omitted_count:,} more\n{_format_link(f'{public_url}/', is_markdown)}")
    counts = ", ".join(_format_count(label, labels.count(label)) for label in dict.fromkeys(labels))
    notify_type = {"alarm": "failure", "warning": "warning", "cleared": "success"}[labels[0]]
    return msgspec.json.encode(_Notification(f"edgesketch: {counts}", "\n\n".join(paragraphs), notify_type))


def _send_notification(service: apprise.NotifyBase, is_markdown: bool, payload: bytes) -> None:
    notification = msgspec.json.decode(payload, type=_Notification)
    with apprise.Apprise(service).notify(
        notification.body,
        notification.title,
        notification.type,
        apprise.NotifyFormat.MARKDOWN if is_markdown else apprise.NotifyFormat.TEXT,
        timeout=_SEND_TIMEOUT_S,
    ) as result:
        if not result:
            raise OSError(_describe_failure(" ".join(entry.message for entry in result.logs())))


def _describe_failure(log_text: str) -> str:
    """Return the cause in Apprise's `log_text`, without the parts of the URL that it can contain."""
    if match := re.search(r"error=(\d+)", log_text):
        return f"the service responded with error {match[1]}"
    if "connection" in log_text.lower():
        return "the connection failed; check the host, the port, the TLS certificate and the login"
    return "the service did not accept the message; `apprise -vv -b test URL` shows why"


def _build_page_path(change: AlertChange) -> str:
    if change.stream_id is not None:
        return f"/streams/{change.stream_id}#event-{quote(change.item.event or '', safe='')}"
    is_outage = change.item.kind == "offline" and change.item.state == "raised"
    return f"/gateways/{quote(change.item.gateway, safe='')}" if is_outage else "/"


def _format_link(url: str, is_markdown: bool) -> str:
    return f"[Open in edgesketch]({url})" if is_markdown else url


def _format_count(label: str, count: int) -> str:
    return f"{count:,} {label}{'s' if count > 1 and label != 'cleared' else ''}"


def _escape_markup(text: str) -> str:
    if len(text) > _MAX_ITEM_CHARS:
        text = f"{text[: _MAX_ITEM_CHARS - 1]}…"
    return _EMPHASIS_UNDERSCORE.sub("＿", text.translate(_MARKUP_ESCAPES)).replace("://", "∶//")
