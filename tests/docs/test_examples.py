"""Checks the manual's links, and runs its Python examples, settings and commands."""

import contextlib
import re
import shlex
import shutil
import threading
from pathlib import Path

import pandas as pd
import pytest

from agent.settings.loader import load_settings
from collector.store import open_store
from firmware_sim import MqttPublisher, Pump, SerialPort, encode
from tests.support.brokers import SecureBroker
from tests.support.processes import run_edgesketch, wait_until

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*/*.md")]
READY_TEXT_BY_SERVICE = {"agent": "Connected to", "collector": "http://127.0.0.1"}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def find_commands(page):
    """Return the arguments of each `edgesketch` command in the shell blocks of `page`."""
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("edgesketch ")]


def parametrize_pages(predicate=Path.exists):
    pages = sorted(filter(predicate, PAGES))
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(ROOT)) for page in pages])


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains the log files named in the manual."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    samples = Pump(rate_hz=0.1).read(2000)
    log = pd.DataFrame(samples.values, columns=samples.channels)
    for name in "pump.csv", "log.csv":
        log.to_csv(name, index=False)
    log.assign(state=samples.modes).to_csv("labelled.csv", index=False)
    return tmp_path


@parametrize_pages()
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@parametrize_pages()
def test_referenced_source_files_exist(page):
    packages = "|".join(path.name for path in ROOT.iterdir() if (path / "__init__.py").exists())
    referenced_paths = re.findall(rf"`((?:{packages})/[\w/]*\.py)`", page.read_text())
    assert [path for path in referenced_paths if not (ROOT / path).exists()] == []


@parametrize_pages(lambda page: find_code_blocks(page, "python"))
def test_python_examples_run(page, working_directory):
    payload = (ROOT / "tests/transport/golden/report-v1.msgpack").read_bytes()
    exec("\n".join(find_code_blocks(page, "python")), {"payload": payload})


@parametrize_pages(lambda page: find_code_blocks(page, "toml"))
def test_settings_load(page, working_directory):
    if "classifier =" in "".join(find_code_blocks(page, "toml")):
        run_edgesketch("replay", "labelled.csv", "--train", "state", "--classifier", "pump.classifier")
    for block in find_code_blocks(page, "toml"):
        Path("agent.toml").write_text(block)
        if block.startswith("[groups."):
            with open_store("sqlite:///fleet.db"):
                result = run_edgesketch("configure", "agent.toml", "--store", "sqlite:///fleet.db")
            assert result.returncode == 0, result.stderr
            continue
        assert (
            load_settings(Path("agent.toml"), {"gateway": "a", "broker": "mqtt://localhost"}).gateway == "a"
        )


@contextlib.contextmanager
def simulate_sensors(port_path, broker_url):
    """Send a simulated pump's readings to the serial port `port_path` and to `broker_url`."""
    stop_requested = threading.Event()

    def send_readings():
        pump = Pump()
        while not stop_requested.wait(0.05):
            lines = encode(pump.read(1), "json")
            port.write_nonblocking(lines[0])
            publisher.publish("zigbee2mqtt/pump", lines)

    with SerialPort(port_path) as port, MqttPublisher(broker_url) as publisher:
        sender = threading.Thread(target=send_readings)
        sender.start()
        try:
            yield
        finally:
            stop_requested.set()
            sender.join()


@parametrize_pages(find_commands)
def test_commands_run(page, working_directory, mosquitto, start_edgesketch):
    """The commands run verbatim, except for local broker and port addresses and shorter durations."""
    with contextlib.ExitStack() as stack:
        secure_broker = SecureBroker(working_directory)
        stack.callback(secure_broker.mosquitto.kill)
        secure_broker.make_certificate("client", "pump-7")
        shutil.copy("pump-7.password", "password")
        shutil.copy("_collector.password", "collector-password")
        addresses = {
            r"(mqtts://(?:[\w-]+@)?)[\w.]+:8884": rf"\1localhost:{secure_broker.certificate_port}",
            r"(mqtts://[\w-]+@)[\w.]+": rf"\1localhost:{secure_broker.password_port}",
            r"mqtt://[\w.:]+": mosquitto.url,
            r"/dev/ttyUSB0": str(working_directory / "tty"),
        }
        stack.enter_context(simulate_sensors(working_directory / "tty", mosquitto.url))
        processes = []
        for arguments in find_commands(page):
            for pattern, replacement in addresses.items():
                arguments = [re.sub(pattern, replacement, argument) for argument in arguments]
            name = arguments[0]
            arguments += {"collector": ["--listen", "127.0.0.1:0"]}.get(name, [])
            arguments += ["--duration", "3s"] if name in ("sniff", "watch") else []
            if name in READY_TEXT_BY_SERVICE:
                processes.append(start_edgesketch(*arguments))
                processes[-1].wait_for_log(READY_TEXT_BY_SERVICE[name])
            else:
                result = run_edgesketch(*arguments)
                assert result.returncode == 0, (arguments, result.stdout, result.stderr)
        if len(processes) > 1:
            wait_until(lambda: "pump-7" in run_edgesketch("fleet", "--store", "sqlite:///fleet.db").stdout)
        assert [process.stop() for process in processes] == [0] * len(processes)
