"""Shows progress on standard error, after a delay that hides it for short runs."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy import rich.console
lazy import rich.progress

type ProgressCallback = Callable[[str, float, float], object]
"""Called with the name of the stage, the amount completed, and the total amount."""

_BAR_DELAY_S = 1.0
# Without a terminal, as in a CI log, progress is printed as lines at this interval.
_LINE_INTERVAL_S = 5.0


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar if standard error is a terminal, and prints lines otherwise."""
    display = _ProgressBar() if sys.stderr.isatty() else _ProgressLines()
    try:
        yield display.update
    finally:
        display.close()


class _ProgressBar:
    def __init__(self) -> None:
        self._show_after_s = time.monotonic() + _BAR_DELAY_S
        self._bar: rich.progress.Progress | None = None

    def update(self, stage: str, completed: float, total: float) -> None:
        if time.monotonic() < self._show_after_s:
            return
        if self._bar is None:
            self._bar = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
            self._bar.add_task(stage, completed=int(completed), total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=stage, completed=completed, total=total)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


class _ProgressLines:
    def __init__(self) -> None:
        self._next_line_s = time.monotonic() + _LINE_INTERVAL_S

    def update(self, stage: str, completed: float, total: float) -> None:
        if time.monotonic() >= self._next_line_s:
            self._next_line_s = time.monotonic() + _LINE_INTERVAL_S
            print(f"{stage}: {completed / max(total, 1):.0%}", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Do nothing: printed lines stay."""
