"""A real Gateway on a simulated clock, connected to a fake collector. Tests can make either fail."""

import contextlib
import copy
import resource

import numpy as np

from agent.gateway import Gateway, GatewaySettings
from agent.settings.stream import StreamSettings
from edgesketch.testing.in_memory import InMemoryCollector
from summaries.core.totals import ChannelTotals
from transport.limits import MAX_QUERY_SPANS
from transport.protocol import messages, topics
from transport.protocol.receipts import DeduplicationResult, StreamSpan
from transport.protocol.report_codec import decode_report
from transport.protocol.topics import TopicKind
from transport.readings import Batch

START_UNIX_S = 1_800_000_000.0
COLLECTOR_ONLINE = topics.Publication(
    topics.COLLECTOR_ONLINE, messages.encode_message(messages.CollectorOnline())
)
_RECORD_ONLY = StreamSettings(record_only=("*",))


def get_record_only_settings(device):
    """Return stream settings that disable clustering, which makes a delivery test many times faster."""
    return _RECORD_ONLY


@contextlib.contextmanager
def simulate_full_disk(is_full=True):
    """If `is_full`, make every file write in this context fail, with a file size limit of 0."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]) if is_full else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class FakeCollector(InMemoryCollector):
    """Also records each counted or quarantined stream report, as (report, stream report)."""

    def __init__(self, store_id="store"):
        super().__init__(store_id)
        self.counted = []
        self.quarantined = []

    def record_receipt(self, report, stream_report):
        result = super().record_receipt(report, stream_report)
        if result is not DeduplicationResult.DUPLICATE:
            (self.counted if result is DeduplicationResult.NEW else self.quarantined).append(
                (report, stream_report)
            )
        return result

    def find_overlaps(self, spans):
        return [
            StreamSpan(span.device, max(span.start_s, report.start_s), min(span.end_s, report.end_s))
            for span in spans
            for report in self.stream_reports
            if report.readings and report.device == span.device
            if report.start_s <= span.end_s and span.start_s <= report.end_s
        ][:MAX_QUERY_SPANS]

    @property
    def stream_reports(self):
        return [stream_report for _, stream_report in self.counted]

    @property
    def reading_count(self):
        return sum(report.readings for report in self.stream_reports)

    @property
    def uncounted_reading_count(self):
        return sum(receipts.uncounted_reading_count for receipts in self.receipts.values())

    def create_backup(self):
        backup = FakeCollector(self.store_id)
        backup.receipts = copy.deepcopy(self.receipts)
        backup.counted, backup.quarantined = list(self.counted), list(self.quarantined)
        return backup

    def compute_statistics(self):
        return ChannelTotals.from_parts([report.totals for report in self.stream_reports]).to_statistics()


class SimulatedGateway:
    """One gateway, initially online, whose messages go directly to `collector` unless that is None."""

    def __init__(self, state_dir=None, name="site", now_s=0.0, **settings):
        self.settings = GatewaySettings(name, state_dir=state_dir, **settings)
        self.collector = FakeCollector()
        self.other_collectors = []
        """Further stores on the broker, which respond before `collector`."""
        self.published = []
        self.now_s = now_s
        self.clock_error_s = 0.0
        self.is_online = True
        self.start()

    @property
    def unix_s(self):
        return START_UNIX_S + self.now_s

    def start(self):
        self._booted_s = self.now_s
        self.gateway = Gateway(self.settings, now_s=0.0, unix_s=self.unix_s + self.clock_error_s)
        self.set_online(self.is_online)

    def set_online(self, is_online=True):
        self.is_online = is_online
        self.gateway.handle_connect() if is_online else self.gateway.handle_disconnect()

    def add_readings(self, values, channels=("a",), device=None, times=None):
        values = np.array(values, float).reshape(-1, len(channels))
        times = None if times is None else np.array(times, float)
        self.gateway.add_batch(Batch(device, tuple(channels), values, times), self.now_s - self._booted_s)

    def run(self, duration_s, step_s=1.0, before_step=lambda: None):
        """Tick every `step_s` for `duration_s`, calling `before_step` first. Return the events."""
        events = []
        for _ in range(round(duration_s / step_s)):
            before_step()
            self.now_s += step_s
            events += self.gateway.run_tick(self.now_s - self._booted_s, self.unix_s + self.clock_error_s)
            self.deliver_messages()
        return events

    def deliver_messages(self):
        for message in iter(self.gateway.pop_message, None):
            self.published.append(message)
            for collector in filter(None, [*self.other_collectors, self.collector]):
                if response := collector.handle_message(message, self.unix_s):
                    self.gateway.handle_message(*response)

    def stop(self):
        self.gateway.stop()
        self.deliver_messages()
        while not self.gateway.is_drained:
            self.run(1)
        self.gateway.close()

    def get_payloads(self, kind):
        return [message.payload for message in self.published if message.topic.endswith(f"/{kind}")]

    def decode_reports(self):
        return [decode_report(payload) for payload in self.get_payloads(TopicKind.REPORT)]
