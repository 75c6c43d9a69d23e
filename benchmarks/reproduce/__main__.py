"""Prints each experiment's table as Markdown, and draws its figures."""

import argparse
import os
from pathlib import Path

lazy from benchmarks.reproduce import extended_grid, hpstream, pdstream, usdenclue
lazy from benchmarks.reproduce.harness import Harness

EXPERIMENT_NAMES = ("pdstream", "usdenclue", "extended_grid", "hpstream")


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    parser.add_argument("only", nargs="*", choices=EXPERIMENT_NAMES)
    parser.add_argument(
        "--data", type=Path, help="the directory of public data sets; docs/methods.md lists them"
    )
    parser.add_argument("--out", type=Path, default=Path("build/reproduce"), help="the output directory")
    arguments = parser.parse_args()
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a directory")
    harness = Harness(arguments.data, arguments.out)
    for name, module in zip(EXPERIMENT_NAMES, (pdstream, usdenclue, extended_grid, hpstream), strict=True):
        if name in (arguments.only or EXPERIMENT_NAMES):
            module.run_experiments(harness)
    print(f"\nThe figures are in {arguments.out}.")


if __name__ == "__main__":
    main()
