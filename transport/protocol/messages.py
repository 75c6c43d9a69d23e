"""The JSON messages: notifications for subscribers, and commands for gateways. Field names are JSON keys.

>>> decode_message(encode_message(Status(online=False, run="5f3a")), Status).online
False
"""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args

import msgspec

from transport.limits import MAX_COMMANDS, MAX_STATUS_PROBLEMS
from transport.protocol.report import Event, EventKind, Severity
from transport.protocol.schema import (
    Count,
    FiniteFloat,
    InvalidMessageError,
    ModeId,
    Name,
    Text,
    validate_payload_size,
)
from transport.protocol.usage_summary import ModeUsage, Transition

type Action = Literal["name_mode", "accept_mode", "accept_event", "mute_event", "relearn"]
type AdminAction = Literal["configure", "rename", "remove"]
"""A gateway executes these only if its settings file has `remote_settings = true`."""

COMMAND_SET = 2
"""The commands that this release understands. Set 2 adds each `AdminAction`, and `channel`."""


class HostHealth(msgspec.Struct, frozen=True, omit_defaults=True):
    """A value that the host cannot measure is None."""

    memory_bytes: Count | None = None
    """The agent's resident set size."""
    memory_budget_bytes: Count | None = None
    disk_free_bytes: Count | None = None
    """On the file system of the state directory."""
    cpu_temperature_c: FiniteFloat | None = None


class Inventory(msgspec.Struct, frozen=True):
    """What a gateway runs, and its health."""

    version: Name
    command_set: Count
    """A gateway rejects a whole `Commands` message that has a command of a later set."""
    remote_settings: bool
    uptime_s: Count
    """Of the agent's process."""
    outbox_reports: Count
    """The reports that no collector has acknowledged."""
    host: HostHealth = HostHealth()


class Status(msgspec.Struct, frozen=True, omit_defaults=True):
    """A gateway's retained status. With `online` false, it is also the gateway's MQTT last will."""

    online: bool
    run: Name
    stopped: bool = False
    """True after a clean shutdown."""
    waiting_reports: Count = 0
    """The number of unacknowledged reports. Set only while `problems` has the key "unconfirmed"."""
    problems: Annotated[dict[Name, Text], msgspec.Meta(max_length=MAX_STATUS_PROBLEMS)] = {}
    """A description of each active fault, by fault key."""
    inventory: Inventory | None = None
    """Absent from a last will, and from the status of release 0.1."""


class StateMessage(msgspec.Struct, frozen=True):
    """A stream's retained state, published when it changes."""

    device: str | None
    mode: int | None
    mode_name: str | None
    """The user-assigned name of the mode, or else its description."""
    since: datetime | None
    novelty: float
    learning_left_s: Count
    events: list[str]
    """The ids of the open events."""
    label: str | None = None


class EventMessage(msgspec.Struct, frozen=True):
    """Published when an event is raised, and with the same id when it escalates and when it clears."""

    device: str | None
    id: str
    kind: EventKind
    state: Literal["raised", "cleared"]
    raised: datetime
    cleared: datetime | None
    message: str
    channels: dict[str, float | None]
    mode: int | None
    samples: tuple[dict[str, float | None], ...]
    severity: Severity = "alarm"
    started_s: float | None = None
    previous_count: int = 0
    is_accepted: bool = False

    @classmethod
    def from_event(cls, device: str | None, event: Event) -> Self:
        """Return the message for `event` of `device`. The event's times must be Unix seconds."""
        return cls(
            device,
            event.id,
            event.kind,
            "raised" if event.cleared_s is None else "cleared",
            to_datetime(event.raised_s),
            None if event.cleared_s is None else to_datetime(event.cleared_s),
            event.message,
            dict(event.channels),
            event.mode,
            tuple(dict(sample) for sample in event.samples),
            event.severity,
            event.started_s,
            event.previous_count,
            event.is_accepted,
        )


class IntervalMessage(msgspec.Struct, frozen=True):
    """The totals of one stream report."""

    device: str | None
    start: datetime
    end: datetime
    readings: int
    channels: dict[str, dict[str, float]]
    """Each channel's count, mean, sd, min and max."""
    duration_s: float = 0.0
    """The time that the readings cover, without gaps."""
    counters: dict[str, float] = {}
    """The increase of each running total."""
    modes: list[ModeUsage] = []
    transitions: list[Transition] = []


class CollectorOnline(msgspec.Struct, frozen=True):
    """Published when a collector connects. Each gateway with unacknowledged reports then sends a query."""

    max_jitter_s: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = msgspec.field(
        default=0.0, name="spread_s"
    )
    """Each gateway delays its query by a random time up to this value, to avoid a thundering herd."""


class Command(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A remote command for one stream of a gateway."""

    id: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    """An idempotency key: a gateway executes each id once."""
    action: Action | AdminAction
    device: Name | None = None
    mode: ModeId | None = None
    """The mode id, for name_mode and accept_mode."""
    name: Annotated[str, msgspec.Meta(max_length=80)] | None = None
    """The new name, for name_mode and rename. None removes a mode's name."""
    event: Name | None = None
    """The event id, for accept_event and mute_event."""
    channel: Name | None = None
    """For relearn: the only channel to relearn."""
    settings: dict[str, Any] | None = None
    """For configure: a `RemoteSettings`. It is validated on execution, so that a refusal has a reason."""

    def __post_init__(self) -> None:
        if self.action in ("name_mode", "accept_mode") and self.mode is None:
            raise ValueError(f"{self.action} needs a mode")
        if self.action in ("accept_event", "mute_event") and self.event is None:
            raise ValueError(f"{self.action} needs an event")
        if self.action == "rename" and not (self.name or "").strip():
            raise ValueError("rename needs a name")
        if self.action == "configure" and self.settings is None:
            raise ValueError("configure needs settings")
        if self.action != "relearn" and self.channel is not None:
            raise ValueError(f"{self.action} takes no channel")
        if self.name is not None and not self.name.isprintable():
            owner = "device" if self.action == "rename" else "mode"
            raise ValueError(f"a {owner}'s name must be printable text")

    @property
    def is_admin(self) -> bool:
        return self.action in get_args(AdminAction.__value__)

    def is_supported_by(self, inventory: Inventory | None) -> bool:
        """Return whether a gateway whose status has `inventory` can decode this command."""
        is_in_second_set = self.is_admin or self.channel is not None
        return not is_in_second_set or (inventory is not None and inventory.command_set >= 2)


class Commands(msgspec.Struct, frozen=True):
    """A gateway's pending commands, oldest first. Retained, so an offline gateway receives them later."""

    commands: Annotated[list[Command], msgspec.Meta(max_length=MAX_COMMANDS)]


class CommandResults(msgspec.Struct, frozen=True):
    """A gateway's response to `Commands`."""

    results: Annotated[dict[Name, Text | None], msgspec.Meta(max_length=MAX_COMMANDS)]
    """By command id: None on success, or else the error message."""


def encode_message(message: msgspec.Struct) -> bytes:
    """Return `message` as JSON."""
    return msgspec.json.encode(message)


def decode_message[T: msgspec.Struct](payload: bytes, message_type: type[T]) -> T:
    """Decode the JSON in `payload` into `message_type`.

    Raises:
        InvalidMessageError: `payload` is too large, or does not match the schema.
    """
    validate_payload_size(payload)
    try:
        return msgspec.json.decode(payload, type=message_type)
    except (ValueError, RecursionError) as error:
        raise InvalidMessageError(str(error)) from error


def to_datetime(unix_s: float) -> datetime:
    """Return `unix_s` in UTC, rounded to seconds, so that its JSON form is like 2027-01-05T17:40:00Z."""
    return datetime.fromtimestamp(round(unix_s), UTC)
