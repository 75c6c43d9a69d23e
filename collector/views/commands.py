"""The progress of remote commands, as the pages show it beside each button."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from collector.analysis.fleet_analysis import GroupSummary
from collector.store.gateways import IssuedCommand
from summaries.units import HOUR_S, format_duration
from transport.protocol.messages import Command

# After this time a successful command is no longer shown. A refusal stays until it expires in the store.
_SUCCESS_DISPLAY_S = HOUR_S

type CommandKey = tuple[str, int | None, str | None]
"""A command's action, mode id and event id."""


class CommandProgress(NamedTuple):
    state: Literal["waiting", "done", "refused"]
    text: str


def summarize_stream_commands(
    commands: Sequence[IssuedCommand], device: str | None, now_s: float
) -> dict[CommandKey, CommandProgress]:
    """Return the progress of the latest command with each key. `commands` are one gateway's, newest first."""
    return {
        _get_command_key(issued.command): progress
        for issued in _select_latest_commands(commands)
        if issued.command.device == device and (progress := summarize_commands([issued], now_s))
    }


def summarize_naming_commands(
    commands: Sequence[IssuedCommand], group: GroupSummary, now_s: float
) -> dict[int, CommandProgress | None]:
    """Return, by group mode id, the progress of naming it on the gateways. `commands` are newest first."""
    members = group.streams if commands else ()
    mode_mappings = {(stream.gateway, stream.device): stream.own_modes for stream in members}
    by_mode = defaultdict(list)
    for issued in _select_latest_commands(commands):
        command = issued.command
        mapping = mode_mappings.get((issued.gateway, command.device), {})
        if command.action == "name_mode" and command.mode in mapping:
            by_mode[mapping[command.mode]].append(issued)
    return {mode_id: summarize_commands(issued, now_s) for mode_id, issued in by_mode.items()}


def summarize_commands(commands: Sequence[IssuedCommand], now_s: float) -> CommandProgress | None:
    """Return the combined progress of `commands`, or None if all succeeded long ago."""
    gateway_count = len({issued.gateway for issued in commands})
    if pending := [issued for issued in commands if issued.answered_s is None]:
        pending_count = len({issued.gateway for issued in pending})
        subject = "the gateway" if gateway_count == 1 else f"{pending_count:,} of {gateway_count:,} gateways"
        age = format_duration(max(0.0, now_s - min(issued.issued_s for issued in pending)))
        return CommandProgress("waiting", f"Waiting for {subject}, asked {age} ago")
    if refused := next((issued for issued in commands if issued.refusal), None):
        return CommandProgress("refused", f"Refused by {refused.gateway}: {refused.refusal}")
    if any(now_s - (issued.answered_s or 0.0) < _SUCCESS_DISPLAY_S for issued in commands):
        return CommandProgress("done", "Done")
    return None


def _get_command_key(command: Command) -> CommandKey:
    return command.action if command.channel is None else "relearn_channel", command.mode, command.event


def _select_latest_commands(commands: Sequence[IssuedCommand]) -> Iterable[IssuedCommand]:
    return {issued.target: issued for issued in reversed(commands)}.values()
