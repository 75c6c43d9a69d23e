"""The `edgesketch` command, with adjustable clocks and a short tick interval in the agent.

The first argument is the path of a file with two offsets in seconds: one for both the monotonic clock and
the wall clock, and one for the wall clock only.
"""

import sys
import time
from pathlib import Path

from agent.process_tuning import preload_agent
from edgesketch.cli import main


class FakeClock:
    """Replaces the `time` module, and adds the offsets in the file at `path`."""

    def __init__(self, path):
        self._path = path

    def monotonic(self):
        return time.monotonic() + float(self._path.read_text().split()[0])

    def time(self):
        return time.time() + sum(map(float, self._path.read_text().split()))


if __name__ == "__main__":
    preload_agent()
    from agent import service

    service.time = FakeClock(Path(sys.argv.pop(1)))
    service.TICK_S = 0.01
    main()
