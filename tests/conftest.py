import os

import pytest

from tests.support.browser import launch_browser
from tests.support.processes import EDGESKETCH, Mosquitto, Process
from tests.support.webhook import run_webhook

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped, and --no-skips is set: {report.longrepr}"
    return report


@pytest.fixture
def mosquitto(tmp_path):
    broker = Mosquitto(tmp_path)
    yield broker
    broker.kill()


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def webhook():
    with run_webhook() as server:
        yield server


@pytest.fixture
def start_edgesketch(tmp_path):
    """Provide a function that runs `edgesketch ARGUMENTS` in the background until the test ends."""
    processes = []

    def start_process(*arguments, **options):
        log_path = tmp_path / f"{arguments[0]}-{len(processes)}.log"
        processes.append(Process([*EDGESKETCH, *arguments], log_path, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
