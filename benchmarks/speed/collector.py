"""Ingest rate and page latency with 1,000 gateways and 30 days of history, and storage per stream."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched
from pathlib import Path

import httpx
import psutil
from sqlalchemy import func, select

from benchmarks.results import BenchmarkResult, measure_python_process
from benchmarks.speed._fleet import REPORT_INTERVAL_S, ReportGenerator, populate_store
from collector.store import Store, open_store, schema
from collector.store.ingest import ReceivedReport, store_reports
from collector.store.rollup import REPORTS_PER_ROLLUP
from summaries.units import DAY_S
from tests.support.postgres import Postgres
from tests.support.processes import EDGESKETCH, Mosquitto, Process, find_free_port, wait_until
from transport.links.mqtt import MqttLink
from transport.protocol import topics
from transport.urls import parse_broker

GATEWAY_COUNT = 1000
_REPORTS_PER_DAY = DAY_S // REPORT_INTERVAL_S
_REPORTS_PER_MONTH = 30 * _REPORTS_PER_DAY
_TIMEOUT_S = 600
_MAX_ANALYSIS_MIB = 250
_MIN_REFERENCE_RATIO = 0.25

_ANALYSIS_SCRIPT = """
import sys, time
from agent.process_tuning import preload_collector
from collector.analysis.fleet_analysis import analyze_fleet
from collector.store import open_store
from collector.time_range import TimeRangeQuery

preload_collector()
with open_store(sys.argv[1]) as store, store.begin_read() as connection:
    started_s = time.process_time()
    analyze_fleet(connection, TimeRangeQuery("29d").parse())
    print(time.process_time() - started_s)
"""

_REFERENCE_SUBSCRIBER = """
import sqlite3, sys
import paho.mqtt.client as mqtt

database = sqlite3.connect(sys.argv[2])
database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE reports (topic, payload)")
count = 0

def insert_report(client, _, message):
    global count
    database.execute("INSERT INTO reports VALUES (?, ?)", (message.topic, message.payload))
    count += 1
    if count % 500 == 0:
        database.commit()
        print(f"stored {count}.", flush=True)

client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
client.on_message, client.on_subscribe = insert_report, lambda *_: print("ready", flush=True)
client.connect("127.0.0.1", int(sys.argv[1]))
client.subscribe("edgesketch/+/report", qos=1)
client.loop_forever()
"""


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    generator = ReportGenerator()
    start_s = time.time() - (_REPORTS_PER_MONTH + REPORTS_PER_ROLLUP) * REPORT_INTERVAL_S
    # One hour of reports from all gateways, which triggers one roll-up per stream.
    reports = list(
        generator.generate_reports(
            GATEWAY_COUNT, range(_REPORTS_PER_MONTH, _REPORTS_PER_MONTH + REPORTS_PER_ROLLUP), start_s
        )
    )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        yield from _measure_sqlite(directory, generator, reports, start_s)
        yield from _measure_postgresql(directory, generator, reports, start_s)
        yield from _measure_stream_storage(directory, generator)


def _measure_sqlite(
    directory: Path, generator: ReportGenerator, reports: list[ReceivedReport], start_s: float
) -> Iterator[BenchmarkResult]:
    url = f"sqlite:///{directory}/fleet.db"
    reference_rate = _measure_reference_rate(directory, reports)
    with open_store(url) as store:
        populate_store(store, generator, GATEWAY_COUNT, range(_REPORTS_PER_MONTH), start_s)
        yield _measure_analysis(url)
        with _run_collector(directory, url) as (collector, broker, client):
            group_id = client.get("/api/fleet").json()["groups"][0]["id"]
            elapsed_s, (collector_s, broker_s) = _measure_ingest(
                store, broker, reports, collector, broker.process
            )
            rate = len(reports) / collector_s
            yield BenchmarkResult(
                f"Full reports ({len(reports[0].payload):,} bytes) from MQTT into SQLite, roll-ups included",
                f"{rate:,.0f} a CPU second; {len(reports) / elapsed_s:,.0f} a second by the clock",
                f"a subscriber that only inserts them: {reference_rate:,.0f} "
                f"(ours is {rate / reference_rate:.2f}×)",
                f"1,000, and {_MIN_REFERENCE_RATIO}×",
                len(reports) / max(collector_s, elapsed_s) >= 1000
                and rate >= _MIN_REFERENCE_RATIO * reference_rate,
            )
            yield BenchmarkResult("mosquitto, carrying those", f"{len(reports) / broker_s:,.0f} a CPU second")
            pages = {
                "The fleet's page": "/",
                "A group's page": f"/groups/{group_id}",
                "A stream's page": "/streams/500",
                "A gateway's page": "/gateways/site-500",
                "The fleet's page, for a range not asked for before": "/?since=20d",
                "This week against last, not asked for before": "/compare?since=7d",
            }
            yield from (_measure_page(client, title, path) for title, path in pages.items())
            yield BenchmarkResult("That collector's peak memory", f"{collector.read_peak_rss_mib():.0f} MiB")


def _measure_analysis(url: str) -> BenchmarkResult:
    runs = [measure_python_process("-c", _ANALYSIS_SCRIPT, url) for _ in range(3)]
    cpu_s, peak_mib = min((float(output), peak_mib) for _, peak_mib, output in runs)
    return BenchmarkResult(
        f"Modes and oddness for a new range of 29 days, with {GATEWAY_COUNT:,} gateways",
        f"{cpu_s:.1f} CPU s in {peak_mib:.0f} MiB",
        target=f"{_MAX_ANALYSIS_MIB} MiB",
        is_met=peak_mib < _MAX_ANALYSIS_MIB,
    )


def _measure_postgresql(
    directory: Path, generator: ReportGenerator, reports: list[ReceivedReport], start_s: float
) -> Iterator[BenchmarkResult]:
    with ExitStack() as stack:
        postgres = Postgres(durable=True)
        stack.callback(postgres.destroy_cluster)
        url = postgres.create_database()
        store = stack.enter_context(open_store(url))
        # After two days of history, level 0 is in steady state: deletions match insertions.
        populate_store(
            store,
            generator,
            GATEWAY_COUNT,
            range(_REPORTS_PER_MONTH - 2 * _REPORTS_PER_DAY, _REPORTS_PER_MONTH),
            start_s,
        )
        collector, broker, client = stack.enter_context(_run_collector(directory, url))
        client.get("/api/fleet").raise_for_status()
        elapsed_s, (collector_s, server_s) = _measure_ingest(
            store, broker, reports, collector, postgres.process
        )
    yield BenchmarkResult(
        "The same reports into PostgreSQL, by a shared subscription",
        f"{len(reports) / collector_s:,.0f} a CPU second of the collector, "
        f"and {len(reports) / server_s:,.0f} of "
        f"the server; {len(reports) / elapsed_s:,.0f} a second by the clock",
    )


def _measure_stream_storage(directory: Path, generator: ReportGenerator) -> Iterator[BenchmarkResult]:
    path = directory / "year.db"
    with open_store(f"sqlite:///{path}") as store:
        # Ingest half a day per batch, because a larger one would leave free pages in the file.
        for batch in batched(
            generator.generate_reports(1, range(365 * _REPORTS_PER_DAY), 1.7e9),
            _REPORTS_PER_DAY // 2,
            strict=False,
        ):
            store_reports(store, batch)
    size_mb = path.stat().st_size / 1e6
    yield BenchmarkResult(
        "A year of one stream's full reports, on disk", f"{size_mb:.2f} MB", "", "5 MB", size_mb < 5
    )


@contextmanager
def _run_broker(directory: Path) -> Iterator[Mosquitto]:
    broker = Mosquitto(directory, "allow_anonymous true\nmax_queued_messages 0")
    try:
        yield broker
    finally:
        broker.kill()


@contextmanager
def _run_collector(directory: Path, url: str) -> Iterator[tuple[Process, Mosquitto, httpx.Client]]:
    address = f"127.0.0.1:{find_free_port()}"
    with (
        _run_broker(directory) as broker,
        httpx.Client(base_url=f"http://{address}", timeout=_TIMEOUT_S, trust_env=False) as client,
    ):
        command = [*EDGESKETCH, "collector", "--broker", broker.url, "--store", url, "--listen", address]
        collector = Process(command, directory / f"collector-{broker.port}.log")
        try:
            collector.wait_for_log("Connected to")
            yield collector, broker, client
        finally:
            collector.kill()


def _measure_ingest(
    store: Store, broker: Mosquitto, reports: Sequence[ReceivedReport], *processes: Process
) -> tuple[float, list[float]]:
    """Publish `reports`, and return the time until all are committed and the CPU time of each process."""

    def read_received_bytes() -> int:
        with store.begin_read() as connection:
            return connection.execute(select(func.sum(schema.gateways.c.month_bytes))).scalar_one()

    expected_bytes = read_received_bytes() + sum(len(report.payload) for report in reports)
    started_s, initial_cpu_s = time.monotonic(), [_get_cpu_time_s(process) for process in processes]
    _publish_reports(broker, reports)
    wait_until(lambda: read_received_bytes() == expected_bytes, _TIMEOUT_S)
    return time.monotonic() - started_s, [
        _get_cpu_time_s(p) - s for p, s in zip(processes, initial_cpu_s, strict=True)
    ]


def _measure_reference_rate(directory: Path, reports: Sequence[ReceivedReport]) -> float:
    with _run_broker(directory) as broker:
        command = [sys.executable, "-c", _REFERENCE_SUBSCRIBER, broker.port, directory / "reference.db"]
        reference = Process(command, directory / "reference.log")
        try:
            reference.wait_for_log("ready")
            initial_cpu_s = _get_cpu_time_s(reference)
            _publish_reports(broker, reports)
            reference.wait_for_log(f"stored {len(reports)}.")
            return len(reports) / (_get_cpu_time_s(reference) - initial_cpu_s)
        finally:
            reference.kill()


def _get_cpu_time_s(process: Process) -> float:
    """Return the CPU time of `process`, including its running and terminated children."""
    parent = psutil.Process(process.popen.pid)
    return sum(sum(member.cpu_times()[:4]) for member in (parent, *parent.children()))


def _publish_reports(broker: Mosquitto, reports: Sequence[ReceivedReport]) -> None:
    with MqttLink(parse_broker(broker.url)) as link:
        link.wait_until_connected()
        for batch in batched(reports, 200, strict=False):
            for report in batch:
                link.publish_message(
                    topics.build_topic(report.gateway, topics.TopicKind.REPORT), report.payload
                )
            link.flush(60)


def _measure_page(client: httpx.Client, title: str, path: str) -> BenchmarkResult:
    """Measure the wall-clock latency of `path`, polling like `live.js` until the page is complete."""
    started_s, latencies_s, complete_s = time.monotonic(), [], []
    while len(complete_s) < 3:
        response = client.get(path).raise_for_status()
        latencies_s.append(response.elapsed.total_seconds())
        if 'data-ready="true"' in response.text:
            complete_s.append(time.monotonic() - started_s)
        else:
            time.sleep(0.7)
    suffix = f"; its modes fill in after {complete_s[0]:.1f} s" if len(latencies_s) > len(complete_s) else ""
    check = f"{title}: slowest answer, with {GATEWAY_COUNT:,} gateways and 30 days"
    return BenchmarkResult(
        check, f"{max(latencies_s):.2f} s{suffix}", target="1 s", is_met=max(latencies_s) < 1
    )
