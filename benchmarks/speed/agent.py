"""The CPU time, memory and startup time of the agent process, compared with peer scripts.

The settings are the defaults. The fault detector scores every reading in warm-up too.
"""

import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.results import BenchmarkResult
from firmware_sim import MqttPublisher, Pump, SerialPort, encode, header
from tests.support.processes import EDGESKETCH, Mosquitto, Process, wait_until

LINE_COUNT, PEER_LINE_COUNT = 1_000_000, 300_000
SCORING_PEER_LINE_COUNT = 30_000
MESSAGE_COUNT, PEER_MESSAGE_COUNT = 300_000, 100_000
ITERATION_COUNT, STARTUP_COUNT = 3, 15
STREAM_COUNT = 200
RIVER_DEFAULT_RADIUS = 1.0
# One full cycle of checkpoints, reclustering and reports.
MEASUREMENT_DURATION_S = 305


@dataclass
class ProcessLauncher:
    directory: Path
    broker: Mosquitto
    stack: contextlib.ExitStack
    process_count: int = 0

    def start_process(self, *command: object) -> Process:
        self.process_count += 1
        # An installed program has its bytecode cached, regardless of this environment.
        variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        process = Process(command, self.directory / f"{self.process_count}.log", env=variables)
        self.stack.callback(process.kill)
        return process

    def start_agent(self, source: str, *flags: str) -> Process:
        name = f"bench-{self.process_count}"
        return self.start_process(
            *(*EDGESKETCH, "agent", "--source", source),
            *("--broker", self.broker.url, "--gateway", name, "--state-dir", self.directory / name, *flags),
        )

    def start_peer(self, *arguments: object) -> Process:
        return self.start_process(
            sys.executable, "-P", Path(__file__).with_name("_agent_peers.py"), *arguments
        )


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        # With no limit on its queue, the broker drops nothing, however far a reader falls behind.
        broker = Mosquitto(directory, "allow_anonymous true\nmax_queued_messages 0")
        stack.callback(broker.kill)
        launcher = ProcessLauncher(Path(directory), broker, stack)
        for measure_rows in (measure_serial_input, measure_mqtt_input, measure_startup, measure_many_streams):
            yield from measure_rows(launcher)


def measure_serial_input(launcher: ProcessLauncher) -> Iterator[BenchmarkResult]:
    samples = Pump(rate_hz=10).read(LINE_COUNT)
    lines = [header(samples), *encode(samples, "csv")]
    with SerialPort(launcher.directory / "port", baud=921_600) as port:

        def send_readings(reading_count: int) -> None:
            port.write(lines[: reading_count + 1])
            port.wait_until_read()

        def measure_serial_peer(kind: str, line_count: int, *radius: float) -> float:
            peer = launcher.start_peer(kind, port.path, line_count, *radius)
            return measure_peer_rate(peer, send_readings, line_count)

        def run_iteration() -> tuple[float, ...]:
            return (
                measure_serial_peer("serial", PEER_LINE_COUNT, RIVER_DEFAULT_RADIUS),
                measure_serial_peer("serial", PEER_LINE_COUNT),
                measure_serial_peer("serial-scored", SCORING_PEER_LINE_COUNT),
                *measure_agent_rate(launcher.start_agent(port.url), send_readings, LINE_COUNT),
            )

        # Interleave the runs, so that other load on the host affects both equally.
        untuned, tuned, scoring, rates, peaks_mib = zip(
            *(run_iteration() for _ in range(ITERATION_COUNT)), strict=True
        )
        description = "Agent, CSV lines on a pseudo-terminal"
        agent_rate, peak_mib = median(rates), max(peaks_mib)
        yield build_ratio_result(
            description, agent_rate, median(untuned), "pyserial + split + default DBSTREAM", 3
        )
        yield build_ratio_result(
            description, agent_rate, median(tuned), "pyserial + split + tuned DBSTREAM", 3
        )
        yield build_ratio_result(
            description, agent_rate, median(scoring), "pyserial + split + tuned DBSTREAM + HalfSpaceTrees", 10
        )
        yield BenchmarkResult(
            "Agent, peak over a million readings", f"{peak_mib:.1f} MiB", "", "64 MiB", peak_mib < 64
        )
        # After a warm-up of 400 readings, each visit to one of the pump's other modes is a fault.
        (config_path := launcher.directory / "agent.toml").write_text('[streams."*"]\nlearn_for = "0s"\n')
        agent = launcher.start_agent(port.url, "--config", str(config_path))
        rate, _ = measure_agent_rate(agent, send_readings, LINE_COUNT)
        yield BenchmarkResult(
            "The same, with an event for every few thousand readings",
            f"{rate:,.0f} readings/s, {rate / median(tuned):.1f}× tuned DBSTREAM",
        )
        _, peak_mib = measure_agent_rate(
            launcher.start_agent(port.url, "--memory", "54MiB"), send_readings, LINE_COUNT
        )
    peer = launcher.start_peer("mqtt", launcher.broker.port, 1)
    peer.wait_for_log("open")
    peer_text = f"paho + river at start: {peer.read_peak_rss_mib():.0f} MiB"
    peer.kill()
    yield BenchmarkResult(
        "The same with --memory 54MiB", f"{peak_mib:.1f} MiB", peer_text, "54 MiB", peak_mib < 54
    )


def measure_mqtt_input(launcher: ProcessLauncher) -> Iterator[BenchmarkResult]:
    payloads = encode(Pump(rate_hz=10).read(MESSAGE_COUNT), "json")
    with MqttPublisher(launcher.broker.url) as publisher:

        def send_readings(reading_count: int) -> None:
            publisher.publish("sensors/pump", payloads[:reading_count])

        def send_to_agent(reading_count: int) -> None:
            send_readings(reading_count - 1)
            publisher.publish("sensors/last", payloads[:1])
            agent.wait_for_log("First reading from sensors/last")

        peer_rate = measure_peer_rate(
            launcher.start_peer("mqtt", launcher.broker.port, PEER_MESSAGE_COUNT),
            send_readings,
            PEER_MESSAGE_COUNT,
        )
        agent = launcher.start_agent(f"{launcher.broker.url}/sensors/#")
        agent_rate, _ = measure_agent_rate(agent, send_to_agent, MESSAGE_COUNT)
    yield build_ratio_result(
        "Agent, one JSON reading an MQTT message",
        agent_rate,
        peer_rate,
        "paho + json + tuned DBSTREAM",
        3,
    )


def measure_startup(launcher: ProcessLauncher) -> Iterator[BenchmarkResult]:
    payloads = encode(Pump().read(1), "json")
    with MqttPublisher(launcher.broker.url) as publisher:

        def measure_cpu_s_until(process: Process, text: str) -> float:
            wait_until(
                lambda: publisher.publish("sensors/pump", payloads) or text in process.log, interval_s=0.01
            )
            cpu_s = read_cpu_s(process)
            process.kill()
            return cpu_s

        source = f"{launcher.broker.url}/sensors/#"
        iterations = [
            (
                measure_cpu_s_until(launcher.start_agent(source), "First reading"),
                measure_cpu_s_until(launcher.start_peer("mqtt", launcher.broker.port, 10**9), "first"),
            )
            for _ in range(STARTUP_COUNT)
        ]
    agent_s, peer_s = map(median, zip(*iterations, strict=True))
    measured, peer = f"{agent_s:.2f} s, {peer_s / agent_s:.1f}×", f"paho + river: {peer_s:.2f} s"
    yield BenchmarkResult(
        "Agent, start to first reading accepted", measured, peer, "2×", peer_s >= 2 * agent_s
    )


def measure_many_streams(launcher: ProcessLauncher) -> Iterator[BenchmarkResult]:
    warm_up_count = 600
    boards = [
        iter(encode(Pump(seed=seed).read(warm_up_count + MEASUREMENT_DURATION_S), "json"))
        for seed in range(STREAM_COUNT)
    ]
    busy = launcher.start_agent(f"{launcher.broker.url}/sensors/#", "--report-every", "5m")
    with MqttPublisher(launcher.broker.url) as publisher, SerialPort(launcher.directory / "port") as port:
        idle = launcher.start_agent(port.url, "--source", f"{launcher.broker.url}/nothing/#")
        for agent in (busy, idle):
            agent.wait_for_log("Connected")
        for index, board in enumerate(boards):
            publisher.publish(f"sensors/{index}", [next(board) for _ in range(warm_up_count)])
        wait_until_idle(busy)
        before_s, started_s = (read_cpu_s(busy), read_cpu_s(idle)), time.monotonic()
        for index in range(MEASUREMENT_DURATION_S * STREAM_COUNT):
            time.sleep(max(started_s + index / STREAM_COUNT - time.monotonic(), 0))
            publisher.publish(f"sensors/{index % STREAM_COUNT}", [next(boards[index % STREAM_COUNT])])
        elapsed_s = time.monotonic() - started_s
        busy_fraction, idle_fraction = (
            (read_cpu_s(busy) - before_s[0]) / elapsed_s,
            (read_cpu_s(idle) - before_s[1]) / elapsed_s,
        )
    peak_mib = busy.read_peak_rss_mib()
    stop_and_verify_count(busy, STREAM_COUNT * (warm_up_count + MEASUREMENT_DURATION_S))
    measured = f"{peak_mib:.1f} MiB, {busy_fraction:.1%} of a core"
    is_met = peak_mib < 64 and busy_fraction < 0.03
    yield BenchmarkResult(
        f"Agent, {STREAM_COUNT} streams of six channels at 1 Hz", measured, "", "64 MiB, 3%", is_met
    )
    yield BenchmarkResult(
        "Agent, no input", f"{idle_fraction:.2%} of a core", "", "0.2%", idle_fraction < 0.002
    )


def measure_agent_rate(
    agent: Process, send_readings: Callable[[int], None], reading_count: int
) -> tuple[float, float]:
    """Return the readings per CPU second from connection to exit, and the peak resident size in MiB."""
    agent.wait_for_log("Connected")
    before_s = read_cpu_s(agent)
    send_readings(reading_count)
    cpu_s, peak_mib = stop_and_verify_count(agent, reading_count)
    return reading_count / (cpu_s - before_s), peak_mib


def measure_peer_rate(peer: Process, send_readings: Callable[[int], None], reading_count: int) -> float:
    peer.wait_for_log("open")
    before_s = read_cpu_s(peer)
    send_readings(reading_count)
    return reading_count / (measure_usage_at_exit(peer)[0] - before_s)


def stop_and_verify_count(agent: Process, reading_count: int) -> tuple[float, float]:
    agent.popen.terminate()
    usage = measure_usage_at_exit(agent)
    if f"Stopped after {reading_count:,} readings" not in agent.log or "refused" in agent.log:
        raise RuntimeError(f"The agent did not accept {reading_count:,} readings:\n{agent.log}")
    return usage


def measure_usage_at_exit(process: Process) -> tuple[float, float]:
    """Wait for `process` to exit without reaping it. Return its CPU seconds and peak resident MiB."""
    peak_mib = 0.0
    while match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.popen.pid}/status").read_text()):
        peak_mib = int(match[1]) / 1024
        time.sleep(0.01)
    return read_cpu_s(process), peak_mib


def read_cpu_s(process: Process) -> float:
    """Return the CPU time of all threads of `process`. Linux derives the CPU clock's id from the pid."""
    return time.clock_gettime(~process.popen.pid << 3 | 2)


def wait_until_idle(process: Process) -> None:
    before_s = -1.0
    while (now_s := read_cpu_s(process)) - before_s > 0.1:
        before_s = now_s
        time.sleep(2)


def build_ratio_result(
    description: str, agent_rate: float, peer_rate: float, peer: str, target: float
) -> BenchmarkResult:
    measured = f"{agent_rate:,.0f} readings/s, {agent_rate / peer_rate:.1f}×"
    return BenchmarkResult(
        description,
        measured,
        f"{peer}: {peer_rate:,.0f}",
        f"{target:g}×",
        agent_rate >= target * peer_rate,
    )
