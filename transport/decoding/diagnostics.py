"""Decoder diagnostics: counts of skipped input, inferences about the format, and unresolved ambiguities."""

from collections import Counter

import msgspec

from transport.bindings import Bindings
from transport.limits import MAX_INPUT_NAME_CHARS

# Bounds the memory for inferences and units when the input has an unbounded number of names.
_MAX_ENTRIES = 200
_MAX_RAW_LINES = 20
_MAX_RAW_LINE_CHARS = 400

UNKNOWN_FORMAT_REASONS = frozenset(
    {
        "text",
        "boot or log line",
        "row that fits no layout",
        "labelled line that did not come again",
        "no values",
    }
)
"""The skip reasons of input that is readable text in a format that no parser knows."""


class Inference(msgspec.Struct, frozen=True):
    """A conclusion that a decoder drew about its input. The field names are keys of the `--json` output."""

    name: str
    """The column, field or topic that the inference applies to."""
    verdict: str
    """The classification, such as "not a channel"."""
    why: str
    """The evidence for `verdict`."""
    overrule: str = ""
    """The name of the `DecodeOptions` field that overrides the inference, or "" if none does."""

    def __str__(self) -> str:
        override_hint = f" (to overrule: {self.overrule})" if self.overrule else ""
        # `name` is untrusted input: repr() escapes terminal control sequences.
        return f"{self.name!r}: {self.verdict}, as {self.why}{override_hint}"


class Ambiguity(msgspec.Struct, frozen=True):
    """Input that has two valid interpretations."""

    description: str
    choices: str
    """The option values that resolve it, as text for an error message."""
    default: str | None = None
    """The conventional interpretation, if there is one."""

    def to_inference(self, option: str) -> Inference:
        return Inference(
            option, f"taken as {self.default}" if self.default else "unclear", self.description, option
        )


class DecodeDiagnostics:
    """Accumulates the diagnostics of all stages of one decoder."""

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()
        """The count of skipped lines, messages or values, by reason."""
        self.units: dict[str, str] = {}
        self.bindings = Bindings()
        """The agent replaces it by the gateway's saved instance."""
        self.ambiguities: dict[str, Ambiguity] = {}
        """Keyed by the name of the option that resolves each ambiguity."""
        self.inferred_options: dict[str, str] = {}
        """Option values that were determined from the input, by option name."""
        self.raw_lines: list[str] = []
        """The first lines of the input, or the first messages that were not decoded."""
        self._inferences: dict[tuple[str, str], Inference] = {}

    @property
    def inferences(self) -> list[Inference]:
        unresolved = [
            ambiguity.to_inference(option)
            for option, ambiguity in self.ambiguities.items()
            if option not in self.inferred_options
        ]
        return [*self._inferences.values(), *unresolved]

    def record_skip(self, reason: str, count: int = 1) -> None:
        if count:
            self.skipped[reason] += count

    def record_inference(self, name: str, verdict: str, why: str, overrule: str = "") -> None:
        """Store an `Inference`, unless its `name` and `verdict` are a duplicate or the limit is reached."""
        key = (name[:MAX_INPUT_NAME_CHARS], verdict)
        if key not in self._inferences and len(self._inferences) < _MAX_ENTRIES:
            self._inferences[key] = Inference(*key, why, overrule)

    def record_raw_text(self, text: str) -> None:
        if (free_count := _MAX_RAW_LINES - len(self.raw_lines)) > 0:
            lines = filter(str.strip, text.split("\n", 4 * free_count)[: 4 * free_count])
            self.raw_lines += [line[:_MAX_RAW_LINE_CHARS] for line in lines][:free_count]

    def record_unit(self, channel: str, unit: str) -> None:
        if len(self.units) < _MAX_ENTRIES:
            self.units.setdefault(channel, unit)
