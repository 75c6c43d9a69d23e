"""Derives hints and settings from a probe result, and renders them as tables or JSON."""

import re
import shlex
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import msgspec

from agent.settings.conversion import format_toml_value
from agent.settings.source import SourceSettings
from edgesketch.sniff.probe import COMMON_BAUD_RATES, DeviceStatistics, ProbeResult
from edgesketch.tables import build_channels_table, create_console, create_table, escape_text
from summaries.units import format_duration, format_value
from transport.decoding import DecodeOptions
from transport.decoding.diagnostics import UNKNOWN_FORMAT_REASONS
from transport.decoding.text.pattern_suggestion import suggest_pattern
from transport.urls import MqttSource, SerialSource, parse_source, redact_password

_MAX_DEVICES_IN_SETTINGS = 5
_MAX_RAW_LINES = 8


@dataclass(frozen=True, slots=True)
class Suggestions:
    hints: list[str]
    settings: str
    """TOML for the agent's settings file. Empty if no reading was received."""
    pattern: str | None = None
    """A value for the `pattern` option that matches the raw lines."""


def build_suggestions(url: str, source: SourceSettings, result: ProbeResult) -> Suggestions:
    """Return hints and settings for the source at `url`. The settings omit the URL's password."""
    hints = [] if result.devices else [_explain_empty_result(source, result)]
    if isinstance(source.url, MqttSource) and source.url.broker.password and urlsplit(url).password:
        hints.append("The password is left out of the settings. Add ?password_file=FILE to the URL.")
    pattern = None if result.is_mostly_garbage() else suggest_pattern(result.raw_lines)
    if not result.devices:
        return Suggestions(hints, "", pattern)
    redacted_url = redact_password(url).replace(":***@", "@")
    return Suggestions(hints, _format_settings(redacted_url, source.options, result), pattern)


def format_baud_hint(configured_baud: int, detected_baud: int | None) -> str:
    """Return the hint for a port that sends garbage. `detected_baud` is None if no other rate worked."""
    if detected_baud is not None:
        return f"The port sends garbage at {configured_baud} baud. Use ?baud={detected_baud}."
    likeliest_baud = next(rate for rate in COMMON_BAUD_RATES if rate != configured_baud)
    return (
        f"The port sends garbage at {configured_baud} baud, and no other common baud rate was better. "
        f"Look up the rate in the firmware (try ?baud={likeliest_baud} first), and check the parity, "
        "the wiring and the ground."
    )


def build_json(
    source_url: str, result: ProbeResult, suggestions: Suggestions, detected_baud: int | None
) -> dict[str, Any]:
    """Return the object that `sniff --json` prints."""
    return {
        "source": source_url,
        "listened_s": result.duration_s,
        "devices": [
            {
                "device": name,
                "readings": device.reading_count,
                "rate_hz": device.rate_hz,
                "channels": device.totals.to_statistics(),
            }
            for name, device in result.devices.items()
        ],
        "units": result.units,
        "decisions": msgspec.to_builtins(result.inferences),
        "skipped": dict(result.skip_counts),
        "suggested_baud": detected_baud,
        "raw_lines": result.raw_lines,
        "suggested_pattern": suggestions.pattern,
        "hints": suggestions.hints,
        "settings": suggestions.settings,
    }


def print_result(result: ProbeResult, suggestions: Suggestions) -> None:
    """Print `result` as tables on standard output, followed by `suggestions`."""
    console = create_console()
    for name, device in result.devices.items():
        console.print(escape_text(f"{name or 'Unnamed device'}: {_format_rate(device)}", "bold"))
        console.print(build_channels_table(device.totals.to_statistics(), result.units), "")
    if result.inferences:
        table = create_table("Name", "Decision", "Why", "To overrule")
        for inference in result.inferences:
            cells = inference.name, inference.verdict, inference.why, inference.overrule
            table.add_row(*map(escape_text, cells))
        console.print(table, "")
    if result.skip_counts:
        counts = ", ".join(f"{reason} ({count:,})" for reason, count in result.skip_counts.most_common())
        console.print(escape_text(f"Skipped: {counts}."), end="\n\n")
    if result.raw_lines:
        console.print(escape_text("Raw lines:", "bold"))
        for line in result.raw_lines[:_MAX_RAW_LINES]:
            console.print(escape_text(f"  {line}"), soft_wrap=True)
        console.print()
    if suggestions.pattern:
        console.print(escape_text("To read these lines, try this option. Its group names are the channels:"))
        console.print(
            escape_text(f"  --pattern {shlex.quote(suggestions.pattern)}"), "", soft_wrap=True, sep="\n"
        )
    for hint in suggestions.hints:
        console.print(escape_text(hint, "yellow"))
    if suggestions.settings:
        console.print(escape_text("Settings for `edgesketch agent --config FILE`:", "bold"), end="\n\n")
        console.print(suggestions.settings, soft_wrap=True, end="")


def _explain_empty_result(source: SourceSettings, result: ProbeResult) -> str:
    if result.skip_counts.keys() == {"retained message"}:
        return "Only retained messages came, which are old. Listen for longer with --duration."
    if result.raw_lines and result.skip_counts.keys() <= UNKNOWN_FORMAT_REASONS:
        return "Text came, but in no known format. If it holds readings, give --pattern."
    if result.skip_counts:
        return "Something came, but no reading. See what was skipped, or listen for longer with --duration."
    if isinstance(source.url, MqttSource):
        return "No message came. Check the topic filter (it may need to end in /#), or raise --duration."
    if isinstance(source.url, SerialSource):
        return "The port is silent. Check that the board is running, or raise --duration."
    return "Nothing came. Check the source, or raise --duration."


def _format_settings(url: str, options: DecodeOptions, result: ProbeResult) -> str:
    lines = ["[[sources]]", f"url = {format_toml_value(url)}"]
    url_options = parse_source(url).options
    for option in msgspec.structs.fields(DecodeOptions):
        value = getattr(options, option.name)
        if value != option.default and option.name not in url_options:
            lines.append(f"{option.name} = {format_toml_value(value)}")
    excluded_columns = [
        inference.name
        for inference in result.inferences
        if "keep" in inference.overrule and inference.verdict == "not a channel"
    ]
    if excluded_columns:
        lines.append(f"# keep = {format_toml_value(excluded_columns)}  # to read any of these as channels")
    for name, device in list(result.devices.items())[:_MAX_DEVICES_IN_SETTINGS]:
        channels = device.totals.channels
        if unnamed_channels := [channel for channel in channels if re.fullmatch(r"c\d+", channel)]:
            lines += [
                "",
                f"[machines.{format_toml_value(name or '*')}.rename]  # put real names on the right",
            ]
            lines += [f"{channel} = {format_toml_value(channel)}" for channel in unnamed_channels]
        if units := {channel: result.units[channel] for channel in channels if channel in result.units}:
            lines += ["", f"[streams.{format_toml_value(name or '*')}.units]"]
            lines += [
                f"{format_toml_value(channel)} = {format_toml_value(unit)}" for channel, unit in units.items()
            ]
    return "\n".join(lines) + "\n"


def _format_rate(device: DeviceStatistics) -> str:
    count_text = f"{device.reading_count:,} reading{'s' * (device.reading_count != 1)}"
    if not device.rate_hz:
        return count_text
    if device.rate_hz > 0.5:
        return f"{count_text}, {format_value(device.rate_hz, digits=2)} a second"
    return f"{count_text}, one every {format_duration(1 / device.rate_hz)}"
