"""The API that lists the alert destinations, and sends a test message to one."""

import msgspec
from starlette.exceptions import HTTPException

from collector.web.context import RequestContext
from transport.protocol.report import Severity


class DestinationStatus(msgspec.Struct):
    name: str
    """The service and a hash of its URL. The URL itself is a secret."""
    severities: list[Severity]
    error: str | None
    """Why its oldest undelivered alert failed."""


class AlertTest(msgspec.Struct, forbid_unknown_fields=True):
    destination: str


def list_destinations(context: RequestContext) -> list[DestinationStatus]:
    """Return where this collector sends alerts, apart from MQTT."""
    errors = context.read_delivery_errors()
    return [
        DestinationStatus(destination.name, sorted(destination.severities), errors.get(destination.name))
        for destination in context.destinations
    ]


def send_test_alert(context: RequestContext, body: AlertTest) -> AlertTest:
    """Send a test message to one destination now. The status is 502 if the delivery fails."""
    for destination in context.destinations:
        if destination.name == body.destination:
            try:
                destination.send_payload(destination.test_payload)
            except OSError as error:
                raise HTTPException(502, f"The test was not delivered: {error}") from error
            return body
    raise HTTPException(404, "There is no such destination. GET /api/alerts lists them.")
