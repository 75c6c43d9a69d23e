"""Runs a package of benchmarks, and prints each result as a row of a Markdown table."""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# A child's peak resident size starts at its parent's, so a small process stands between the two.
_LAUNCHER_SCRIPT = """
import os, sys

_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
print("\\n", usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, end="")
sys.exit(os.waitstatus_to_exitcode(status))
"""
TABLE_HEADER = "| Check | edgesketch | Peers | Target | Met |\n|---|---|---|---|---|"


@dataclass(frozen=True)
class BenchmarkResult:
    """One row of the table. `is_met` is None if there is no `target`."""

    description: str
    measured: str
    peers: str = ""
    target: str = ""
    is_met: bool | None = None

    def format_row(self) -> str:
        status = {True: "yes", False: "**no**", None: ""}[self.is_met]
        return f"| {self.description} | {self.measured} | {self.peers} | {self.target} | {status} |"


def measure_cpu_s(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the minimum CPU time of `repeat_count` calls of `function`, to reduce noise from other load."""
    durations_s = []
    for _ in range(repeat_count):
        start_s = time.process_time()
        function()
        durations_s.append(time.process_time() - start_s)
    return min(durations_s)


def measure_python_process(*arguments: str | Path) -> tuple[float, float, bytes]:
    """Run Python with `arguments`. Return its CPU seconds, its peak resident MiB and its standard output."""
    # An installed program has its bytecode cached, regardless of this environment.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", _LAUNCHER_SCRIPT, *arguments]
    result = subprocess.run(command, capture_output=True, check=True, env=variables)
    output, _, usage = result.stdout.rpartition(b"\n")
    cpu_s, peak_mib = map(float, usage.split())
    return cpu_s, peak_mib, output


def run_benchmarks(package: str) -> None:
    """Call `run_benchmark(data_directory)` in each public module of `package`, or those in `sys.argv`."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = [module.name for module in modules if not module.name.startswith("_")]
    parser = argparse.ArgumentParser(prog=f"python -m {package}")
    parser.add_argument("only", nargs="*", choices=names)
    parser.add_argument("--data", type=Path, help="the directory of public data sets")
    arguments = parser.parse_args()
    print(TABLE_HEADER)
    for name in arguments.only or names:
        for result in importlib.import_module(f"{package}.{name}").run_benchmark(arguments.data):
            print(result.format_row(), flush=True)
