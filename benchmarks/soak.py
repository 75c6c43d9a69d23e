"""A simulated year of one gateway, in one process: memory and disk stay flat, and the totals are exact.

Each month has two days with no broker and three with no collector, and each quarter has a fault.
Run it with `python -m benchmarks.soak`. It exits with 1 if memory grows or a reading is lost.
"""

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from firmware_sim import Pump
from summaries.units import DAY_S
from tests.support.simulated_gateway import COLLECTOR_ONLINE, SimulatedGateway

READING_INTERVAL_S = 20
MONTH_DAYS = 30
# The mode registry retains modes for 30 days, so it reaches its full size only after that.
WARM_UP_DAYS = 2 * MONTH_DAYS
# Allocator noise alone changes the resident size by over 1 MiB from day to day.
MAX_GROWTH_MIB = 2.0


def run_soak(day_count: int, step_s: int, directory: Path) -> bool:
    simulation, pump = SimulatedGateway(directory), Pump(rate_hz=1 / READING_INTERVAL_S)
    collector, delivered_count, resident_mib = simulation.collector, 0, []

    def add_readings() -> None:
        values = pump.read(step_s // READING_INTERVAL_S).values
        if day % 90 == 45:
            values[:, 0] *= 1.5 + day / 100
        simulation.add_readings(values, pump.channels)

    print("| Day | Resident MiB | State folder MB | Readings counted |\n|---|---|---|---|")
    for day in range(1, day_count + 1):
        if day % MONTH_DAYS in (5, 7):
            simulation.set_online(not simulation.is_online)
        elif day % MONTH_DAYS in (15, 18):
            simulation.collector = None if simulation.collector else collector
            simulation.gateway.handle_message(*COLLECTOR_ONLINE)
        simulation.run(DAY_S, step_s, add_readings)
        # Clear the test doubles' records, which would otherwise count as the gateway's memory.
        delivered_count += collector.reading_count
        collector.counted.clear()
        simulation.published.clear()
        resident_mib.append(_read_resident_mib())
        if day % MONTH_DAYS == 0 or day == day_count:
            disk_mb = sum(file.stat().st_size for file in directory.iterdir()) / 1e6
            print(f"| {day} | {resident_mib[-1]:.1f} | {disk_mb:.1f} | {delivered_count:,} |", flush=True)

    simulation.collector = collector
    simulation.set_online()
    simulation.stop()
    delivered_count += collector.reading_count
    sent_count = day_count * DAY_S // READING_INTERVAL_S
    growth_mib = max(resident_mib) - max(resident_mib[:WARM_UP_DAYS])
    print(f"\n{delivered_count:,} of {sent_count:,} readings were counted.")
    print(f"After day {WARM_UP_DAYS}, the highest resident size grew by {growth_mib:.2f} MiB.")
    return delivered_count == sent_count and growth_mib < MAX_GROWTH_MIB


def _read_resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument(
        "--step",
        type=int,
        choices=[60, 300, 1800],
        default=1800,
        help="seconds per tick; shorter takes longer",
    )
    arguments = parser.parse_args()
    if arguments.days <= WARM_UP_DAYS:
        parser.error(f"--days must be over {WARM_UP_DAYS}, the warm-up period that sets the memory baseline")
    logging.disable()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        sys.exit(0 if run_soak(arguments.days, arguments.step, Path(directory)) else 1)


if __name__ == "__main__":
    main()
