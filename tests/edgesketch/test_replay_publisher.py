"""Publishing a replayed file's reports through a real broker."""

import contextlib
import gzip
import threading

import msgspec
import pytest
from click.testing import CliRunner

from edgesketch.cli.commands.replay import run_command
from edgesketch.replay import publisher as publisher_module
from edgesketch.replay.publisher import ReplayPublisher
from tests.support.processes import wait_until
from tests.support.reports import build_stream_report
from tests.support.simulated_gateway import FakeCollector
from transport.errors import UserError
from transport.links.base import Message
from transport.links.mqtt import MqttLink
from transport.protocol import topics
from transport.urls import parse_broker


@contextlib.contextmanager
def run_subscriber(url, *, responds=True, is_lost=lambda message: False, store_id="store"):
    collector, done = FakeCollector(store_id), threading.Event()

    def serve_messages():
        while not done.is_set():
            for event in link.receive_events(0.05):
                response = (
                    isinstance(event, Message)
                    and not is_lost(event)
                    and collector.handle_message(event, 1.9e9)
                )
                if response and responds:
                    link.publish_message(response.topic, response.payload)

    with MqttLink(parse_broker(url), subscriptions=[topics.ALL_TOPICS]) as link:
        link.wait_until_connected()
        thread = threading.Thread(target=serve_messages)
        thread.start()
        try:
            yield collector
        finally:
            done.set()
            thread.join()


def build_single_reading_reports(report_count):
    return [build_stream_report([[n]], first_reading=n, start_s=n, end_s=n) for n in range(report_count)]


def replay_reports(url, report_count):
    with ReplayPublisher(url, "site", run_id="file") as publisher:
        publisher.publish_reports(build_single_reading_reports(report_count))
    return publisher


def set_window_parameters(monkeypatch, **changes):
    parameters = msgspec.structs.replace(publisher_module.WINDOW_PARAMETERS, **changes)
    monkeypatch.setattr(publisher_module, "WINDOW_PARAMETERS", parameters)


@pytest.fixture
def long_response_timeout(monkeypatch):
    set_window_parameters(monkeypatch, first_response_timeout_s=60)


def test_reports_beyond_broker_queue_are_stored_once_by_exit(mosquitto, long_response_timeout):
    with run_subscriber(mosquitto.url) as collector:
        assert replay_reports(mosquitto.url, 1500).is_acknowledged
        assert collector.reading_count == 1500
        replay_reports(mosquitto.url, 1500)
        assert collector.reading_count == 1500


def test_lost_reports_are_retransmitted(mosquitto, long_response_timeout):
    message_indexes = iter(range(10**6))
    with run_subscriber(
        mosquitto.url, is_lost=lambda m: m.topic.endswith("report") and next(message_indexes) % 7 == 0
    ) as collector:
        replay_reports(mosquitto.url, 100)
        assert collector.reading_count == 100


def test_late_collector_receives_spooled_reports(mosquitto, monkeypatch):
    set_window_parameters(monkeypatch, first_response_timeout_s=0)
    message_indexes = iter(range(10**6))
    with run_subscriber(mosquitto.url, is_lost=lambda message: next(message_indexes) < 100) as collector:
        with ReplayPublisher(mosquitto.url, "site", run_id="file") as publisher:
            publisher.publish_reports(build_single_reading_reports(300))
            wait_until(lambda: collector.reading_count > 100)
            set_window_parameters(monkeypatch, first_response_timeout_s=60)
        assert publisher.is_acknowledged and collector.reading_count == 300


def test_window_is_retransmitted_after_broker_restart(mosquitto, long_response_timeout):
    with run_subscriber(mosquitto.url) as collector:
        with ReplayPublisher(mosquitto.url, "site", run_id="file") as publisher:
            reports = build_single_reading_reports(200)
            publisher.publish_reports(reports[:100])
            mosquitto.kill()
            restart = threading.Timer(0.5, mosquitto.start)
            restart.start()
            publisher.publish_reports(reports[100:])
        restart.join()
        assert publisher.is_acknowledged and collector.reading_count == 200


def test_stalled_delivery_raises_user_error(mosquitto, long_response_timeout, monkeypatch):
    set_window_parameters(monkeypatch, stall_timeout_s=2)
    with (
        run_subscriber(mosquitto.url, is_lost=lambda message: message.topic.endswith("report")),
        pytest.raises(UserError, match="not getting through"),
    ):
        replay_reports(mosquitto.url, 3)


def test_plain_subscriber_receives_every_report_without_previews(mosquitto):
    with run_subscriber(mosquitto.url, responds=False) as subscriber:
        assert not replay_reports(mosquitto.url, 300).is_acknowledged
        wait_until(lambda: subscriber.reading_count == 300)


def test_unreachable_broker_error_names_address(mosquitto):
    mosquitto.kill()
    with pytest.raises(UserError, match=str(mosquitto.port)):
        replay_reports(mosquitto.url, 1)


def test_every_store_must_acknowledge(mosquitto, long_response_timeout, monkeypatch):
    set_window_parameters(monkeypatch, query_retry_s=60)
    indexes = iter(range(10**6))
    with (
        run_subscriber(mosquitto.url, store_id="staging") as staging,
        run_subscriber(
            mosquitto.url, is_lost=lambda m: m.topic.endswith("report") and next(indexes) % 7 == 0
        ) as lossy,
    ):
        with ReplayPublisher(mosquitto.url, "site", run_id="file") as publisher:
            while len(publisher._window._store_ids) < 2:
                publisher.resume_streams({})
            publisher.publish_reports(build_single_reading_reports(100))
        assert staging.reading_count == lossy.reading_count == 100


@pytest.mark.parametrize("order", ["oldest first", "newest first", "untimed"])
def test_log_counts_once_when_repeated_grown_or_compressed(mosquitto, long_response_timeout, tmp_path, order):
    def replay_log(reading_count, first_value=0, compress=bytes, flags=(), error=None):
        rows = [f"{1_700_000_000 + 7 * n},{first_value + n * n % 101}.5" for n in range(reading_count)]
        rows = ["time,level", *(rows[::-1] if order == "newest first" else rows)]
        text = "".join(f"{row.partition(',')[2] if order == 'untimed' else row}\n" for row in rows)
        (tmp_path / "log").write_bytes(compress(text.encode()))
        arguments = [str(tmp_path / "log"), "--json", "--broker", mosquitto.url, "--gateway", "site"]
        with pytest.raises(UserError, match=error) if error else contextlib.nullcontext():
            assert (
                CliRunner().invoke(run_command, [*arguments, *flags], catch_exceptions=False).exit_code == 0
            )
        return collector.reading_count

    with run_subscriber(mosquitto.url) as collector:
        assert [replay_log(20), replay_log(333), replay_log(500, compress=gzip.compress)] == [20, 333, 500]
        error = "no timestamps" if order == "untimed" else "Remove those times"
        assert replay_log(100, first_value=1, error=error) == 500
        assert replay_log(100, first_value=1, flags=["--allow-overlap"]) == 600
        assert not collector.uncounted_reading_count and not collector.quarantined
