import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from firmware_sim import Pump, encode, header
from tests.support.processes import Process, require_program, run_edgesketch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def subscriber(mosquitto, tmp_path):
    process = Process(
        [sys.executable, EXAMPLES / "subscriber.py", "127.0.0.1", mosquitto.port], tmp_path / "out"
    )
    process.wait_for_log("Waiting for reports")
    yield process
    process.kill()


def run_agent(source, mosquitto, tmp_path, **options):
    flags = ["--broker", mosquitto.url, "--gateway", "bench", "--state-dir", tmp_path / "state"]
    result = run_edgesketch("agent", "--source", source, *flags, "--report-every", "1h", **options)
    assert result.returncode == 0, result.stderr


def test_agent_decodes_output_of_c_example(mosquitto, subscriber, tmp_path):
    subprocess.run(
        [require_program("gcc"), "-o", tmp_path / "sender", EXAMPLES / "arduino/host/main.c"], check=True
    )
    with subprocess.Popen([tmp_path / "sender", "1000"], stdout=subprocess.PIPE) as sender:
        run_agent("-", mosquitto, tmp_path, stdin=sender.stdout)
    subscriber.wait_for_log("heaviest row")
    assert "bench : 1000 readings" in subscriber.log
    assert float(subscriber.log.partition("current_a: mean ")[2].partition(",")[0]) == pytest.approx(
        4.6, abs=0.02
    )


def test_subscriber_example_decodes_report_without_edgesketch(mosquitto, subscriber, tmp_path):
    samples = Pump().read(600)
    (tmp_path / "log.csv").write_bytes(b"".join([header(samples), *encode(samples)]))
    run_agent(tmp_path / "log.csv", mosquitto, tmp_path)
    subscriber.wait_for_log("heaviest row")
    current = samples.values[:, 0]
    assert f"current_a: mean {current.mean():.6g}, sd {current.std(ddof=1):.3g}" in subscriber.log
    centre = np.array(subscriber.log.partition("readings at")[2].split()[:6], float)
    assert ((samples.values.min(axis=0) - 0.1 <= centre) & (centre <= samples.values.max(axis=0) + 0.1)).all()
    assert "import edgesketch" not in (EXAMPLES / "subscriber.py").read_text()


def test_pandas_example_plots_pump_modes(tmp_path):
    command = [sys.executable, EXAMPLES / "pandas_modes.py", tmp_path / "modes.png"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(result.stdout.splitlines()) == 3
    assert (tmp_path / "modes.png").read_bytes().startswith(b"\x89PNG")
