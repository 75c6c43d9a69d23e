import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import require_program

UNIT_DIRECTORY = Path(__file__).parents[2] / "deploy/systemd"
# systemd scores exposure from 0 to 100, and gives a unit with no hardening 96.
MAX_EXPOSURE = 20


@pytest.mark.parametrize("name", ["edgesketch-agent.service", "edgesketch-collector.service"])
def test_unit_file_is_valid_and_hardened(name, tmp_path):
    analyze = require_program("systemd-analyze")
    unit = tmp_path / name
    unit.write_text(
        (UNIT_DIRECTORY / name).read_text().replace("/opt/edgesketch/bin", str(Path(sys.executable).parent))
    )
    verify_result = subprocess.run([analyze, "verify", "--man=no", unit], capture_output=True, text=True)
    assert verify_result.returncode == 0 and name not in verify_result.stderr, verify_result.stderr
    command = [analyze, "security", "--offline=true", f"--threshold={MAX_EXPOSURE}", unit]
    security_result = subprocess.run(command, capture_output=True, text=True)
    assert security_result.returncode == 0, security_result.stdout
