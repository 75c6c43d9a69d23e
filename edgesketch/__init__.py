"""Learn the states that machines run in, in fixed memory, and compare them across a fleet."""

# Lazy, so that the command line can set numpy's thread count before numpy is imported.
lazy import edgesketch.testing as testing
lazy from edgesketch.methods import Classifier, Connected, Denclue, Peaks, Projected, from_instances
lazy from summaries.modes.mode import Mode
lazy from summaries.sketch import Sketch
lazy from transport.decoding import DecodeOptions
lazy from transport.errors import UserError
lazy from transport.payloads import parse
lazy from transport.protocol.report_codec import decode_report
lazy from transport.readings import Reading

__all__ = [
    "Classifier",
    "Connected",
    "DecodeOptions",
    "Denclue",
    "Mode",
    "Peaks",
    "Projected",
    "Reading",
    "Sketch",
    "UserError",
    "decode_report",
    "from_instances",
    "parse",
    "testing",
]
