"""Alerts through Apprise: each service's format, routing by severity, and errors."""

import re
import socket
import time
from dataclasses import replace

import apprise
import pytest

from collector.alerts import AlertDispatcher, create_webhook_destination
from collector.notifiers import create_notifiers
from collector.store.gateways import store_statuses
from collector.store.ingest import store_reports
from tests.collector.reports import ReportFactory, on_both_databases
from tests.support.notification_services import create_tls_context, run_http_service, run_mail_server
from transport.protocol.messages import Status
from transport.protocol.report import Event

PUBLIC_URL = "https://fleet.example.org"
EVENT_URL = f"{PUBLIC_URL}/streams/1#event-e1"
MARKUP = "oil_c <!channel> <at>Al</at> @everyone *a* __b__ `c` ~d~ ||e|| [f](https://example.org)\n# g"


@pytest.fixture(autouse=True)
def restrict_to_loopback(monkeypatch):
    """Slack's and Discord's hosts are constants in Apprise, so a failed patch must not reach them."""
    resolve_host = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), host
        return resolve_host(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(apprise.URLBase, "throttle", lambda *_, **__: None)


@pytest.fixture
def tls_context(tmp_path, monkeypatch):
    context, certificate_path = create_tls_context(tmp_path)
    for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.setenv(name, str(certificate_path))
    return context


def dispatch_events(store, routes, *events):
    report = ReportFactory("a", run=f"{time.time_ns():x}").create_report(time.time() - 300, events=events)
    store_reports(store, [report])
    AlertDispatcher(store, create_notifiers(routes, PUBLIC_URL), 0).dispatch_alerts(time.time())


def create_event(message="amps stuck", event_id="e1", **fields):
    return Event(event_id, "stuck", time.time() - 60, message=message, **fields)


def build_route(service, server, monkeypatch):
    """Return an Apprise URL that sends the format of `service` to `server`."""
    url, host_attribute = {
        "slack": ("slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", "webhook_url"),
        "discord": (f"discord://{'1' * 18}/{'t' * 64}", "notify_url"),
        "teams": (f"workflows://{server.address}/workflow1/signature1", None),
        "ntfy": (f"{server.url.replace('http', 'ntfy')}/pumps?mode=private", None),
    }[service]
    if host_attribute:
        monkeypatch.setattr(type(apprise.Apprise.instantiate(url)), host_attribute, server.url)
    return url


def parse_message(service, message):
    """Return the title and the body."""
    match service, message:
        case "slack", {"mrkdwn": False, "attachments": [{"title": title, "text": body}]}:
            return title, body
        case "discord", {"content": content}:
            return content.split("\r\n", 1)
        case "teams", {"attachments": [{"content": {"body": [title, body], "msteams": options}}]}:
            assert "entities" not in options
            return title["text"], body["text"]
        case "ntfy", {"topic": "pumps", "title": title, "message": body}:
            return title, body
    pytest.fail(f"not a {service} message: {message}")


def assert_alarm_is_plain_text(title, body, link):
    text, actual_link = body.strip().splitlines()
    assert (title, actual_link) == ("edgesketch: 1 alarm", link)
    assert text.startswith("Alarm: a: oil_c ‹!channel›")
    assert not re.search(r"[<>@*`~|\[\]#]|__|://", text)


@pytest.mark.parametrize("service", ["slack", "discord", "teams", "ntfy"])
def test_https_message_has_a_link_and_no_mention_or_markup(store, service, tls_context, monkeypatch):
    with run_http_service(tls_context) as server:
        dispatch_events(store, [build_route(service, server, monkeypatch)], create_event(MARKUP))
    (message,) = server.messages
    link = f"[Open in edgesketch]({EVENT_URL})" if service == "teams" else EVENT_URL
    assert_alarm_is_plain_text(*parse_message(service, message), link)


@pytest.mark.parametrize("scheme", ["mailto", "mailtos"])
def test_mail_is_plain_text(store, scheme, tls_context):
    with run_mail_server(tls_context if scheme == "mailtos" else None) as recorder:
        url = f"{scheme}://127.0.0.1:{recorder.port}?smtp=127.0.0.1&from=fleet@example.org&to=ops@example.org"
        dispatch_events(store, [url], create_event(MARKUP))
    (mail,) = recorder.messages
    assert (mail["To"], mail.get_content_type()) == ("ops@example.org", "text/plain")
    assert_alarm_is_plain_text(mail["Subject"], mail.get_content(), EVENT_URL)


def test_webhook_test_over_https_has_the_alert_format_and_no_items(tls_context):
    with run_http_service(tls_context) as server:
        destination = create_webhook_destination(server.url)
        destination.send_payload(destination.test_payload)
    (message,) = server.messages
    assert message == {"text": message["text"], "raised": 0, "cleared": 0, "sites": 0, "items": []}


def test_untrusted_certificate_fails_without_disclosing_the_topic(tmp_path, monkeypatch):
    with run_http_service(create_tls_context(tmp_path)[0]) as server:
        (destination,) = create_notifiers([build_route("ntfy", server, monkeypatch)], PUBLIC_URL)
        with pytest.raises(OSError, match="TLS certificate") as error:
            destination.send_payload(destination.test_payload)
    assert (server.messages, "pumps" in f"{error.value} {destination.name}") == ([], False)


def test_many_long_events_fit_one_discord_message(store, monkeypatch):
    with run_http_service() as server:
        events = [create_event("x" * 400, f"e{index}") for index in range(20)]
        dispatch_events(store, [build_route("discord", server, monkeypatch)], *events)
    (message,) = server.messages
    assert len(message["content"]) <= 2000
    assert f"And {20 - message['content'].count('Alarm:')} more" in message["content"]


@on_both_databases
def test_routing_by_severity_sends_each_clear_where_the_event_went(store, monkeypatch):
    with run_http_service() as alarms, run_http_service() as warnings:
        routes = [
            f"alarm={build_route('ntfy', alarms, monkeypatch)}",
            f"warning={build_route('ntfy', warnings, monkeypatch)}",
        ]
        now_s, warning = time.time(), create_event(severity="warning")
        escalated = replace(warning, severity="alarm", updated_s=now_s, escalated_s=now_s)
        alarm, other_warning = create_event(event_id="e2"), create_event(event_id="e3", severity="warning")
        downgraded = replace(alarm, severity="warning", updated_s=now_s)
        for event in (warning, escalated, alarm, other_warning):
            dispatch_events(store, routes, event)
        for event in (escalated, downgraded, other_warning):
            dispatch_events(store, routes, replace(event, cleared_s=now_s))
        store_statuses(store, [("a", Status(False, "a1"))], now_s)
        dispatch_events(store, routes)

    def summarize_messages(server):
        return [f"{each['message'].partition(':')[0]} {each['message'][-2:]}" for each in server.messages]

    assert summarize_messages(alarms) == ["Alarm e1", "Alarm e2", "Cleared e1", "Cleared e2", "Alarm /a"]
    assert summarize_messages(warnings) == [
        "Warning e1",
        "Alarm e1",
        "Warning e3",
        "Cleared e1",
        "Cleared e3",
    ]
