"""One demo site: its simulated boards, its generated history and its agent process."""

import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from agent.gateway import GatewaySettings
from agent.settings.conversion import format_toml_value
from agent.settings.loader import load_stream_settings
from edgesketch.testing.in_memory import InMemoryGateway
from firmware_sim import Bias, Board, ColdRoom, Compressor, Fault, MqttPublisher, Pump, SerialPort, encode
from summaries.units import DAY_S, HOUR_S
from transport.errors import UserError

PUMP, COLD_ROOM, COMPRESSOR = "pump", "cold-room", "compressor"
_BOARD_TYPES: frozendict[str, type[Board]] = frozendict(
    {PUMP: Pump, COLD_ROOM: ColdRoom, COMPRESSOR: Compressor}
)
_GROUPS = frozendict({PUMP: "Pumps", COLD_ROOM: "Cold rooms", COMPRESSOR: "Compressors"})
_UNITS = frozendict(
    current_a="A",
    vibration_mm_s="mm/s",
    pressure_bar="bar",
    flow_m3_h="m³/h",
    bearing_c="°C",
    supply_v="V",
    air_c="°C",
    coil_c="°C",
    compressor_a="A",
    humidity="%",
    power_kw="kW",
    sump_bar="bar",
    line_bar="bar",
    oil_c="°C",
    energy_kwh="kWh",
)
# The vibration exceeds that of every mode. A fault within the known range must last a minute to be raised.
_BEARING_FAULTS = (Bias("vibration_mm_s", 4.5), Bias("bearing_c", 7.0))
_LIVE_RATE_HZ = 5.0
_HISTORY_DURATION_S = 14.0 * DAY_S
# Much longer than a real gateway's intervals, so that two weeks are generated in a second or two.
_HISTORY_READING_INTERVAL_S = 240.0
_HISTORY_REPORT_INTERVAL_S = 3.0 * HOUR_S


@dataclass(frozen=True)
class SiteDefinition:
    """One gateway, with a pump on a serial port and its other machines on MQTT."""

    name: str
    seed: int
    devices: tuple[str, ...] = (PUMP, COLD_ROOM)
    faults: tuple[tuple[str, Fault], ...] = ()
    """Each with its device. `after_s` counts from the demo's start, so a fault of the history is negative."""

    def create_boards(self, *, rate_hz: float, start_s: float, demo_start_s: float) -> dict[str, Board]:
        """Return the site's boards by device name, with their first readings at `start_s`."""
        boards = {device: _BOARD_TYPES[device](self.seed, rate_hz, start_s) for device in self.devices}
        for device, fault in self.faults:
            boards[device].inject(replace(fault, after_s=demo_start_s + fault.after_s - start_s))
        return boards


def generate_history(
    definition: SiteDefinition, settings_path: Path, state_dir: Path, end_s: float
) -> list[bytes]:
    """Run an in-memory gateway over the two simulated weeks before the Unix time `end_s`.

    Returns the encoded reports, and leaves a checkpoint in `state_dir` for the site's agent to resume from.
    """
    start_s = end_s - _HISTORY_DURATION_S
    boards = definition.create_boards(
        rate_hz=1 / _HISTORY_READING_INTERVAL_S, start_s=start_s, demo_start_s=end_s
    )
    settings = GatewaySettings(
        definition.name,
        state_dir=state_dir,
        report_every_s=_HISTORY_REPORT_INTERVAL_S,
        stream_settings=load_stream_settings(settings_path),
    )
    gateway = InMemoryGateway(settings, start_s=start_s)
    for _ in range(round(_HISTORY_DURATION_S / _HISTORY_REPORT_INTERVAL_S)):
        batches = [
            board.read_for(_HISTORY_REPORT_INTERVAL_S).to_batch(device) for device, board in boards.items()
        ]
        gateway.run_step(batches, _HISTORY_REPORT_INTERVAL_S)
    gateway.close()
    return gateway.payloads


class SiteRunner:
    """Runs one site in real time: an agent process, and the simulated boards that it reads."""

    def __init__(self, definition: SiteDefinition, directory: Path, broker_address: str) -> None:
        self.definition = definition
        self.settings_path = directory / f"{definition.name}.toml"
        self.state_dir = directory / definition.name
        self._log_path = directory / f"{definition.name}.log"
        self._topic = f"sensors/{definition.name}"
        self._port = SerialPort(directory / f"{definition.name}-tty")
        self._agent: subprocess.Popen[bytes] | None = None
        now_s = time.time()
        self._boards = definition.create_boards(rate_hz=_LIVE_RATE_HZ, start_s=now_s, demo_start_s=now_s)
        self.settings_path.write_text(self._format_settings(broker_address))

    def start_agent(self) -> None:
        command = [sys.executable, "-P", "-m", "edgesketch", "agent", "--config", str(self.settings_path)]
        with self._log_path.open("wb") as log:
            self._agent = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def send_readings(self, publisher: MqttPublisher) -> None:
        """Advance the boards to the current time and send their readings, or discard them if no agent runs.

        Raises:
            UserError: If the agent process has exited with an error.
        """
        samples = {
            device: board.read_for(max(0, time.time() - board.now_s))
            for device, board in self._boards.items()
        }
        if self._agent is None:
            return
        if self._agent.poll():
            log_tail = self._log_path.read_text()[-500:]
            raise UserError(f"The agent of {self.definition.name} has stopped: {log_tail}")
        self._port.write_nonblocking(b"".join(encode(samples.pop(PUMP), "key_value")))
        for device, device_samples in samples.items():
            publisher.publish(f"{self._topic}/{device}", encode(device_samples, "json"))

    def inject_bearing_fault(self) -> None:
        for fault in _BEARING_FAULTS:
            self._boards[PUMP].inject(fault)

    def close(self) -> None:
        # The state directory is deleted next, so a graceful shutdown is unnecessary.
        if self._agent:
            self._agent.kill()
            self._agent.wait()
        self._port.unplug()

    def _format_settings(self, broker_address: str) -> str:
        devices_by_url = {self._port.url: PUMP} | {
            f"mqtt://{broker_address}/{self._topic}/{device}?protocol=3.1.1": device
            for device in self._boards
            if device != PUMP
        }
        lines = [
            f"gateway = {format_toml_value(self.definition.name)}",
            f'broker = "mqtt://{broker_address}?protocol=3.1.1"',
            f"state_dir = {format_toml_value(str(self.state_dir))}",
            'report_every = "10s"',
        ]
        for url, device in devices_by_url.items():
            lines += [
                "[[sources]]",
                f"url = {format_toml_value(url)}",
                f"device = {format_toml_value(device)}",
            ]
        for device, board in self._boards.items():
            lines += [f"[streams.{device}]", f"group = {format_toml_value(_GROUPS[device])}"]
            lines += [
                f"units.{channel} = {format_toml_value(_UNITS[channel])}"
                for channel in (*board.channels, *board.counters)
                if channel in _UNITS
            ]
        return "\n".join(lines)
