"""Two collectors on one PostgreSQL store: their memory, page latency, sharing of work and failover.

    python -m benchmarks.scale --streams 20000 --groups 1 --report-every 1d

A stream's 30 days take 0.2 MB on disk with daily reports, and 1.8 MB with a report every 5 minutes.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import httpx
from sqlalchemy import Text, cast, func, select, text

from benchmarks.results import TABLE_HEADER, BenchmarkResult
from benchmarks.speed._fleet import ReportGenerator, populate_store
from collector.analysis.cohorts import plan_cohorts
from collector.store import Store, open_store, schema
from summaries.units import DAY_S, parse_seconds
from tests.support.postgres import Postgres
from tests.support.processes import EDGESKETCH, Mosquitto, Process, find_free_port
from transport.links.mqtt import MqttLink
from transport.protocol import topics
from transport.protocol.event_codec import pack_event
from transport.protocol.report import Event
from transport.urls import parse_broker

_TIMEOUT_S = 1800
_MAX_RSS_MIB, _MAX_PAGE_S, _MAX_FAULT_S = 500, 1, 60
_NEW_RANGE = "29d"
# The database records who stores each result, so the count does not depend on the collectors' own logs.
_AUDIT_STATEMENTS = (
    "CREATE TABLE audit (range_key text, group_id text, cohort int, collector text)",
    """CREATE FUNCTION record_analysis() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO audit
        VALUES (NEW.range_key, NEW.group_id, NEW.cohort, current_setting('application_name'));
        RETURN NEW; END $$""",
    "CREATE TRIGGER audit AFTER UPDATE ON analyses FOR EACH ROW EXECUTE FUNCTION record_analysis()",
    "ANALYZE",
)


def run_benchmark(stream_count: int, group_count: int, interval_s: float) -> Iterator[BenchmarkResult]:
    generator, report_count = ReportGenerator(interval_s), int(30 * DAY_S // interval_s)
    start_s = time.time() - (report_count + 1) * interval_s
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres, broker = Postgres(), Mosquitto(directory, "allow_anonymous true")
        stack.callback(postgres.destroy_cluster)
        stack.callback(broker.kill)
        url = postgres.create_database()
        store = stack.enter_context(open_store(url))
        populate_store(store, generator, stream_count, range(report_count), start_s)
        cohort_count = _prepare_store(store, group_count)
        # Write-back of the bulk load would block the first reads, and a store in service has none.
        with store.begin_write() as connection:
            connection.execute(text("CHECKPOINT"))
        os.sync()
        (first, first_client), (second, client) = (
            _start_collector(stack, directory, broker, f"{url}?application_name={name}") for name in "ab"
        )

        started_s = time.monotonic()
        latencies_s = [*_poll_page(each, "/") for each in (first_client, client)]
        yield _describe_sharing(
            store, f"{stream_count:,} streams over all time", "null", cohort_count, started_s
        )
        yield _describe_latency("The fleet's page, during that analysis", latencies_s)
        for title, path in (
            ("The fleet's page", "/"),
            ("A group's page", "/groups/group-0"),
            ("A stream's page", f"/streams/{stream_count // 2}"),
            ("A gateway's page", f"/gateways/site-{stream_count // 2}"),
            ("A search of the fleet", "/?find=site-12"),
            ("A search of a group", "/groups/group-0?find=site-12"),
            ("The inventory", "/inventory"),
            ("The alerts page", "/alerts"),
        ):
            yield _describe_latency(title, [*_poll_page(each, path) for each in (first_client, client) * 2])

        started_s = time.monotonic()
        latency_s = first_client.get(f"/?since={_NEW_RANGE}").elapsed.total_seconds()
        while Counter(name for _, name in _read_audit(store, _NEW_RANGE))["a"] < max(1, cohort_count // 8):
            time.sleep(0.2)
        first_rss_mib = first.read_peak_rss_mib()
        first.kill()
        # Nobody asks the second collector for this range until it has finished the work.
        while len(dict(_read_audit(store, _NEW_RANGE))) < cohort_count:
            if time.monotonic() - started_s > _TIMEOUT_S:
                raise TimeoutError(f"the range was not analyzed within {_TIMEOUT_S} s")
            time.sleep(1)
        title = "A new range, whose collector is killed"
        yield _describe_sharing(store, title, _NEW_RANGE, cohort_count, started_s)
        yield _describe_latency("Its page", [latency_s, *_poll_page(client, f"/?since={_NEW_RANGE}")])

        yield _describe_latency("This week against last", _poll_page(client, "/compare?since=7d"))

        event = Event("e1", "novelty", time.time(), message="planted fault", channels={"current_a": 5.0})
        report = generator.create_report(stream_count - 1, report_count, start_s, events=[pack_event(event)])
        with MqttLink(parse_broker(broker.url)) as link:
            link.wait_until_connected()
            started_s = time.monotonic()
            link.publish_message(topics.build_topic(report.gateway, topics.TopicKind.REPORT), report.payload)
            _poll_page(client, "/", event.message)
        delay_s = time.monotonic() - started_s
        title = "A new fault, from its report to the fleet's page"
        yield BenchmarkResult(title, f"{delay_s:.1f} s", "", f"{_MAX_FAULT_S} s", delay_s < _MAX_FAULT_S)
        peaks_mib = first_rss_mib, second.read_peak_rss_mib()
        measured = " and ".join(f"{peak_mib:.0f} MiB" for peak_mib in peaks_mib)
        title = "Each collector's peak memory"
        yield BenchmarkResult(title, measured, "", f"{_MAX_RSS_MIB} MiB", max(peaks_mib) < _MAX_RSS_MIB)


def _prepare_store(store: Store, group_count: int) -> int:
    """Divide the streams into `group_count` groups, install the audit table, and return the cohort count."""
    with store.begin_write() as connection:
        group_id = "group-" + cast(schema.streams.c.id % group_count, Text)
        connection.execute(schema.streams.update().values(group_id=group_id))
        for statement in _AUDIT_STATEMENTS:
            connection.execute(text(statement))
        return len(plan_cohorts(connection))


def _start_collector(
    stack: ExitStack, directory: Path, broker: Mosquitto, url: str
) -> tuple[Process, httpx.Client]:
    port = find_free_port()
    command = [
        *EDGESKETCH,
        "collector",
        "--broker",
        broker.url,
        "--store",
        url,
        "--listen",
        f"127.0.0.1:{port}",
    ]
    collector = Process(command, directory / f"collector-{port}.log")
    stack.callback(collector.kill)
    collector.wait_for_log("Connected to")
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_TIMEOUT_S, trust_env=False)
    return collector, stack.enter_context(client)


def _poll_page(client: httpx.Client, path: str, expected_text: str = 'data-ready="true"') -> list[float]:
    """Request `path` as often as a browser does until it has `expected_text`, and return the latencies."""
    latencies_s, deadline_s = [], time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline_s:
        response = client.get(path).raise_for_status()
        latencies_s.append(response.elapsed.total_seconds())
        if expected_text in response.text:
            return latencies_s
        time.sleep(4)
    raise TimeoutError(f"{path} did not contain {expected_text!r} within {_TIMEOUT_S} s")


def _read_audit(store: Store, since: str) -> list[tuple[tuple[str, int], str]]:
    """Return the cohort and the collector's name of each result stored for the range from `since`."""
    query = text("SELECT group_id, cohort, collector FROM audit WHERE range_key ~ ('\\[\"?' || :since)")
    with store.begin_read() as connection:
        return [
            ((group, cohort), name) for group, cohort, name in connection.execute(query, {"since": since})
        ]


def _describe_sharing(
    store: Store, title: str, since: str, cohort_count: int, started_s: float
) -> BenchmarkResult:
    elapsed_s, counts = time.monotonic() - started_s, Counter(name for _, name in _read_audit(store, since))
    with store.begin_read() as connection:
        is_range = schema.analyses.c.range_key.regexp_match(f'\\["?{since}')
        cost_s = connection.execute(select(func.sum(schema.analyses.c.cost_s)).where(is_range)).scalar_one()
    return BenchmarkResult(
        f"{title}: cohorts that each collector analyzed",
        f"{counts['a']} and {counts['b']} of {cohort_count}, in {cost_s:.0f} CPU s and {elapsed_s:.0f} s",
        target="each once",
        is_met=counts.total() == cohort_count,
    )


def _describe_latency(title: str, latencies_s: list[float]) -> BenchmarkResult:
    slowest_s = max(latencies_s)
    measured = f"{min(latencies_s):.2f} to {slowest_s:.2f} s"
    return BenchmarkResult(
        f"{title}: time to answer", measured, "", f"{_MAX_PAGE_S} s", slowest_s < _MAX_PAGE_S
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale")
    parser.add_argument("--streams", type=int, default=20_000, help="one for each gateway")
    parser.add_argument("--groups", type=int, default=1)
    parser.add_argument("--report-every", type=parse_seconds, default=DAY_S, metavar="DURATION")
    arguments = parser.parse_args()
    print(TABLE_HEADER)
    for result in run_benchmark(arguments.streams, arguments.groups, arguments.report_every):
        print(result.format_row(), flush=True)
