"""Decodes MQTT messages into batches of readings.

>>> decoder = MessageDecoder()
>>> decoder.add_message("zigbee2mqtt/cellar", b'{"temperature": 9.5, "linkquality": 80}', now_s=0)
>>> [(batch.device, batch.channels) for batch in decoder.drain_batches(now_s=0)]
[('cellar', ('temperature',))]
"""

from transport.decoding.base import Decoder
from transport.decoding.documents.flattener import DocumentFlattener
from transport.decoding.documents.loader import MAX_UNCHECKED_JSON_BYTES, DecodeError, decode_strict_json
from transport.decoding.documents.messages import MessageParser
from transport.decoding.filters.pipeline import split_at_missing_times
from transport.decoding.filters.sampler import SampleAndHold
from transport.decoding.options import DecodeOptions, InputKind
from transport.decoding.rows import ParsedRows
from transport.limits import MAX_SENSOR_MESSAGE_BYTES
from transport.readings import Batch

_MAX_TOPIC_LENGTH = 512
# Parsed messages use many times the memory of their payloads, so they are converted to arrays at this size.
_MAX_PENDING_BYTES = 64 * 1024
_MESSAGE_OVERHEAD_BYTES = 32


class MessageDecoder(Decoder):
    """Decodes the payloads of one MQTT subscription, and derives device and channel names from the topics.

    Args:
        options: Overrides for the format detection. By default everything is inferred.
        input_kind: "live", or "payload" for a single message, which disables sample and hold.
        now_unix_s: The origin of SenML's relative times. If None, they are ignored.
    """

    def __init__(
        self,
        options: DecodeOptions | None = None,
        *,
        input_kind: InputKind = "live",
        now_unix_s: float | None = None,
    ) -> None:
        super().__init__(options, input_kind)
        self._is_hold_enabled = input_kind != "payload"
        self._parser = MessageParser(self.options, self.diagnostics, input_kind, now_unix_s)
        self._routes = self._parser.object_routes
        self._flattener = DocumentFlattener(self.options, self._roles, self.diagnostics, is_log=False)
        self._sampler = SampleAndHold(self.options, self.diagnostics)
        self._tables: list[ParsedRows] = []
        self._pending_bytes = 0
        self._position = 0
        self._now_s = 0.0

    def add_message(self, topic: str, payload: bytes, *, retained: bool = False, now_s: float) -> None:
        """Parse one message and buffer its readings for `drain_batches`.

        Args:
            topic: The topic on which the message was published.
            payload: JSON, MessagePack, lines of text or a scalar.
            retained: The MQTT retain flag. Retained messages are skipped.
            now_s: The arrival time on a monotonic clock.
        """
        if self._pending_bytes > _MAX_PENDING_BYTES or now_s >= self._sampler.next_sample_s:
            self._process_pending(now_s)
        self._now_s = now_s
        self._position += 1
        self._pending_bytes += len(payload) + _MESSAGE_OVERHEAD_BYTES
        route = self._routes.get(topic)
        if route and not retained and len(payload) <= MAX_UNCHECKED_JSON_BYTES and payload[:1] == b"{":
            # Fast path: a JSON object on a topic whose route is cached.
            try:
                self._flattener.pending.append((decode_strict_json(payload), route, self._position))
                return
            except ValueError, RecursionError:
                pass
        try:
            self._parse_message(topic, payload, retained)
        except DecodeError as error:
            self.diagnostics.record_skip(str(error))

    def drain_batches(self, now_s: float) -> list[Batch]:
        """Return the readings decoded since the previous call. Call it at least once per `options.tick`.

        Args:
            now_s: The current time on the clock of `add_message`.
        """
        self._process_pending(now_s)
        return self._build_batches(self._filters.release_overdue_batches(now_s))

    def finish_input(self) -> list[Batch]:
        """Signal the end of the input, and return all buffered readings."""
        self._process_pending(self._now_s)
        self._tables += self._sampler.flush()
        return self._build_batches([]) + self._build_batches(self._filters.flush())

    def _parse_message(self, topic: str, payload: bytes, retained: bool) -> None:
        """Buffer the documents of a message in any format, or raise `DecodeError` with the skip reason."""
        if retained:
            raise DecodeError("retained message")
        if len(payload) > MAX_SENSOR_MESSAGE_BYTES or len(topic) > _MAX_TOPIC_LENGTH:
            raise DecodeError("message too large")
        documents, route, offline_devices = self._parser.parse_message(topic, payload)
        if offline_devices:
            self._process_pending(self._now_s)
            for device in offline_devices:
                self._sampler.mark_offline(device)
            raise DecodeError("topic that is not data")
        if route.is_scalar:
            self._sampler.schedule_sample(self._now_s)
        self.diagnostics.record_skip("no values", not documents)
        self._flattener.pending += [
            (document, route, position) for position, document in enumerate(documents, self._position)
        ]
        self._position += len(documents)

    def _process_pending(self, now_s: float) -> None:
        """Convert the pending documents to rows, and sample the held values if a sample is due at `now_s`."""
        self._pending_bytes = 0
        tables = self._filters.clean_rows(self._flattener.drain_rows())
        self._tables += self._sampler.add_tables(tables, self._now_s) if self._is_hold_enabled else tables
        self._tables += self._sampler.sample_values(now_s)

    def _build_batches(self, released_batches: list[Batch]) -> list[Batch]:
        tables, self._tables = self._tables, []
        return [
            *split_at_missing_times(batch) for batch in released_batches + self._filters.build_batches(tables)
        ]
