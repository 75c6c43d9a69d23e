"""Subprocesses for tests and benchmarks: finding executables, starting them, and polling."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

EDGESKETCH = [sys.executable, "-m", "edgesketch"]


def require_program(program, *directories):
    """Return the path of `program` on PATH or in `directories`. Skip the test if it is not installed."""
    search_path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, directories)])
    return shutil.which(program, path=search_path) or pytest.skip(f"needs the program {program}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout_s=90, interval_s=0.1):
    """Poll `condition`, and return its first truthy result. The default timeout allows for a loaded host."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"the condition is still false after {timeout_s} s"
        time.sleep(interval_s)
    return result


def run_edgesketch(*arguments, **options):
    return subprocess.run([*EDGESKETCH, *map(str, arguments)], capture_output=True, text=True, **options)


class Process:
    """A background subprocess whose stdout and stderr are appended to `log_path`."""

    def __init__(self, command, log_path, **options):
        self._log_path = Path(log_path)
        with self._log_path.open("ab") as log:
            self.popen = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, text):
        """Block until the log contains `text`. Fail if the process exits first."""
        wait_until(lambda: text in self.log or self.popen.poll() is not None)
        assert text in self.log, self.log

    def read_peak_rss_mib(self):
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.popen.terminate()
        return self.popen.wait(90)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Mosquitto:
    """A mosquitto broker on loopback that can be killed and restarted on the same port."""

    def __init__(self, directory, settings="allow_anonymous true"):
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._config = Path(directory) / f"mosquitto-{self.port}.conf"
        # Started as root, mosquitto would switch to a user that cannot read the test's directory.
        self._config.write_text(f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\n{settings}\n")
        self.start()

    def start(self):
        self.process = Process(
            [require_program("mosquitto"), "-c", self._config], self._config.with_suffix(".log")
        )
        wait_until(lambda: is_listening(self.port) or self.process.popen.poll() is not None)
        assert self.process.popen.poll() is None, self.process.log

    def kill(self):
        self.process.kill()
