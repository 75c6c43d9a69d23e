"""The settings of one stream: a `[streams]` table of the settings file. Every key is optional.

>>> import msgspec
>>> text = 'learn_for = "2d"\\nlimits.air_c = { max = 8, for = "10m" }'
>>> settings = msgspec.toml.decode(text, type=StreamSettings)
>>> settings.learn_for_s, settings.limits["air_c"].for_s
(172800.0, 600.0)
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from summaries.core.microclusters import MicroClusters
from summaries.modes.mode import Mode
from summaries.sketch import Sketch
from summaries.units import parse_seconds
from transport.errors import UserError
from transport.protocol.stream_settings import (
    ChannelLimits,
    Limit,
    RemoteSettings,
    Sensitivity,
    iterate_limits,
    list_limits,
)

if TYPE_CHECKING:
    from summaries.protocols import Method

lazy from summaries.methods import parse_method_setting
lazy from summaries.methods.classifier import Classifier

type Duration = str | float


class StreamSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Field names are the keys of the settings file. An invalid value raises ValueError."""

    method: str | dict[str, Any] = "auto"
    """A name, or a table of `name` and that method's parameters."""
    half_life: Duration | None = None
    learn_for: Duration = "1d"
    silent_after: Duration | None = None
    """The silence timeout. By default it is learned from the stream's inter-arrival times."""
    limits: dict[str, ChannelLimits] = {}
    sensitivity: Sensitivity = "normal"
    baseline: str | None = None
    """The path of a sketch from `fleet --export`, which replaces the learned baseline."""
    freeze_after: Duration | None = None
    """The stream age after which the learned baseline is no longer refreshed."""
    classifier: str | None = None
    """The path of a classifier from `replay --train`."""
    mode_names: dict[str, str] = {}
    """Names by mode id. The ids are strings, as all TOML keys are."""
    units: dict[str, str] = {}
    record_only: tuple[str, ...] = (
        "*battery*",
        "bat",
        "batt",
        "bat[_v]*",
        "batt_*",
        "*[._]bat",
        "*[._]batt",
        "*vbat*",
    )
    """Case-insensitive glob patterns for channels that are totalled but not clustered."""
    group: str | None = None

    def __post_init__(self) -> None:
        self.build_method()
        for name in ("half_life", "learn_for", "silent_after", "freeze_after"):
            if _parse_optional_seconds(getattr(self, name)) == 0 and name in ("half_life", "silent_after"):
                raise ValueError(f"{name} must be longer than 0; write it like 30m or 2d")
        if self.baseline is not None and self.freeze_after is not None:
            raise ValueError("baseline and freeze_after both define the baseline; keep one of them")
        for mode in self.mode_names:
            if not mode.isdecimal():
                raise ValueError(f'{mode!r} is not a mode id; write it like mode_names = {{ 1 = "idle" }}')

    @property
    def half_life_s(self) -> float | None:
        return _parse_optional_seconds(self.half_life)

    @property
    def learn_for_s(self) -> float:
        return parse_seconds(self.learn_for)

    @property
    def silent_after_s(self) -> float | None:
        return _parse_optional_seconds(self.silent_after)

    @property
    def freeze_after_s(self) -> float:
        return math.inf if self.freeze_after is None else parse_seconds(self.freeze_after)

    def merge_remote(self, remote: RemoteSettings) -> StreamSettings:
        """Return these settings with `remote`, whose limits are added to these, and never replace them."""
        added = {
            channel: list_limits(self.limits.get(channel, ())) + list_limits(limits)
            for channel, limits in remote.limits.items()
            if limits != ()
        }
        return msgspec.structs.replace(
            self,
            limits=self.limits | added,
            units=self.units | remote.units,
            group=remote.group or self.group,
            sensitivity=remote.sensitivity or self.sensitivity,
        )

    def validate_remote(self, remote: RemoteSettings) -> None:
        """Raise ValueError if a limit of `remote` is looser than one of these, and so has no effect."""
        for channel, _, limit in iterate_limits(remote.limits):
            for own in list_limits(self.limits.get(channel, ())):
                if _is_looser(limit, own):
                    raise ValueError(
                        f"the gateway's file keeps {channel:.60} {own.format_rule()}, "
                        "and a remote limit cannot loosen that"
                    )

    def build_method(self) -> str | Method[Any]:
        # The default is returned by name, so that `summaries.methods` is imported only if needed.
        return "auto" if self.method == "auto" else parse_method_setting(self.method)

    def is_feature_channel(self, channel: str) -> bool:
        return not any(fnmatchcase(channel.lower(), pattern.lower()) for pattern in self.record_only)

    def apply_mode_names(self, modes: Iterable[Mode]) -> tuple[Mode, ...]:
        """Return `modes` with names from `mode_names`. A name set by a command takes precedence."""
        names = self.mode_names
        if not names:
            return tuple(modes)
        return tuple(replace(mode, name=mode.name or names.get(str(mode.id))) for mode in modes)

    def load_baseline(self) -> MicroClusters | None:
        if self.baseline is None:
            return None
        return _load_file(self.baseline, _parse_baseline, "baseline", "fleet --export")

    def load_classifier(self) -> Classifier | None:
        if self.classifier is None:
            return None
        return _load_file(self.classifier, Classifier.from_bytes, "classifier", "replay --train")

    def check_files(self) -> None:
        """Raise UserError if the `baseline` or `classifier` file cannot be loaded."""
        self.load_baseline()
        self.load_classifier()


def _is_looser(limit: Limit, other: Limit) -> bool:
    """Whether `other` raises every event of `limit`, as early and as severe, and `limit` relaxes it."""
    (low, high), (other_low, other_high) = limit.bounds, other.bounds
    is_covered = (
        low <= other_low
        and high >= other_high
        and limit.for_s >= other.for_s
        and other.severity in ("alarm", limit.severity)
        and other.mode in (None, limit.mode)
    )
    return is_covered and _get_terms(limit) != _get_terms(other)


def _get_terms(limit: Limit) -> tuple[object, ...]:
    return limit.bounds, limit.for_s, limit.severity, limit.mode


def _parse_optional_seconds(duration: Duration | None) -> float | None:
    return None if duration is None else parse_seconds(duration)


@functools.lru_cache(maxsize=1)
def _parse_baseline(data: bytes) -> MicroClusters:
    """Return the table of the sketch in `data`. Cached, since streams often share one baseline."""
    sketch = Sketch.from_bytes(data)
    if not sketch.modes():
        raise ValueError("it contains no modes")
    return sketch.table()


def _load_file[T](path: str, parse: Callable[[bytes], T], file_kind: str, command: str) -> T:
    try:
        return parse(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UserError(
            f"Cannot read the {file_kind} {path}: {cause}. Make one with `edgesketch {command}`."
        ) from error
