"""A real gateway on a simulated clock, connected to an in-memory collector with no broker."""

from collections import defaultdict

from agent.gateway import DeviceEvent, Gateway, GatewaySettings
from transport.protocol import topics
from transport.protocol.receipts import (
    DeduplicationResult,
    Receipts,
    StreamSpan,
    decode_receipt_query,
    encode_receipt_response,
    record_stream_report,
)
from transport.protocol.report import Report, StreamReport
from transport.protocol.report_codec import decode_report
from transport.protocol.topics import Publication, TopicKind
from transport.readings import Batch


class InMemoryCollector:
    """The collector's side of the delivery protocol: it deduplicates reports and responds to queries."""

    def __init__(self, store_id: str = "memory") -> None:
        self.store_id = store_id
        self.receipts: defaultdict[str, Receipts] = defaultdict(Receipts)
        """The received sequence ranges, by run id."""
        self.payloads: list[bytes] = []
        """Every report received, except previews."""

    def handle_message(self, message: Publication, unix_s: float | None = None) -> Publication | None:
        """Process `message`, received at `unix_s`. Return the response if it is a receipt query."""
        match topics.parse_topic(message.topic):
            case (gateway, TopicKind.RECEIPT_QUERY):
                query = decode_receipt_query(message.payload)
                for run, reading_count in query.run_totals.items():
                    self.receipts[run].record_total(reading_count)
                response = encode_receipt_response(
                    query, self.receipts, self.store_id, unix_s, overlaps=self.find_overlaps(query.spans)
                )
                return Publication(topics.build_topic(gateway, TopicKind.RECEIPT_RESPONSE), response)
            case (gateway, TopicKind.REPORT):
                report = decode_report(message.payload, gateway=gateway, received_s=unix_s)
                if not report.preview:
                    self.payloads.append(message.payload)
                    for stream_report in report.streams:
                        self.record_receipt(report, stream_report)
        return None

    def find_overlaps(self, spans: list[StreamSpan]) -> list[StreamSpan]:
        """Return the parts of `spans` that have readings. This class keeps no times, so it finds none."""
        return []

    def record_receipt(self, report: Report, stream_report: StreamReport) -> DeduplicationResult:
        """Record the sequence range of `stream_report`, a part of `report`, and return whether it is new."""
        return record_stream_report(self.receipts, report.run, stream_report)


class InMemoryGateway:
    """A `Gateway` with `settings` that is always connected, on a clock that starts at Unix time `start_s`."""

    def __init__(self, settings: GatewaySettings, *, start_s: float) -> None:
        self.now_s = start_s
        """The simulated clock, in Unix seconds."""
        self.events: list[DeviceEvent] = []
        self.gateway = Gateway(settings, now_s=start_s, unix_s=start_s)
        self._collector = InMemoryCollector()
        self.gateway.handle_connect()

    @property
    def payloads(self) -> list[bytes]:
        """The reports that the collector has received."""
        return self._collector.payloads

    def run_step(self, batches: list[Batch], elapsed_s: float) -> None:
        """Advance the clock by `elapsed_s`, add `batches`, run one tick, and deliver all messages."""
        self.now_s += elapsed_s
        for batch in batches:
            self.gateway.add_batch(batch, self.now_s)
        self.events += self.gateway.run_tick(self.now_s, self.now_s)
        for message in iter(self.gateway.pop_message, None):
            if response := self._collector.handle_message(message):
                self.gateway.handle_message(response.topic, response.payload)

    def flush(self) -> None:
        """Close every open interval, and deliver its report."""
        self.gateway.flush()
        self.run_step([], 0.0)

    def close(self) -> None:
        """Shut the gateway down cleanly, and deliver its last reports."""
        self.gateway.stop()
        self.run_step([], 0.0)
        self.gateway.close()
