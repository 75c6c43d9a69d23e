"""`replay --labels`."""

import json

import numpy as np
import pandas as pd
from click.testing import CliRunner

from edgesketch.cli.commands.replay import run_command


def test_labels_have_every_reading_in_time_order_with_its_mode_and_score(tmp_path):
    indexes = np.arange(2400)
    is_on, is_spike = indexes // 100 % 2, (indexes >= 2350) & (indexes < 2356)
    frame = pd.DataFrame(
        {
            "time": pd.Timestamp("2026-01-05", tz="UTC") + pd.to_timedelta(5 * indexes, "s"),
            "device": np.where(indexes % 2, "=pump", "fan"),
            "current_a": np.random.default_rng(0).normal(10 * is_on + 50 * is_spike, 0.1),
        }
    )
    frame[::-1].to_csv(tmp_path / "log.csv", index=False)
    arguments = [tmp_path / "log.csv", "--labels", tmp_path / "labels.csv", "--learn-for", "1h", "--json"]
    result = CliRunner().invoke(run_command, list(map(str, arguments)), catch_exceptions=False)
    labels = pd.read_csv(tmp_path / "labels.csv", parse_dates=["time"])

    assert list(labels) == ["time", "device", "mode", "novelty"]
    assert (labels["time"] == frame["time"]).all()
    assert labels["device"][:2].tolist() == ["fan", "'=pump"]
    for stream in json.loads(result.stdout)["streams"]:
        rows = (frame["device"] == stream["device"]) & ~is_spike
        ids = [mode["id"] for mode in sorted(stream["modes"], key=lambda mode: mode["centre"]["current_a"])]
        assert (labels["mode"][rows] == np.array(ids)[is_on[rows]]).all()
    assert (labels["mode"][is_spike] == -1).all()
    assert labels["novelty"][is_spike].max() > 1 > labels["novelty"][2000:2350].median()
