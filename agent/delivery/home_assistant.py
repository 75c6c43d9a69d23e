"""Home Assistant's MQTT discovery messages, and the values that their sensors read from a stream's state."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import msgspec

from summaries.modes.mode import Mode
from summaries.units import HOUR_S
from transport.protocol.messages import StateMessage
from transport.protocol.report import StreamReport
from transport.protocol.topics import Publication, TopicKind, build_discovery_topic, build_topic

# These keep a stream's discovery message at about 20 kB.
_MAX_CHANNELS = 32
_MAX_MODES = 12
_MAX_COUNTERS = 16

_STATUS_ENTITIES = (
    (
        "sensor",
        "mode",
        {"value_template": "{{ value_json.label or value_json.mode_name or value_json.mode }}"},
    ),
    ("sensor", "novelty", {"value_template": "{{ value_json.novelty }}", "state_class": "measurement"}),
    (
        "binary_sensor",
        "problem",
        {"value_template": "{{ 'ON' if value_json.events else 'OFF' }}", "device_class": "problem"},
    ),
)
# Home Assistant rejects a sensor whose device class does not allow its unit or its state class.
_CHANNEL_UNITS = frozendict(
    apparent_power=("VA",),
    current=("A", "mA"),
    frequency=("Hz", "kHz"),
    illuminance=("lx",),
    power=("W", "kW"),
    pressure=("Pa", "hPa", "kPa", "mbar", "bar", "psi"),
    reactive_power=("var",),
    signal_strength=("dBm",),
    speed=("m/s", "km/h", "mph"),
    temperature=("°C", "°F", "K"),
    voltage=("V", "mV"),
    volume_flow_rate=("m³/h", "L/min", "gal/min"),
    weight=("g", "kg", "lb"),
)
_COUNTER_UNITS = frozendict(
    duration=("s", "min", "h"), energy=("Wh", "kWh", "MWh", "MJ", "GJ"), volume=("L", "m³", "gal", "ft³")
)
_PERCENT_CLASSES = frozendict(humid="humidity", batt="battery", moist="moisture")
_UNIT_SPELLINGS = frozendict(
    {
        "C": "°C",
        "degC": "°C",
        "degF": "°F",
        "lux": "lx",
        "l": "L",
        "l/min": "L/min",
        "m3": "m³",
        "m3/h": "m³/h",
    }
)
# Name suffixes that can only be a unit, unlike the "a" of "phase_a".
_UNITS_BY_SUFFIX = frozendict(
    {unit.lower(): unit for unit in ("bar", "hPa", "Hz", "kPa", "kW", "kWh", "mbar", "ppm", "psi", "Wh")}
)


class StateWithValues(StateMessage, frozen=True, kw_only=True):
    """The state message of a gateway with `home_assistant` set."""

    channels: dict[str, float]
    """Each channel's mean in the latest interval."""
    mode_hours: dict[str, float]
    """By mode id, since the agent started, like `mode_starts` and `counters`."""
    mode_starts: dict[str, int]
    counters: dict[str, float]


class HomeAssistantDevice:
    """One stream as a Home Assistant device, with the values of its sensors."""

    def __init__(self, gateway: str, device: str | None) -> None:
        self._gateway, self._device = gateway, device
        self._state_topic = build_topic(gateway, TopicKind.STATE, device)
        # Ids have a restricted character set. A hash keeps names that differ in other characters distinct.
        self._id = f"edgesketch_{_hash_text(self._state_topic)}"
        self._means: dict[str, float | None] = {}
        self._mode_seconds: dict[int, float] = {}
        self._mode_starts: dict[int, int] = {}
        self._counters: dict[str, float] = {}
        self._units: Mapping[str, str] = {}
        self._published_key: int | None = None
        self._published_modes: set[int] = set()
        self._is_status_published = False

    def invalidate_discovery(self) -> None:
        self._is_status_published, self._published_key = False, None

    def add_report(self, report: StreamReport) -> None:
        """Take the channel means of `report`, and add its usage to the totals."""
        usage, statistics = report.resolve_usage(), report.totals.to_statistics()
        starts, increases = usage.count_starts(), usage.sum_counters()
        self._units = report.units
        self._means = {
            name: float(f"{statistics[name]['mean']:.7g}") if name in statistics else None
            for name in islice(self._means | statistics, _MAX_CHANNELS)
        }
        self._counters = {
            name: self._counters.get(name, 0.0) + increases.get(name, 0.0)
            for name in islice(self._counters | increases, _MAX_COUNTERS)
        }
        mode_ids = sorted(mode.id for mode in report.modes)[:_MAX_MODES]
        self._mode_seconds = {
            key: self._mode_seconds.get(key, 0.0) + usage.durations_s.get(key, 0.0) for key in mode_ids
        }
        self._mode_starts = {key: self._mode_starts.get(key, 0) + starts.get(key, 0) for key in mode_ids}

    def extend_state(self, state: StateMessage) -> StateWithValues:
        return StateWithValues(
            **msgspec.structs.asdict(state),
            channels={name: mean for name, mean in self._means.items() if mean is not None},
            mode_hours={str(key): round(seconds / HOUR_S, 4) for key, seconds in self._mode_seconds.items()},
            mode_starts={str(key): count for key, count in self._mode_starts.items()},
            counters={name: round(total, 6) for name, total in self._counters.items()},
        )

    def pop_discovery_messages(self, modes: Sequence[Mode]) -> list[Publication]:
        """Return the next discovery messages that the broker lacks. Call it until the list is empty."""
        if not self._is_status_published:
            self._is_status_published = True
            return self._build_status_discovery()
        modes = [mode for mode in modes if mode.id in self._mode_seconds]
        # A mode's description is left out: it changes too often to pay for a message on a metered link.
        key = hash((*self._means, *self._counters, *self._units.items(), *((m.id, m.name) for m in modes)))
        if not self._means or key == self._published_key:
            return []
        self._published_key = key
        return [self._build_value_discovery(modes)]

    def list_discovery_topics(self) -> list[str]:
        return [*(message.topic for message in self._build_status_discovery()), self._build_device_topic()]

    def _build_device_topic(self) -> str:
        return build_discovery_topic("device", self._gateway, self._id)

    def _build_shared_options(self) -> dict[str, object]:
        return {
            "state_topic": self._state_topic,
            "availability_topic": build_topic(self._gateway, TopicKind.STATUS),
            "availability_template": "{{ 'online' if value_json.online else 'offline' }}",
            "device": {
                "identifiers": [self._id],
                "name": self._gateway if self._device is None else f"{self._gateway} {self._device}",
                "manufacturer": "edgesketch",
            },
        }

    def _build_status_discovery(self) -> list[Publication]:
        shared = self._build_shared_options()
        return [
            Publication(
                build_discovery_topic(component, self._gateway, f"{self._id}_{name}"),
                msgspec.json.encode(
                    {"name": name.title(), "unique_id": f"{self._id}_{name}", **shared, **fields}
                ),
                retain=True,
            )
            for component, name, fields in _STATUS_ENTITIES
        ]

    def _build_value_discovery(self, modes: Sequence[Mode]) -> Publication:
        """Return one message for all value sensors, so that it replaces those of an earlier run too."""
        # A component with only its platform is removed.
        components = {
            _hash_text(f"{field} {mode_id}"): {"platform": "sensor"}
            for mode_id in sorted(self._published_modes - {mode.id for mode in modes})
            for field in ("mode_hours", "mode_starts")
        }
        self._published_modes = {mode.id for mode in modes}
        for field, key, options in self._iterate_sensors(modes):
            component_id = _hash_text(f"{field} {key}")
            components[component_id] = {
                "platform": "sensor",
                "unique_id": f"{self._id}_{component_id}",
                # A JSON string is a Jinja string literal, so a channel's name cannot alter the template.
                "value_template": f"{{{{ value_json.{field}.get({msgspec.json.encode(key).decode()}) }}}}",
                "state_class": "measurement" if field == "channels" else "total_increasing",
                **options,
            }
        config = self._build_shared_options() | {"origin": {"name": "edgesketch"}, "components": components}
        return Publication(self._build_device_topic(), msgspec.json.encode(config), retain=True)

    def _iterate_sensors(self, modes: Sequence[Mode]) -> Iterator[tuple[str, str, dict[str, str]]]:
        """Yield each sensor's field in `StateWithValues`, its key in that field, and its own options."""
        for name in self._means:
            yield "channels", name, _describe_quantity(name, self._units.get(name), _CHANNEL_UNITS)
        for name in self._counters:
            yield "counters", name, _describe_quantity(name, self._units.get(name), _COUNTER_UNITS)
        for mode in modes:
            title = mode.name or f"mode {mode.id}" + (mode.description and f" ({mode.description})")
            yield "mode_hours", str(mode.id), _describe_quantity(f"Time in {title}", "h", _COUNTER_UNITS)
            yield "mode_starts", str(mode.id), {"name": f"Starts of {title}"}


def _describe_quantity(
    name: str, unit: str | None, units_by_class: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Return a sensor's name, with its unit and device class where they are known."""
    unit = _UNIT_SPELLINGS.get(unit, unit) if unit else _UNITS_BY_SUFFIX.get(name.rpartition("_")[2].lower())
    if unit is None:
        return {"name": name}
    classes = [device_class for device_class, units in units_by_class.items() if unit in units]
    if unit == "%" and units_by_class is _CHANNEL_UNITS:
        classes = [device_class for word, device_class in _PERCENT_CLASSES.items() if word in name.lower()]
    return {"name": name, "unit_of_measurement": unit} | ({"device_class": classes[0]} if classes else {})


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
