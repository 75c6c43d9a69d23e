"""Building and parsing of MQTT topics and subscription filters.

A gateway's topics all start with `edgesketch/<gateway>/`, so one ACL rule can restrict it to them.
A device name is percent-encoded into a single topic level, so it cannot address another topic.

>>> build_topic("pump-7", TopicKind.STATE, "line 1/#")
'edgesketch/pump-7/stream/line%201%2F%23/state'
>>> parse_topic("edgesketch/pump-7/report")
ParsedTopic(gateway='pump-7', kind=<TopicKind.REPORT: 'report'>)
"""

import hashlib
import re
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import quote

from transport.errors import UserError
from transport.limits import MAX_GATEWAY_NAME_BYTES

ROOT = "edgesketch"
ALL_TOPICS = f"{ROOT}/#"
# A gateway name cannot start with "_", so these cannot collide with a gateway's topics.
COLLECTOR_ONLINE = f"{ROOT}/_fleet/announcement"
ALERTS = f"{ROOT}/_fleet/alerts"
HOME_ASSISTANT_STATUS = "homeassistant/status"
_SHARED_NODE_ID = f"_{ROOT}"

_MAX_LEVEL_CHARS = 128  # Keeps a topic within the 256-byte limit of AWS IoT.


class TopicKind(StrEnum):
    """The last level of a gateway's topic."""

    REPORT = "report"
    RECEIPT_QUERY = "ask"
    RECEIPT_RESPONSE = "answer"
    STATUS = "status"
    COMMANDS = "commands"
    COMMAND_RESULTS = "obeyed"
    STATE = "state"
    EVENT = "event"
    INTERVAL = "interval"


_STREAM_KINDS = frozenset({TopicKind.STATE, TopicKind.EVENT, TopicKind.INTERVAL})
_GATEWAY_KINDS = frozenset(TopicKind) - _STREAM_KINDS


class ParsedTopic(NamedTuple):
    gateway: str
    kind: TopicKind


class Publication(NamedTuple):
    """An outgoing message, to publish at QoS 1."""

    topic: str
    payload: bytes
    retain: bool = False


def build_topic(gateway: str, kind: TopicKind, device: str | None = None) -> str:
    """Return the topic for messages of `kind` of `gateway`. Only per-stream kinds use `device`."""
    return _join_levels(gateway, kind, _encode_device_level(device))


def build_kind_filter(kind: TopicKind) -> str:
    """Return the subscription filter that matches messages of `kind` of all gateways and streams."""
    return _join_levels("+", kind, "+")


def build_gateway_filter(gateway: str) -> str:
    """Return the subscription filter that matches all topics of `gateway`."""
    return f"{ROOT}/{gateway}/#"


def build_discovery_topic(component: str, gateway: str, entity_id: str) -> str:
    """Return a Home Assistant discovery topic.

    The node id is `gateway`, which an ACL can match with the user name. Gateways whose names Home Assistant
    does not accept there share one node id, because an ACL cannot match an altered name.
    """
    node_id = gateway if re.fullmatch(r"[0-9A-Za-z_-]+", gateway) else _SHARED_NODE_ID
    return f"homeassistant/{component}/{node_id}/{entity_id}/config"


def parse_topic(topic: str) -> ParsedTopic | None:
    """Return the gateway and kind of `topic`, or None if it is not a gateway's topic.

    The device level is not parsed, because it can be truncated. The payload has the full device name.
    """
    match topic.split("/"):
        case [root, gateway, kind] if root == ROOT and kind in _GATEWAY_KINDS:
            pass
        case [root, gateway, "stream", _, kind] if root == ROOT and kind in _STREAM_KINDS:
            pass
        case _:
            return None
    return ParsedTopic(gateway, TopicKind(kind)) if is_gateway_name(gateway) else None


def is_gateway_name(name: str) -> bool:
    """Return whether `name` is a single topic level that is not reserved."""
    return (
        name.isprintable()
        and 0 < len(name.encode()) <= MAX_GATEWAY_NAME_BYTES
        and name == name.strip()
        and name[0] not in "_$."
        and set(name).isdisjoint("/+#")
    )


def validate_gateway_name(name: str) -> str:
    """Return `name`, or raise UserError if it is not a valid gateway name."""
    if not is_gateway_name(name):
        raise UserError(
            f"{name[:80]!r} cannot name a gateway, since the name is one level of an MQTT topic. Use at most "
            f"{MAX_GATEWAY_NAME_BYTES} bytes, with no / + or #, that start with a letter or digit, "
            "like pump-7."
        )
    return name


def _join_levels(gateway: str, kind: TopicKind, device_level: str) -> str:
    if kind in _STREAM_KINDS:
        return f"{ROOT}/{gateway}/stream/{device_level}/{kind}"
    return f"{ROOT}/{gateway}/{kind}"


def _encode_device_level(device: str | None) -> str:
    if device is None:
        return "_"
    level = quote(device, safe="")
    if not level or level.startswith("_"):
        level = f"__{level}"
    if len(level) > _MAX_LEVEL_CHARS:
        # `quote` always escapes "=", so a truncated level cannot collide with an untruncated one.
        return f"{level[: _MAX_LEVEL_CHARS - 17]}={hashlib.sha256(level.encode()).hexdigest()[:16]}"
    return level
