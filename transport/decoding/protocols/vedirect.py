"""Parses the text mode of Victron's VE.Direct protocol: blocks of LABEL<TAB>value lines with a checksum."""

import re

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import BAD_CHECKSUM, UPDATE_KEY, Document
from transport.decoding.parameters import PROTOCOL_LIMITS

# The channel name and the divisor that converts to its unit, by label.
_CHANNELS = frozendict(
    V=("voltage_v", 1000),
    V2=("voltage_2_v", 1000),
    V3=("voltage_3_v", 1000),
    VS=("auxiliary_voltage_v", 1000),
    VM=("midpoint_voltage_v", 1000),
    DM=("midpoint_deviation_percent", 10),
    VPV=("panel_voltage_v", 1000),
    PPV=("panel_power_w", 1),
    I=("current_a", 1000),
    I2=("current_2_a", 1000),
    I3=("current_3_a", 1000),
    IL=("load_current_a", 1000),
    T=("temperature_c", 1),
    P=("power_w", 1),
    CE=("consumed_charge_ah", 1000),
    SOC=("state_of_charge_percent", 10),
    TTG=("minutes_remaining", 1),
    AC_OUT_V=("ac_voltage_v", 100),
    AC_OUT_I=("ac_current_a", 10),
    AC_OUT_S=("ac_power_va", 1),
    DC_IN_V=("input_voltage_v", 100),
    DC_IN_I=("input_current_a", 10),
    DC_IN_P=("input_power_w", 1),
    CS=("operating_state", 1),
    ERR=("error_code", 1),
    AR=("alarm_reason", 1),
    WARN=("warning_reason", 1),
    LOAD=("load_output", 1),
    Alarm=("alarm", 1),
    Relay=("relay", 1),
    H17=("discharged_kwh", 100),
    H18=("charged_kwh", 100),
    H19=("yield_kwh", 100),
)
_LABEL = re.compile(rf"{'|'.join(_CHANNELS)}|H\d\d?|HSDS|PID|FWE?|SER#|BMV|MPPT|OR|MODE|MON")
_SIGNATURE = re.compile(r"(?:PID|Checksum)\t0x")
_CHECKSUM = re.compile(r"Checksum\t(?:0x([0-9a-f]{2})|([\x80-\xff]))")
_HEX_FRAME = re.compile(r":[0-9A-F]{3,}+$")
_INTEGER = re.compile(r"-?\d{1,12}")
_SWITCH_VALUES = frozendict(ON=1.0, OFF=0.0)


class BlockParser:
    """Collects the lines of a block. `StreamSplitter` has converted its checksum byte to hexadecimal.

    A line such as "T<TAB>21" may also be a table row, so it is held until a signature line arrives.
    """

    def __init__(self, diagnostics: DecodeDiagnostics) -> None:
        self._diagnostics = diagnostics
        self._lines: list[str] = []
        self._is_confirmed = False
        self._is_refuted = False
        self._is_interrupted = False
        self._has_block_start = False

    @property
    def holds_lines(self) -> bool:
        return self._is_confirmed or bool(self._lines)

    def parse_line(self, line: str) -> list[Document] | None:
        """Return the documents that `line` completes, or None if it is not part of a block."""
        if _SIGNATURE.match(line):
            self._is_confirmed = True
        if not self._is_confirmed:
            label, tab, value = line.partition("\t")
            is_repeated = any(held.startswith(label + tab) for held in self._lines)
            if self._is_refuted or is_repeated or "\t" in value or not (tab and _LABEL.fullmatch(label)):
                return None
        # A frame of the hexadecimal protocol can interrupt a line, and is not part of the checksum.
        is_continuation = self._is_interrupted and bool(self._lines)
        line, frame_count = _HEX_FRAME.subn("", line)
        if not line:
            return []
        self._is_interrupted = frame_count > 0
        if is_continuation and ("\t" not in line or "\t" not in self._lines[-1]):
            line = self._lines.pop() + line
        elif "\t" not in line and not self._is_interrupted:
            return None
        if line.startswith("Checksum\t"):
            checksum = _CHECKSUM.fullmatch(line)
            # A terminal or an editor may have saved the byte as its Latin-1 character in UTF-8.
            return self._complete_block(
                checksum and (int(checksum[1], 16) if checksum[1] else ord(checksum[2]))
            )
        self._lines.append(line[: PROTOCOL_LIMITS.max_block_line_chars])
        del self._lines[: -PROTOCOL_LIMITS.max_block_line_count]
        return []

    def release_unconfirmed_lines(self) -> list[str]:
        """Return the held lines for another parser, unless the protocol is confirmed."""
        if self._is_confirmed or not self._lines:
            return []
        lines, self._lines, self._is_refuted = self._lines, [], True
        return lines

    def _complete_block(self, checksum: int | None) -> list[Document]:
        lines, self._lines = self._lines, []
        has_block_start, self._has_block_start = self._has_block_start, True
        if checksum is None or (sum("\r\n".join(["", *lines, "Checksum\t"]).encode()) + checksum) % 256:
            self._diagnostics.record_skip(BAD_CHECKSUM if has_block_start else "line cut short")
            return []
        document: Document = {}
        for label, _, text in (line.partition("\t") for line in lines):
            if label in _CHANNELS:
                name, divisor = _CHANNELS[label]
                value = int(text) / divisor if _INTEGER.fullmatch(text) else _SWITCH_VALUES.get(text.upper())
                # The time to go is -1 while the battery is not discharging.
                document[name] = None if label == "TTG" and value == -1 else value
        # A battery monitor sends its totals in a second block.
        return [document | {UPDATE_KEY: "partial"}] if document else []
