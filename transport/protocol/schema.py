"""The field types, version check and decoding error that all protocol messages share."""

import sys
from typing import Annotated

import msgspec

from transport.limits import (
    MAX_COUNT,
    MAX_PAYLOAD_BYTES,
    MAX_TEXT_CHARS,
    MAX_TIMESTAMP_S,
    MAX_WIRE_NAME_CHARS,
    MIN_TIMESTAMP_S,
)

PROTOCOL_VERSION = 1
_MAX_DETAIL_CHARS = 200

type Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
type FiniteFloat = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
type Timestamp = Annotated[float, msgspec.Meta(ge=MIN_TIMESTAMP_S, le=MAX_TIMESTAMP_S)]
type ModeId = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]
type RunId = Annotated[str, msgspec.Meta(pattern=r"^[0-9A-Za-z_-]{1,64}\Z")]
# PostgreSQL cannot store a NUL in a text column.
type Name = Annotated[str, msgspec.Meta(max_length=MAX_WIRE_NAME_CHARS, pattern=r"^[^\x00]*\Z")]
type Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_CHARS, pattern=r"^[^\x00]*\Z")]


class InvalidMessageError(ValueError):
    """A payload was rejected. `reason` is "oversized", "malformed" or "future version"."""

    def __init__(self, detail: str, reason: str = "malformed") -> None:
        super().__init__(f"{reason}: {ascii(detail[:_MAX_DETAIL_CHARS])[1:-1]}")
        self.reason = reason


class VersionedMessage(msgspec.Struct, omit_defaults=True, gc=False):
    """The base class of MessagePack messages."""

    version: int


def validate_payload_size(payload: bytes) -> None:
    """Raise InvalidMessageError if `payload` is longer than MAX_PAYLOAD_BYTES."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise InvalidMessageError(
            f"{len(payload):,} bytes, and the limit is {MAX_PAYLOAD_BYTES:,}", "oversized"
        )


def decode_versioned[T: VersionedMessage](payload: bytes, message_type: type[T]) -> T:
    """Decode MessagePack directly into `message_type`, so that memory use stays near the payload's size.

    Raises:
        InvalidMessageError: `payload` is too large, has another version, or does not match the schema.
    """
    validate_payload_size(payload)
    try:
        message = msgspec.msgpack.decode(payload, type=message_type)
    except (ValueError, RecursionError) as error:
        if message_type is not VersionedMessage:
            # A later version can have any schema, so report a version mismatch first.
            decode_versioned(payload, VersionedMessage)
        raise InvalidMessageError(str(error)) from error
    if message.version > PROTOCOL_VERSION:
        raise InvalidMessageError(
            f"it is version {message.version}; upgrade edgesketch to read it", "future version"
        )
    if message.version != PROTOCOL_VERSION:
        raise InvalidMessageError(f"there is no version {message.version}; expected {PROTOCOL_VERSION}")
    return message


def sanitize_text(text: str) -> str:
    """Return `text` as a valid `Text`, so that it cannot make a receiver reject its message."""
    return text[:MAX_TEXT_CHARS].replace("\0", " ")


def sanitize_name(name: str) -> str:
    return sanitize_text(name[:MAX_WIRE_NAME_CHARS])
