"""Recognizes lines that are not data: corrupt bytes, escape codes, boot messages and log messages."""

import re

_CONTROL_RANGES = "\x00-\x08\x0b-\x1f\x7f"
_CONTROL_CHARACTER = re.compile(f"[{_CONTROL_RANGES}]")
_UNPRINTABLE_CHARACTER = re.compile(rf"[{_CONTROL_RANGES}\ufffd\ufeff]")
_UNPRINTABLE_TO_ZERO = bytes(code in (9, 10) or 32 <= code < 127 for code in range(256))
_ESCAPE_CODES = re.compile(r"\x1b\[[0-9;?]{0,16}[A-Za-z]|^[\x00\x02\ufeff]+|[\x00\x03\x1a]+$")
_LOG_LINE = re.compile(
    # The boot ROMs of Espressif chips, and their crash reports.
    r"ets |rst:0x|rst cause|configsip:|clk_drv:|mode:[DQ](IO|OUT)|load[: ]0x|entry 0x|ho \d+ tail|tail \d"
    r"|chksum |csum |SPIWP:|ESP-ROM:|Build:|Saved PC:|Backtrace:|Guru Meditation|epc1=|ctx: |sp: [0-9a-f]{8}"
    # ESP-IDF, the Arduino core, ESPHome, Zephyr and the kernel.
    r"|[EWIDV] \([\d:.]+\) |(\[[ \d:.,]+\])?\[[EWIDVC]\]|\[[\d:.,]+\] <(err|wrn|inf|dbg)>|\[ *\d+\.\d{6}\] "
    r"|\[(?i:error|warn|warning|info|debug|trace|fatal)\]|(ERROR|WARN|WARNING|INFO|DEBUG|TRACE|FATAL)[: ]"
    # MicroPython and modems.
    r"|MPY: |Traceback |(OS|Runtime|Value|Type|Name|Memory)Error:|File \"|>>> |// "
    r"|AT\+|\+[A-Z]+:"
)
# The prefixes of INFO-level messages: ESP-IDF, syslog, and Python's logging and similar formats.
_INFO_PREFIX = re.compile(
    r"I \([\d:.]+\) (?!boot|wifi|cpu_|spi_|heap_)[\w.-]+: |[\w.-]+ [\w./-]+\[\d+\]: "
    r"|(?:[\w.]+ [-|] )?\[?INFO\]?(?::[\w.]+:(?=[^\W\d])|:? +(?:[-|] )?)"
)


def has_comment_or_control_characters(text: str) -> bool:
    """Return whether `text` contains a comment line or an unprintable character."""
    if "#" in text and (text[0] == "#" or "\n#" in text):
        return True
    if text.isascii():
        return b"\0" in text.encode().translate(_UNPRINTABLE_TO_ZERO)
    return _UNPRINTABLE_CHARACTER.search(text) is not None


def strip_escape_codes(line: str) -> str:
    """Return `line` without ANSI escape codes, a byte order mark, and framing control characters."""
    return _ESCAPE_CODES.sub("", line.rstrip("\0"))


def is_corrupt_line(line: str) -> bool:
    """Return whether `line` results from line noise or a wrong baud rate.

    A few invalid bytes are tolerated, since they are typically degree signs in another encoding.
    """
    return (
        bool(_CONTROL_CHARACTER.search(line))
        or line.startswith("\ufffd")
        or 4 * line.count("\ufffd") > len(line)
    )


def extract_log_message(line: str) -> str | None:
    """Return the text after an INFO-level log prefix in `line`, or None if it has no such prefix."""
    prefix = _INFO_PREFIX.match(line)
    return line[prefix.end() :] if prefix else None


def is_log_line(line: str) -> bool:
    return _LOG_LINE.match(line) is not None
