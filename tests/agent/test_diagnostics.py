import logging

from agent.diagnostics import DeduplicatingHandler


class LogHarness:
    def __init__(self, capsys):
        self.now_s = 0.0
        self._capsys = capsys
        self._handler = DeduplicatingHandler(lambda: self.now_s)
        self._logger = logging.Logger("test")
        self._logger.addHandler(self._handler)
        self.warning = self._logger.warning

    def advance_clock(self, duration_s):
        self.now_s += duration_s
        self._handler.write_repeat_counts()

    def read_lines(self):
        return [line.partition("WARNING ")[2] for line in self._capsys.readouterr().err.splitlines()]


def test_persistent_fault_is_logged_once_then_counted_with_backoff(capsys):
    log, record_count = LogHarness(capsys), 7 * 24 * 60 * 6
    for _ in range(record_count):
        log.warning("The port is gone.")
        log.advance_clock(10)
    log.advance_clock(86_400)
    first, *counts = log.read_lines()
    assert first == "The port is gone."
    assert len(counts) < 40
    assert sum(int(line.split()[0].replace(",", "")) for line in counts) == record_count - 1


def test_fault_is_logged_again_after_it_stops(capsys):
    log = LogHarness(capsys)
    for _ in range(2):
        log.warning("The port is gone.")
        log.advance_clock(3600)
    assert log.read_lines() == ["The port is gone."] * 2


def test_distinct_faults_produce_bounded_log(capsys):
    log = LogHarness(capsys)
    for number in range(10_000):
        log.warning("Fault %d.", number)
    log.advance_clock(3600)
    assert len(log.read_lines()) < 100


def test_log_line_is_escaped_and_truncated(capsys):
    log = LogHarness(capsys)
    log.warning("Refused %s.", "a\nERROR forged\x1b[2J" + "x" * 10_000)
    (line,) = log.read_lines()
    assert line.startswith(r"Refused a\nERROR forged\x1b[2J") and len(line) < 700
