"""A seeded search for the mix of input that gives an agent process its highest peak resident size.

Run it with `python -m benchmarks.memory`. It exits with 1 if a peak exceeds the agent's `--memory`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support.input_mixes import measure_mix


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 120), metavar=("FIRST", "END"))
    parser.add_argument("--floods", type=int, default=5, help="The number of floods in each mix.")
    parser.add_argument("--memory-mib", type=int, default=64)
    arguments = parser.parse_args()
    highest_mib = 0.0
    for seed in range(*arguments.seeds):
        with tempfile.TemporaryDirectory() as directory:
            peaks = measure_mix(
                seed, Path(directory), flood_count=arguments.floods, memory_mib=arguments.memory_mib
            )
        print(
            seed, "; ".join(f"{description}: {peak_mib:.1f}" for description, peak_mib in peaks), flush=True
        )
        highest_mib = max(highest_mib, peaks[-1][1])
    print(f"Highest peak: {highest_mib:.1f} MiB of {arguments.memory_mib}")
    return int(highest_mib >= arguments.memory_mib)


if __name__ == "__main__":
    sys.exit(main())
