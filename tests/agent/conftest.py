import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def ram_path():
    """Like tmp_path, for tests that commit thousands of times and would wait on a real disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as name:
        yield Path(name)
