"""The agent counts each reading of a log file once, however often and in whatever form it reads the file."""

import gzip
import shutil
from dataclasses import replace

import pytest

from agent.inputs.dispatcher import BatchDispatcher
from agent.inputs.sources import build_sources
from agent.settings.source import parse_source_settings
from tests.support.simulated_gateway import START_UNIX_S, SimulatedGateway, get_record_only_settings

FIRST_S = int(START_UNIX_S) - 10**6


@pytest.fixture
def site(ram_path):
    return SimulatedGateway(ram_path / "state", stream_settings=get_record_only_settings)


def build_log(numbers, *, is_timed=True):
    rows = (f"{FIRST_S + 5 * n}," * is_timed + f"{'ab'[n % 2]},{n * 37 % 1009}.5\n" for n in numbers)
    return ("time," * is_timed + "device,level\n" + "".join(rows)).encode()


def read_log(site, directory, content, after_batch=lambda: False):
    """Read `content` as a file until its end, or until `after_batch` returns True."""
    (directory / "log").write_bytes(content)
    [source] = build_sources([parse_source_settings(str(directory / "log"), directory)])
    source.set_bindings(site.gateway.bindings)
    dispatcher = BatchDispatcher([source], {}, site.gateway.load_file_prefixes, site.gateway.check_overlaps)
    while not source.has_ended:
        for batch in dispatcher.read_batches(0.0):
            site.gateway.add_batch(batch, 0.0)
            if after_batch():
                return


def count_after_reading(site, directory, content):
    read_log(site, directory, content)
    site.stop()
    site.start()
    return site.collector.reading_count


@pytest.mark.parametrize(("is_timed", "step"), [(True, 1), (True, -1), (False, 1)])
def test_repeated_grown_and_compressed_log_counts_once(site, ram_path, is_timed, step):
    short, long = (build_log(range(count)[::step], is_timed=is_timed) for count in (1501, 3000))
    contents = short, short, long, gzip.compress(long)
    assert [count_after_reading(site, ram_path, content) for content in contents] == [1501, 1501, 3000, 3000]
    expected_mean = sum(n * 37 % 1009 + 0.5 for n in range(3000)) / 3000
    assert site.collector.compute_statistics()["level"]["mean"] == pytest.approx(expected_mean)


def test_different_log_with_same_start_counts_whole(site, ram_path):
    count_after_reading(site, ram_path, build_log(range(100), is_timed=False))
    assert (
        count_after_reading(site, ram_path, build_log([*range(50), *range(500, 600)], is_timed=False)) == 250
    )


def test_incomplete_last_line_and_older_copy_are_not_counted_again(site, ram_path):
    contents = build_log(range(100))[:-3], build_log(range(200)), build_log(range(60))
    assert [count_after_reading(site, ram_path, content) for content in contents] == [100, 200, 200]


@pytest.mark.parametrize("batch_count", [1, 2, 5])
@pytest.mark.parametrize("step", [1, -1])
def test_reading_resumes_exactly_after_power_cut(site, ram_path, batch_count, step):
    content, counts = build_log(range(40_000)[::step][::2]).replace(b"a,", b"b,"), iter(range(1, 100))

    def run_tick():
        site.run(batch_count * 20, batch_count * 20)
        return next(counts) == min(batch_count, 2)

    read_log(site, ram_path, content, run_tick)
    shutil.copytree(site.settings.state_dir, ram_path / "image")
    site.gateway.close()
    site.settings = replace(site.settings, state_dir=ram_path / "image")
    site.start()
    assert 0 < site.collector.reading_count < 20_000
    assert count_after_reading(site, ram_path, content) == 20_000
    assert not site.collector.uncounted_reading_count


def test_overlap_with_different_log_is_logged(site, ram_path, caplog):
    count_after_reading(site, ram_path, build_log(range(100)))
    count_after_reading(site, ram_path, build_log(range(100, 200)))
    assert "overlaps" not in caplog.text
    count_after_reading(site, ram_path, build_log(range(150, 250)))
    assert "overlaps" in caplog.text


def test_different_log_without_timestamps_is_logged(site, ram_path, caplog):
    count_after_reading(site, ram_path, build_log(range(100), is_timed=False))
    count_after_reading(site, ram_path, build_log(range(200), is_timed=False))
    assert "no timestamps" not in caplog.text
    count_after_reading(site, ram_path, build_log(range(150, 250), is_timed=False))
    assert "no timestamps" in caplog.text


@pytest.mark.parametrize("is_timed", [True, False])
def test_readings_that_another_sender_has_stored_set_a_fault(site, ram_path, caplog, is_timed):
    for count in (100, 200):
        count_after_reading(site, ram_path, build_log(range(count), is_timed=is_timed))
    assert "counted twice" not in caplog.text
    other = SimulatedGateway(stream_settings=get_record_only_settings)
    other.collector = site.collector
    read_log(other, ram_path, build_log(range(150, 300), is_timed=is_timed))
    other.stop()
    assert b"counted twice" in other.get_payloads("status")[-1] and "counted twice" in caplog.text


def test_reports_of_a_log_are_sent_without_a_collector(site, ram_path):
    site.collector = None
    read_log(site, ram_path, build_log(range(100)))
    site.stop()
    assert sum(stream.readings for report in site.decode_reports() for stream in report.streams) == 100


@pytest.mark.parametrize("line_format", ["{time},{power}", "time={time} power={power}"])
def test_later_log_keeps_the_unit_of_the_first(site, ram_path, line_format):
    for start_s, power in ((FIRST_S, "500 W"), (FIRST_S + 100, "1.5 kW")):
        lines = [line_format.format(time=start_s + index, power=power) for index in range(10)]
        count_after_reading(site, ram_path, "\n".join(["time,power", *lines, ""]).encode())
    assert site.collector.compute_statistics()["power"]["mean"] == 1000
