import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgesketch import UserError
from edgesketch.testing import ColdRoom, Dropout, Pump, Rig, SerialPort, encode


def count_readings(reports):
    return sum(stream_report.readings for report in reports for stream_report in report.streams)


def test_serial_readings_advance_simulated_clock(tmp_path):
    samples = ColdRoom(rate_hz=0.1).read(500)
    with (
        SerialPort(tmp_path / "tty") as port,
        Rig(port.url, reading_every="10s") as rig,
        ThreadPoolExecutor() as pool,
    ):
        started_s = rig.now_s
        pool.submit(port.write, encode(samples, "frame"))
        rig.read(200)
        assert (count_readings(rig.flush()), rig.now_s - started_s) == (200, 2000)
        rig.run("50m")
        assert count_readings(rig.flush()) == 300


def test_stream_setting_applies_and_each_event_is_returned_once():
    with Rig(ColdRoom(rate_hz=0.1), limits={"coil_c": {"max": 8}}) as rig:
        first, second = (rig.wait_for_event("limit", within="8h") for _ in range(2))
    assert second.raised_s - first.raised_s == pytest.approx(6 * 3600, abs=1800)


def test_clock_advances_during_board_dropout():
    pump = Pump(rate_hz=0.1)
    with Rig(pump, learn_for="2h") as rig:
        rig.run("3h")
        pump.inject(Dropout())
        assert rig.wait_for_event(within="3h").kind == "silent"


def test_wait_for_event_error_mentions_learning_period():
    with Rig(Pump()) as rig, pytest.raises(AssertionError, match="still being learned"):
        rig.wait_for_event("novelty", within="2m")


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("print('1.5,2.5')", EOFError),
        ("raise SystemExit(3)", subprocess.CalledProcessError),
    ],
)
def test_early_program_exit_raises(program, error):
    with Rig([sys.executable, "-c", program]) as rig, pytest.raises(error):
        rig.read(10)


def test_silent_device_raises_timeout(tmp_path):
    with (
        SerialPort(tmp_path / "tty") as port,
        Rig(port.url, timeout="200ms") as rig,
        pytest.raises(TimeoutError),
    ):
        rig.read(1)


def test_invalid_port_or_setting_error_names_cause(tmp_path):
    with pytest.raises(UserError, match="ttyNONE"):
        Rig(f"serial://{tmp_path}/ttyNONE")
    with pytest.raises(UserError, match="lern_for"):
        Rig(Pump(), lern_for="1h")
