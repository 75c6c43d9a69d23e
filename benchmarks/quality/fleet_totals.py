"""Compares the collector's statistics for a replayed fleet with those that pandas computes from the file."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.results import BenchmarkResult
from tests.support.processes import EDGESKETCH, Mosquitto, Process, find_free_port, run_edgesketch


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    if data_directory is None:
        return
    frame = pd.read_csv(data_directory / "streams/beijing_fleet.csv.gz", float_precision="round_trip")
    with tempfile.TemporaryDirectory() as directory:
        fleet = _replay_as_gateways(frame, Path(directory))
    (group,) = fleet["groups"]
    actual = pd.DataFrame(group["channels"])
    expected = (
        frame.drop(columns=["time", "device"]).agg(["count", "mean", "std"]).rename(index={"std": "sd"})
    )
    reading_counts = {gateway["name"]: gateway["readings"] for gateway in fleet["gateways"]}
    counts_agree = reading_counts == frame.groupby("device").size().to_dict() and all(
        actual.loc["count", name] == count for name, count in expected.loc["count"].items()
    )
    max_relative_error = (
        (actual.loc[["mean", "sd"]] / expected.loc[["mean", "sd"]] - 1).abs().to_numpy().max()
    )
    yield BenchmarkResult(
        f"Beijing's {len(reading_counts)} stations replayed as gateways, through mosquitto, against pandas",
        f"counts {'equal' if counts_agree else 'differ'}; "
        f"means and deviations within {max_relative_error:.0e}",
        target="equal, and within 1e-09",
        is_met=bool(counts_agree and max_relative_error < 1e-9),
    )


def _replay_as_gateways(frame: pd.DataFrame, directory: Path) -> dict:
    store_url = f"sqlite:///{directory}/fleet.db"
    broker = Mosquitto(directory)
    options = ["--broker", broker.url, "--store", store_url, "--listen", f"127.0.0.1:{find_free_port()}"]
    collector = Process([*EDGESKETCH, "collector", *options], directory / "collector.log")
    try:
        collector.wait_for_log("http://")
        for station, rows in frame.groupby("device"):
            log_path = directory / f"{station}.csv"
            rows.drop(columns="device").to_csv(log_path, index=False)
            run_edgesketch("replay", log_path, "--broker", broker.url, "--gateway", station, check=True)
    finally:
        collector.stop()
        broker.kill()
    return json.loads(run_edgesketch("fleet", "--store", store_url, "--json", check=True).stdout)
