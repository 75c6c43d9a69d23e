"""Parses the P1 telegrams of smart meters: DSMR 2.2 to 5, and other IEC 62056-21 mode D meters."""

import re

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import BAD_CHECKSUM, TIME_KEY, Document
from transport.decoding.parameters import PROTOCOL_LIMITS

_HEADER = re.compile(r"/[A-Za-z]{3}\d.*")
_FOOTER = re.compile(r"!(?P<crc>[0-9A-Fa-f]{0,4})\s*")
_OBJECT = re.compile(
    r"(?P<medium>\d++)-(?P<channel>\d++):(?P<code>\d++\.\d++\.\d++)(?:[*.]\d++)?(?P<values>\(.*)"
)
_QUANTITY = re.compile(
    r"(?:\(\d{12}[SW]?\))?\((?P<number>[-+]?\d++(?:\.\d++)?)(?:\*(?P<unit>[^()*]{1,12}))?\)"
)
# DSMR 2.2 and 3 put the gas meter's value on a line of its own.
_LEGACY_GAS_QUANTITY = re.compile(r".*\((?P<unit>m3|GJ)\)\((?P<number>\d++(?:\.\d++)?)\)")
_TIMESTAMP = re.compile(r"\((\d\d)(\d\d)(\d\d)(\d\d)(\d\d)(\d\d)([SW]?)\)")
_UTC_OFFSETS = frozendict(S="+02:00", W="+01:00")

# By value group C of an OBIS code. Adding 20, 40 or 60 gives the same quantity for one phase.
_QUANTITIES = frozendict(
    {
        1: "{active}_import",
        2: "{active}_export",
        3: "reactive_{active}_import",
        4: "reactive_{active}_export",
        9: "apparent_{active}_import",
        10: "apparent_{active}_export",
        11: "current",
        12: "voltage",
        13: "power_factor",
        14: "frequency",
        15: "absolute_{active}",
        16: "net_{active}",
    }
)
_INSTANTANEOUS, _TIME_INTEGRAL = 7, 8
_MBUS_QUANTITY = 24


class TelegramParser:
    """Collects the lines of a telegram. `has_timezone` is whether the `timezone` option is set."""

    def __init__(self, diagnostics: DecodeDiagnostics, *, has_timezone: bool) -> None:
        self._diagnostics = diagnostics
        self._has_timezone = has_timezone
        self._lines: list[str] = []
        self._has_checksums = False

    def parse_line(self, line: str) -> list[Document] | None:
        """Return the documents that `line` completes, or None if it is not part of a telegram."""
        if _HEADER.fullmatch(line):
            self.discard_telegram()
            self._lines = [line]
        elif footer := _FOOTER.fullmatch(line):
            return self._complete_telegram(footer["crc"]) if self._lines else []
        elif not (_OBJECT.match(line) or (len(self._lines) > 1 and line[0] == "(")):
            return None
        elif not self._lines:
            self._diagnostics.record_skip("line of an incomplete telegram")
        elif sum(map(len, self._lines)) + len(line) > PROTOCOL_LIMITS.max_telegram_chars:
            self.discard_telegram()
        else:
            self._lines.append(line)
        return []

    def discard_telegram(self) -> None:
        self._diagnostics.record_skip("line of an incomplete telegram", len(self._lines))
        self._lines = []

    def _complete_telegram(self, crc: str) -> list[Document]:
        (header, *lines), self._lines = self._lines, []
        if crc or self._has_checksums:
            # The line endings are restored, since a capture may have been saved with other ones.
            candidates = ("\r\n".join([header, *blank, *lines, "!"]) for blank in ([""], []))
            if not crc or all(compute_crc16(text.encode()) != int(crc, 16) for text in candidates):
                self._diagnostics.record_skip(BAD_CHECKSUM)
                return []
            self._has_checksums = True
        document: Document = {}
        for match in filter(None, map(_OBJECT.match, "\n".join(lines).replace("\n(", "(").split("\n"))):
            values = match["values"].strip()
            if match["code"] == "1.0.0" and (timestamp := _TIMESTAMP.fullmatch(values)):
                offset = "" if self._has_timezone else _UTC_OFFSETS.get(timestamp[7], "")
                document[TIME_KEY] = "20{}-{}-{}T{}:{}:{}".format(*timestamp.groups()) + offset
            elif (quantity := _QUANTITY.fullmatch(values) or _LEGACY_GAS_QUANTITY.fullmatch(values)) and (
                name := _name_object(match["medium"], match["channel"], match["code"])
            ):
                if quantity["unit"]:
                    self._diagnostics.record_unit(name, quantity["unit"])
                # Any other value with no unit is a count of events or a status.
                if quantity["unit"] or name.startswith("power_factor"):
                    document[name] = float(quantity["number"])
        return [document] if document else []


def _name_object(medium: str, channel: str, code: str) -> str | None:
    """Return the channel name for an OBIS code, or None if it is no instantaneous value and no total."""
    if len(code) > len("255.255.255"):
        return None
    quantity, processing, index = map(int, code.split("."))
    if quantity == _MBUS_QUANTITY:
        return f"mbus{channel}_total" if processing in (2, 3) else None
    if processing not in (_INSTANTANEOUS, _TIME_INTEGRAL):
        return None
    suffix = "_total" if processing == _TIME_INTEGRAL else ""
    phase, phase_quantity = divmod(quantity, 20)
    if medium != "1" or phase > 3 or phase_quantity not in _QUANTITIES or (index and not suffix):
        return f"obis_{medium}_{channel}_{quantity}_{processing}_{index}{suffix}"
    name = _QUANTITIES[phase_quantity].format(active="energy" if suffix else "power")
    qualifiers = ("_l", phase), ("_tariff", index), ("_channel", channel.lstrip("0"))
    return name + "".join(f"{label}{number}" for label, number in qualifiers if number) + suffix


def _compute_crc_table_entry(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0xA001 * (value & 1))
    return value


_CRC_TABLE = tuple(map(_compute_crc_table_entry, range(256)))


def compute_crc16(data: bytes) -> int:
    """Return the CRC-16/ARC of `data`.

    >>> hex(compute_crc16(b"123456789"))
    '0xbb3d'
    """
    crc = 0
    for byte in data:
        crc = (crc >> 8) ^ _CRC_TABLE[(crc ^ byte) & 0xFF]
    return crc
