"""Parses one MQTT message, live or from a log, into documents and their route."""

import re
from typing import NamedTuple

import msgspec

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.conventions import (
    GENERIC_CONVENTION,
    Route,
    resolve_route,
    resolve_scalar_route,
)
from transport.decoding.documents.loader import (
    TIME_KEY,
    DecodeError,
    Document,
    is_messagepack,
    parse_json,
    parse_messagepack,
)
from transport.decoding.fields.numbers import BOOLEAN_WORDS, is_hexadecimal, parse_value
from transport.decoding.fields.roles import is_measurement_name
from transport.decoding.options import DecodeOptions, InputKind
from transport.errors import format_missing_extra
lazy from transport.decoding.documents.lists import extract_device_documents, extract_documents
lazy from transport.decoding.protocols import sparkplug
lazy from transport.decoding.text.pattern import PatternParser
lazy from transport.decoding.text.payload import parse_text_payload

_MAX_TOPICS = 1536
_MAX_REPORTED_TOPICS = 20
_OFFLINE_PAYLOADS = frozenset({b"offline", b'{"state":"offline"}', b"lost", b"disconnected"})
_WRAPPER_TIME_KEYS = ("ts", "time", "timestamp", "timestamp_ms")
# An object with "value" and no other keys than these is a scalar with attributes.
_WRAPPER_KEYS = frozenset({"value", "unit", "quality", "min", "max", "default", "text", *_WRAPPER_TIME_KEYS})
_GOOD_QUALITY = re.compile(r"(?i)good.*|ok|true|1|192|none")


class ParsedMessage(NamedTuple):
    documents: list[Document]
    route: Route
    offline_devices: tuple[str, ...] = ()
    """The devices that the message declares offline. A name that ends in "/" is a prefix."""


class MessageParser:
    """Holds the state of one source's topics. `now_unix_s` is the origin of SenML's relative times."""

    def __init__(
        self,
        options: DecodeOptions,
        diagnostics: DecodeDiagnostics,
        input_kind: InputKind,
        now_unix_s: float | None,
    ) -> None:
        self.object_routes: dict[str, Route] = {}
        """The route of each topic whose JSON objects are documents as they are, for a caller's fast path."""
        self._options = options
        self._diagnostics = diagnostics
        self._input_kind = input_kind
        self._now_unix_s = now_unix_s
        self._scalar_routes: dict[str, tuple[Route, str]] = {}
        """The route and the channel name of each topic that carries a scalar."""
        self._text_topics: set[str] = set()
        self._sparkplug: sparkplug.SparkplugDecoder | None = None
        self._pattern_parser = PatternParser(options, diagnostics) if options.pattern else None

    def parse_message(self, topic: str, payload: bytes) -> ParsedMessage:
        """Parse `payload` in any format, or raise `DecodeError` with the skip reason."""
        if (route := self.object_routes.get(topic)) and is_messagepack(payload[:1]):
            message = parse_messagepack(payload)  # Fast path: no other format starts with such a byte.
            return ParsedMessage(extract_documents(message, self._now_unix_s), route)
        if len(self.object_routes) + len(self._scalar_routes) + len(self._text_topics) >= _MAX_TOPICS:
            for cache in (self.object_routes, self._scalar_routes, self._text_topics):
                cache.clear()
        route = route or self._scalar_routes.get(topic, (None,))[0]
        if route is None or (route.is_scalar and payload[:1] == b"{"):
            route = resolve_route(topic)
        if payload.lower() in _OFFLINE_PAYLOADS or (payload == b"false" and topic.endswith("/online")):
            # The parent of the topic names the device, with or without its leading levels.
            levels = topic.split("/")[:-1]
            return ParsedMessage([], route, tuple("/".join(levels[start:]) for start in range(len(levels))))
        if route.convention.skip_reason:
            if self._diagnostics.skipped[route.convention.skip_reason] < _MAX_REPORTED_TOPICS:
                reason = f"such topics hold no readings ({route.convention.name})"
                self._diagnostics.record_inference(topic, "not read", reason)
            raise DecodeError(route.convention.skip_reason)
        if route.convention.is_sparkplug:
            if payload[:1] != b"{":
                return self._parse_sparkplug(topic, payload)
            route = Route(GENERIC_CONVENTION, topic)  # A broker's rule has converted it to JSON.
        if self._pattern_parser:
            return ParsedMessage(self._pattern_parser.parse_payload(payload), resolve_route(topic))
        message = self._parse_payload(topic, payload)
        if isinstance(message, float | str):
            return self._build_scalar(topic, message)
        route = resolve_route(topic) if route.is_scalar else route
        if isinstance(message, dict):
            if route.convention.is_keyed_by_device:
                documents = list(extract_device_documents(message))
                return ParsedMessage(documents, Route(GENERIC_CONVENTION, topic))
            if self._is_wrapped_scalar(topic, message):
                return self._unwrap_scalar(topic, message)
            if "value" not in message:
                self.object_routes[topic] = route
            return ParsedMessage([message], route)
        return ParsedMessage(extract_documents(message, self._now_unix_s), route)

    def _parse_payload(self, topic: str, payload: bytes) -> object:
        """Return the deserialized `payload`. A scalar is a float, or a string if it is not a plain number."""
        if is_messagepack(payload):
            return parse_messagepack(payload)
        try:
            text = payload.decode("utf-8-sig").strip().rstrip("\0")
        except UnicodeDecodeError as error:
            raise DecodeError("undecodable bytes") from error
        if text.startswith(("{", "[")) and "}\n{" not in text.replace("\r", ""):
            return parse_json(text)
        # "21,5" is one value if the topic names a measurement, and two values otherwise.
        is_scalar = (
            "," not in text
            or self._options.decimal == "comma"
            or is_measurement_name(topic.rpartition("/")[2])
        )
        scalar = text.strip('"')
        value = parse_value(scalar, self._options.decimal) if is_scalar else None
        if topic in self._text_topics and scalar.lower() in BOOLEAN_WORDS:
            raise DecodeError("text")  # On a topic of words, such as a button's actions, "on" is one more.
        if value is not None and scalar[-1:].isdigit() and not self._options.hexadecimal:
            return value
        if value is not None or is_hexadecimal(scalar) or (self._options.hexadecimal and scalar.isalnum()):
            return scalar
        # A topic that names its channel carries one value, so a payload with several numbers is text.
        if not resolve_route(topic, is_scalar=True).channel and (
            documents := parse_text_payload(text, self._options, self._diagnostics)
        ):
            return documents
        if topic not in self._scalar_routes:
            self._text_topics.add(topic)
        self._diagnostics.record_raw_text(text)
        raise DecodeError("text")

    def _build_scalar(self, topic: str, value: object) -> ParsedMessage:
        if topic not in self._scalar_routes:
            self._scalar_routes[topic] = resolve_scalar_route(topic)
        route, channel = self._scalar_routes[topic]
        return ParsedMessage([{channel: value}], route)

    def _is_wrapped_scalar(self, topic: str, message: Document) -> bool:
        """Return whether `message` is {"value": x} on a topic that names the quantity."""
        if "value" not in message or not _WRAPPER_KEYS.issuperset(message) or "/" not in topic:
            return False
        route = resolve_route(topic, is_scalar=True)
        is_generic = route.convention is GENERIC_CONVENTION
        return bool(route.channel) or (is_generic and is_measurement_name(topic.rpartition("/")[2]))

    def _unwrap_scalar(self, topic: str, message: Document) -> ParsedMessage:
        is_good = _GOOD_QUALITY.fullmatch(str(message.get("quality"))) is not None
        self._diagnostics.record_skip("value flagged as bad", not is_good)
        parsed = self._build_scalar(topic, message["value"] if is_good else None)
        if "unit" in message and parsed.route.convention is GENERIC_CONVENTION:
            [channel] = parsed.documents[0]
            parsed.documents[0][f"{channel}_unit"] = message["unit"]
        if time_key := next((key for key in _WRAPPER_TIME_KEYS if key in message), None):
            parsed.documents[0][TIME_KEY] = message[time_key]
        return parsed

    def _parse_sparkplug(self, topic: str, payload: bytes) -> ParsedMessage:
        route = resolve_route(topic)
        try:
            self._sparkplug = self._sparkplug or sparkplug.SparkplugDecoder(
                self._diagnostics, is_live=self._input_kind == "live"
            )
        except ImportError as error:
            self._diagnostics.record_inference("Sparkplug B", "not read", format_missing_extra("sparkplug"))
            raise DecodeError("Sparkplug message, without the sparkplug extra") from error
        device, documents = self._sparkplug.decode_message(topic, payload)
        if documents is None:
            return ParsedMessage([], route, (device, f"{device}/"))
        return ParsedMessage(documents, msgspec.structs.replace(route, device=device))
