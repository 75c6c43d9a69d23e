"""A hardware-in-the-loop test of your own firmware. Run it with pytest.

Here the firmware is the Arduino sender, built for the PC. For a physical board, pass its
port instead of the command line: Rig("serial:///dev/ttyACM0?baud=115200").
"""

import shutil
import subprocess
from pathlib import Path

import pytest

from edgesketch.testing import Rig


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    gcc = shutil.which("gcc") or pytest.skip("needs the program gcc")
    program = tmp_path_factory.mktemp("firmware") / "sender"
    source = Path(__file__).parent / "arduino/host/main.c"
    subprocess.run([gcc, "-Wall", "-Wextra", "-Werror", "-o", program, source], check=True)
    return program


def test_all_frames_are_decoded_and_form_two_modes(firmware):
    with Rig([firmware, "3000"]) as rig:
        rig.read()
        assert sum(stream.readings for report in rig.flush() for stream in report.streams) == 3000
        assert rig.skipped == {}
        currents = sorted(mode.centre["current_a"] for mode in rig.modes())
        assert currents == pytest.approx([0.6, 8.6], abs=0.1)


def test_bearing_fault_raises_novelty_event(firmware):
    with Rig([firmware, "4000", "3000"], learn_for="30m") as rig:
        rig.read(3000)
        assert rig.events == []
        event = rig.wait_for_event("novelty", within="10m")
        assert list(event.channels) == ["vibration_mm_s"]


def test_missing_readings_raise_silent_event(firmware):
    with Rig([firmware, "3000"], learn_for="30m") as rig:
        rig.read()
        rig.advance("2h")
        assert [event.kind for event in rig.events] == ["silent"]
