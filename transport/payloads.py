"""Stateless decoding of one message or line.

>>> parse('{"Time":"2026-03-14T08:15:00Z","AM2301":{"Temperature":17.8}}', topic="tele/shed/SENSOR")
[Reading(device='shed', time=1773476100.0, channels={'AM2301.Temperature': 17.8})]
>>> parse("node=coop seq=41 lamp=ON")
[Reading(device='coop', time=None, channels={'lamp': 1.0})]
"""

import time

from transport.decoding import ByteDecoder, DecodeOptions, MessageDecoder
from transport.decoding.documents.loader import is_messagepack
from transport.readings import Reading


def parse(
    payload: bytes | str,
    topic: str | None = None,
    now: float | None = None,
    *,
    options: DecodeOptions | None = None,
) -> list[Reading]:
    """Decode the readings in one payload, independently of any other payload.

    Args:
        payload: An MQTT message, or data from a serial port, in any format of docs/inputs.md.
        topic: The MQTT topic, which can name the device and the channel. None for serial data.
        now: The Unix time that relative timestamps are offsets from. Defaults to the current time.
        options: Overrides for what the decoder would otherwise infer.

    Returns:
        The readings. The list is empty if the payload is invalid or has no numeric values.
    """
    data = payload.encode(errors="replace") if isinstance(payload, str) else bytes(payload)
    now = time.time() if now is None else now
    if topic is None and not is_messagepack(data):
        byte_decoder = ByteDecoder(options, input_kind="payload", now_unix_s=now)
        batches = byte_decoder.decode_chunk(data) + byte_decoder.finish_input()
    else:
        message_decoder = MessageDecoder(options, input_kind="payload", now_unix_s=now)
        message_decoder.add_message(topic or "", data, now_s=0)
        batches = message_decoder.finish_input()
    return [*batch.iter_readings() for batch in batches]
