"""A StreamProcessor with synthetic readings and a manual clock. Intervals close only when a test says so."""

import numpy as np

from agent.settings.stream import StreamSettings
from agent.streams.processor import StreamProcessor
from transport.protocol.messages import Command
from transport.protocol.report import merge_events

HOUR_S, DAY_S = 3600, 86_400
CHANNELS = ("current", "vibration", "temp")
IDLE, RUNNING, WASHING = (1.0, 0.5, 30.0), (8.0, 2.0, 45.0), (4.0, 6.0, 70.0)
SHAKING = (8.0, 5.0, 45.0)
NOISE = (0.1, 0.05, 0.3)


def close_report(stream, max_rows):
    """Close the open interval of `stream`, and return its report, or None if it was empty."""
    stream.close_interval(max_rows)
    return next(iter(stream.pop_reports()), None)


class StreamHarness:
    def __init__(self, period_s=30.0, *, read_ahead=False, memory_bytes=120_000, batch_size=200, **settings):
        self.period_s, self.batch_size = period_s, batch_size
        self._settings = settings
        self._options = {"read_ahead": read_ahead, "memory_bytes": memory_bytes}
        self.now_s = 0.0
        self.stream = self._create_stream()
        self.events = []
        self._random = np.random.default_rng(0)

    def generate_readings(self, centre, count):
        return np.array(centre) + self._random.normal(0, NOISE, (count, len(NOISE)))

    def feed_values(self, values, channels=CHANNELS):
        for start in range(0, len(values), self.batch_size):
            batch = values[start : start + self.batch_size]
            times_s = self.now_s + self.period_s * np.arange(1, len(batch) + 1)
            self.stream.buffer_readings(channels, batch, times_s)
            self.now_s = times_s[-1]
            self.events += self.stream.advance_clock(self.now_s)

    def feed_mode(self, centre, duration_s):
        self.feed_values(self.generate_readings(centre, round(duration_s / self.period_s)))

    def feed_duty_cycle(self, duration_s):
        """Alternate between RUNNING and IDLE every 30 readings, ending with RUNNING."""
        count = round(duration_s / self.period_s)
        is_running = (np.arange(count)[::-1] // 30 % 2 == 0)[:, None]
        running, idle = self.generate_readings(RUNNING, count), self.generate_readings(IDLE, count)
        self.feed_values(np.where(is_running, running, idle))

    def complete_warm_up(self):
        self.feed_duty_cycle(max(1.1 * DAY_S, 500 * self.period_s))
        assert self.stream.state.learning_left_s == 0
        return self

    def advance_clock(self, duration_s):
        self.now_s += duration_s
        self.events += self.stream.advance_clock(self.now_s)

    def execute_command(self, action, **arguments):
        self.events += self.stream.execute_command(Command("1", action, **arguments)).events

    def restart_stream(self, **overrides):
        """Restore the stream after an hour of downtime, on a clock that starts at 5 s. Returns the shift."""
        model_data, event_data = self.stream.serialize_model(), self.stream.serialize_events()
        shift_s = 5.0 - (self.now_s + HOUR_S)
        self.now_s = 5.0
        self.stream = self._create_stream(**overrides)
        self.stream.restore_state(model_data, event_data, clock_shift_s=shift_s)
        return shift_s

    def get_raised(self, kind=None):
        """Return each event as it was first sent."""
        first_versions = (
            event for event in self.events if event.cleared_s is None and event.updated_s is None
        )
        return [event for event in first_versions if kind in (None, event.kind)]

    def get_latest(self):
        """Return the latest version of each event."""
        return merge_events(self.events)

    def get_cleared(self, kind=None):
        return [event for event in self.events if event.cleared_s is not None and kind in (None, event.kind)]

    def find_mode(self, centre):
        [mode] = (
            mode
            for mode in self.stream.get_modes()
            if np.allclose(list(mode.centre.values())[:3], centre, atol=0.5)
        )
        return mode

    def _create_stream(self, **overrides):
        settings = StreamSettings(**self._settings | overrides)
        return StreamProcessor("pump", settings, gateway_s=self.now_s, **self._options)
