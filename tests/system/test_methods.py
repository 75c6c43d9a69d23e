"""The published methods and the classifier, from the command line and in an agent process."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from firmware_sim import Pump
from tests.support.processes import run_edgesketch, wait_until

SETTINGS = {
    "connected": '{name = "connected", intervals = 15, ranges = {current_a = [0, 15], flow_m3_h = [0, 60]}}',
    "denclue": '{name = "denclue", burst = 4, accuracy = {bearing_c = 0.5}}',
    "peaks": '"peaks"',
    "projected": '"projected"',
}


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    samples = Pump(seed=5).read(6000)
    rows = np.c_[samples.values, samples.modes].tolist()
    path = tmp_path_factory.mktemp("log") / "pump.csv"
    path.write_text("".join(f"{','.join(row)}\n" for row in [[*samples.channels, "state"], *rows]))
    return path


def run_replay(*arguments):
    result = run_edgesketch("replay", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["streams"][0]


def approximate_currents(centres):
    return pytest.approx(sorted(centre["current_a"] for centre in centres), abs=0.5)


def get_true_currents(samples):
    return sorted(Pump().modes[name]["current_a"] for name in set(samples.modes))


@pytest.mark.parametrize("method", SETTINGS)
def test_replay_finds_pump_modes(method, log_path):
    modes = run_replay(log_path, "--method", method)["modes"]
    assert get_true_currents(Pump(seed=5).read(6000)) == approximate_currents(
        mode["centre"] for mode in modes
    )
    assert all("current_a" in mode.get("defining_channels", ()) for mode in modes) == (method == "projected")


def test_replay_writes_decision_graph_as_json_and_svg(log_path, tmp_path):
    modes = run_replay(log_path, "--method", "peaks", "--decision-graph", tmp_path / "graph.json")["modes"]
    points = json.loads((tmp_path / "graph.json").read_text())["points"]
    assert sum(point["weight"] for point in points) == pytest.approx(6000)
    peaks = sorted(points, key=lambda point: -point["rho"] * point["delta"])[: len(modes)]
    assert {(point["mode"], point["role"]) for point in peaks} == {(mode["id"], "centre") for mode in modes}

    run_replay(log_path, "--method", "peaks", "--decision-graph", tmp_path / "graph.svg")
    assert len(ElementTree.parse(tmp_path / "graph.svg").findall("{*}circle")) == len(points)


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--method", "connected", "--param", "ranges.curent_a=[0, 15]"], "channel 'curent_a'"),
        (["--train", "bearing_c", "--classifier", "out"], "different labels"),
    ],
)
def test_invalid_option_prints_one_error_line(flags, expected_error, log_path, tmp_path):
    result = run_edgesketch("replay", log_path, *flags, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert expected_error in result.stderr


@pytest.mark.parametrize("method", SETTINGS)
def test_agent_restores_modes_after_restart_within_memory_budget(method, gateway, collector):
    (config := gateway.directory / "agent.toml").write_text(f'[streams."*"]\nmethod = {SETTINGS[method]}\n')
    gateway.start("--config", config)
    samples = gateway.send_readings(6000)
    gateway.advance_time(600)
    collector.wait_for_readings(gateway.sent_count)
    assert gateway.process.read_peak_rss_mib() < 64
    assert gateway.process.stop() == 0

    gateway.start("--config", config)
    gateway.send_readings(40)
    gateway.advance_time(600)
    collector.wait_for_readings(gateway.sent_count)
    assert get_true_currents(samples) == approximate_currents(
        mode.centre for mode in collector.stream_reports[-1].modes
    )


def test_agent_publishes_labels_of_classifier_trained_by_replay(log_path, gateway, collector):
    run_replay(log_path, "--train", "state", "--classifier", gateway.directory / "pump.classifier")
    (config := gateway.directory / "agent.toml").write_text('[streams."*"]\nclassifier = "pump.classifier"\n')
    gateway.start("--config", config)

    def get_last_label():
        states = [
            message.payload for message in collector.received_messages if message.topic.endswith("/state")
        ]
        return states and json.loads(states[-1])["label"]

    reported_labels = set()
    while len(reported_labels) < 3:
        true_modes = gateway.send_readings(100).modes
        if len(set(true_modes[-50:])) == 1 and true_modes[-1] not in reported_labels:
            gateway.advance_time(60)
            wait_until(lambda: get_last_label() == true_modes[-1])  # noqa: B023
            reported_labels.add(true_modes[-1])
