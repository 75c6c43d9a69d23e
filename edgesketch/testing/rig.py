"""A test harness that runs the agent's decoders, streams and reports on a simulated clock.

>>> from firmware_sim import Bias, Pump
>>> pump = Pump(rate_hz=0.1)
>>> with Rig(pump, learn_for="3h") as rig:
...     rig.run("4h")
...     pump.inject(Bias("vibration_mm_s", 3))
...     list(rig.wait_for_event("novelty").channels)
['vibration_mm_s']
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from agent.gateway import GatewaySettings
from agent.settings.conversion import Duration, convert_table
from agent.settings.stream import StreamSettings
from agent.streams.processor import StreamProcessor
from edgesketch.testing.in_memory import InMemoryGateway
from edgesketch.testing.inputs import BoardInput, ProgramInput, RigInput, SourceInput
from firmware_sim import Board
from summaries.modes.mode import Mode
from summaries.units import parse_seconds
from transport.protocol.report import Event, EventKind, Report, StreamState, merge_events
from transport.protocol.report_codec import decode_report

# 2026-01-01 in UTC: a Thursday's midnight, as a board's time 0 is.
_START_S = 1_767_225_600.0
_STEP_S = 30.0


class Rig:
    """Runs a gateway on a simulated clock, with readings from one device under test.

    Args:
        device: A simulated board, a source URL such as "serial:///dev/ttyUSB0?baud=9600", or the command
            line, as a list, of a program that prints what the firmware would send.
        reading_every: How far each reading advances the clock, whatever its real arrival time. A
            simulated board uses its own rate.
        timeout: How long to wait, in real time, for a device that sends nothing.
        **settings: Stream settings, such as `learn_for` or `limits`.

    Raises:
        UserError: A stream setting is invalid, or the source cannot be opened.
        ValueError: `reading_every` is 0, or a duration is invalid.
    """

    def __init__(
        self,
        device: Board | str | Sequence[str | os.PathLike[str]],
        *,
        reading_every: Duration = "1s",
        timeout: Duration = "60s",
        **settings: Any,
    ) -> None:
        stream_settings = convert_table(settings, StreamSettings, "the rig's settings")
        self._timeout_s = parse_seconds(timeout)
        self._input = _open_input(device, parse_seconds(reading_every))
        self._simulation = InMemoryGateway(
            GatewaySettings("rig", stream_settings=lambda _: stream_settings), start_s=_START_S
        )
        self._returned_event_ids: set[str] = set()
        self._returned_report_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the device and stop the gateway."""
        self._input.close()
        self._simulation.close()

    @property
    def now_s(self) -> float:
        """The rig's clock, in Unix seconds."""
        return self._simulation.now_s

    @property
    def events(self) -> list[Event]:
        """The latest version of each event, oldest first. An open event has no `cleared_s`."""
        return merge_events(event for _, event in self._simulation.events)

    @property
    def skipped(self) -> dict[str, int]:
        """The number of undecodable or lost lines and frames, by reason."""
        return dict(self._input.skipped)

    def modes(self, device: str | None = None) -> tuple[Mode, ...]:
        """Return the modes of `device`, which is optional with one stream. Raises ValueError if unknown."""
        return self._get_stream(device).get_modes()

    def state(self, device: str | None = None) -> StreamState:
        """Return the state of `device`, which is optional with one stream. Raises ValueError if unknown."""
        return self._get_stream(device).state

    def read(self, readings: int | None = None) -> None:
        """Process readings from the device.

        Args:
            readings: The number of readings. With None, read until a program or a file ends.

        Raises:
            EOFError: The device ended before that number.
            TimeoutError: The device sent no reading for `timeout`.
            ValueError: `readings` is None, and the device is a simulated board.
            subprocess.CalledProcessError: The program exited with an error.
        """
        if readings is None and isinstance(self._input, BoardInput):
            raise ValueError("A simulated board never ends. Give a number of readings, or call run().")
        reading_count = self._process_readings(math.inf if readings is None else readings)
        if readings is not None and reading_count < readings:
            raise EOFError(f"The device ended after {reading_count:,} of {readings:,} readings")

    def run(self, duration: Duration) -> None:
        """Process readings until the clock has advanced by `duration`. It raises as `read` does."""
        self.read(self._count_readings_in(duration))

    def advance(self, duration: Duration) -> None:
        """Advance the clock by `duration` with no readings, as if the device had stopped sending."""
        duration_s = parse_seconds(duration)
        step_count = math.ceil(duration_s / _STEP_S)
        for _ in range(step_count):
            self._simulation.run_step([], duration_s / step_count)

    def flush(self) -> list[Report]:
        """Close every open interval, and return the reports published since the last call."""
        self._simulation.flush()
        payloads, self._returned_report_count = (
            self._simulation.payloads[self._returned_report_count :],
            len(self._simulation.payloads),
        )
        return [decode_report(payload) for payload in payloads]

    def wait_for_event(self, kind: EventKind | None = None, *, within: Duration = "1h") -> Event:
        """Process readings until there is an event that no earlier call has returned, and return it.

        Args:
            kind: The kind of event to wait for. None matches any kind.
            within: The timeout, on the simulated clock.

        Raises:
            AssertionError: There is no such event within the timeout.
            TimeoutError: The device sent no reading for `timeout`.
        """

        def find_new_event() -> Event | None:
            new_events = (event for event in self.events if event.id not in self._returned_event_ids)
            return next((event for event in new_events if kind in (None, event.kind)), None)

        self._process_readings(self._count_readings_in(within), until=find_new_event)
        if find_new_event() is None:
            self._simulation.flush()
        if (event := find_new_event()) is None:
            raise AssertionError(
                f"No {kind or 'new'} event within {within}. {self._describe_missing_event()}"
            )
        self._returned_event_ids.add(event.id)
        return event

    def _process_readings(self, max_count: float, until: Callable[[], object] = lambda: False) -> int:
        """Process up to `max_count` readings, stopping once `until()` is true. Return the count."""
        rig_input, reading_count = self._input, 0
        last_reading_s = time.monotonic()
        while reading_count < max_count and not rig_input.has_ended and not until():
            batches, count = rig_input.read_batches(
                int(min(max_count - reading_count, self._count_readings_in(_STEP_S))), self.now_s
            )
            if count:
                self._simulation.run_step(batches, count * rig_input.reading_every_s)
                reading_count, last_reading_s = reading_count + count, time.monotonic()
            elif time.monotonic() - last_reading_s > self._timeout_s:
                raise TimeoutError(f"No reading came for {self._timeout_s:g} s. Skipped: {self.skipped}")
        return reading_count

    def _count_readings_in(self, duration: Duration) -> int:
        return max(1, round(parse_seconds(duration) / self._input.reading_every_s))

    def _get_stream(self, device: str | None) -> StreamProcessor:
        """Return the stream of `device`, or the only stream if `device` is None."""
        streams = self._simulation.gateway.streams
        if device is None and len(streams) == 1:
            (device,) = streams
        if device not in streams:
            raise ValueError(f"No readings have come from {device!r}. The devices so far: {list(streams)}")
        return streams[device]

    def _describe_missing_event(self) -> str:
        streams = self._simulation.gateway.streams.values()
        if any(stream.state.learning_left_s for stream in streams):
            return "The stream is still being learned: run for longer first, or shorten `learn_for`."
        return f"The events so far: {[event.kind for event in self.events]}"


def _open_input(device: Board | str | Sequence[str | os.PathLike[str]], reading_every_s: float) -> RigInput:
    if not reading_every_s:
        raise ValueError("reading_every must be longer than 0")
    match device:
        case Board():
            return BoardInput(device)
        case str():
            return SourceInput(device, reading_every_s)
    return ProgramInput(device, reading_every_s)
