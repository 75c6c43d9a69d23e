"""Parses the MQTT messages that `mosquitto_sub` logs with -v, -F %j, -F %J or -F "%t %x"."""

import base64
import re
from contextlib import suppress

import msgspec

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.conventions import resolve_route
from transport.decoding.documents.loader import TIME_KEY, DecodeError, Document
from transport.decoding.documents.messages import MessageParser, ParsedMessage
from transport.decoding.fields.roles import is_time_name
from transport.decoding.options import DecodeOptions, InputKind

# A Sparkplug topic may contain spaces, but its hexadecimal payload cannot.
_SPARKPLUG_LINE = re.compile(r"(?P<topic>spBv1\.0/.+) (?P<payload>\S++)")


class LoggedMessageParser:
    """Gives a logged message the same devices and channels as the live message."""

    def __init__(
        self,
        options: DecodeOptions,
        diagnostics: DecodeDiagnostics,
        input_kind: InputKind,
        now_unix_s: float | None,
    ) -> None:
        self._diagnostics = diagnostics
        self._parser = MessageParser(options, diagnostics, input_kind, now_unix_s)

    def parse_line(self, topic: str, payload: str, time: object) -> ParsedMessage | None:
        """Parse a message that was logged at `time`, which may be None. Return None if it is skipped."""
        if not payload.endswith("}") and (match := _SPARKPLUG_LINE.fullmatch(f"{topic} {payload}")):
            topic, payload = match.groups()
        data = payload.encode(errors="replace")
        try:
            if resolve_route(topic).convention.is_sparkplug and not payload.startswith("{"):
                data = _decode_binary(payload)
            message = self._parser.parse_message(topic, data)
        except DecodeError as error:
            self._diagnostics.record_skip(str(error))
            return None
        for document in message.documents if time is not None else ():
            has_time = TIME_KEY in document or any(is_time_name(str(key)) for key in document)
            if not has_time and not any(key in document for key in message.route.convention.time):
                document[TIME_KEY] = time
        return message

    def parse_record(self, record: Document) -> ParsedMessage | None:
        """Parse the JSON `record` of one message. Its `tst` is the time, which has a zone."""
        payload = record["payload"]
        text = payload if isinstance(payload, str) else msgspec.json.encode(payload).decode()
        message = self.parse_line(str(record["topic"]), text, None)
        for document in message.documents if message else ():
            if document.get(TIME_KEY) is None:
                document[TIME_KEY] = record.get("tst")
        return message


def _decode_binary(payload: str) -> bytes:
    with suppress(ValueError):
        return bytes.fromhex(payload)
    with suppress(ValueError):
        return base64.b64decode(payload, validate=True)
    raise DecodeError('Sparkplug payload that is not hexadecimal (log it with -F "%t %x")')
