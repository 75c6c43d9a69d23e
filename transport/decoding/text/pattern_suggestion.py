r"""Derives a value for the `pattern` option from lines that no parser accepts.

>>> print(suggest_pattern(["0R2,Ta=15.8C", "0R2,Ta=-0.3C"]))
0R2,Ta=(?P<Ta>[-+]? *\d+(?:\.\d+)?)C
"""

import re
from collections import Counter
from collections.abc import Sequence

from transport.decoding.fields.roles import deduplicate_names
from transport.decoding.fields.timestamps import DATETIME_PATTERN, is_date

_NUMBER = r"[-+]? *\d+(?:\.\d+)?"
_TOKEN = re.compile(
    rf"(?P<date>{DATETIME_PATTERN})|(?P<clock>\d\d?:\d\d:\d\d(?:\.\d+)?)"
    # Digits inside a word, as in "ch1" or "0R2", are part of the word.
    r"|(?P<word>\d*+[^\W\d]++\d[\w.]*+(?:-v[\d.]+)?|[^\W\d]++)"
    r"|(?P<number> *+(?:(?<!\d)[-+] *+)?\d++(?:\.\d++)?)|(?P<space>\s++)|(?P<symbol>.)"
)
_LABELS = (
    r"\x27(?P<name>[^\x27]+)\x27[^\w+-]+",
    r'"(?P<name>[^"]+)"[^\w+-]+',
    r"(?P<name>[^\W\d]\w*)\s*[:=]",
)
_LABEL_BEFORE_NUMBER = re.compile(r"([^\W\d]\w*)[\"']?\s*[:=>]\s*$")
_MIN_MATCH_FRACTION = 0.6

type _Tokens = list[tuple[str, str]]


def suggest_pattern(lines: Sequence[str]) -> str | None:
    """Return a regular expression with a named group for each number in most of `lines`, or None."""
    tokenized = [
        [(match.lastgroup or "", match[0]) for match in _TOKEN.finditer(line.rstrip())] for line in lines
    ]
    tokenized = [tokens for tokens in tokenized if any(kind == "number" for kind, _ in tokens)]
    if not tokenized:
        return None
    shapes = [
        tuple(text if kind in ("word", "symbol") else kind for kind, text in each) for each in tokenized
    ]
    [(shape, shape_count)] = Counter(shapes).most_common(1)
    example = tokenized[shapes.index(shape)]
    if shape_count < _MIN_MATCH_FRACTION * len(tokenized):
        # The lines differ in a word, which may name the value that follows it.
        for label in _LABELS:
            pattern = rf"{_build_time_prefix(example)}{label}(?P<value>{_NUMBER})(?![\d:.])"
            names = [match["name"] for line in lines if (match := re.search(pattern, line))]
            if len(names) >= _MIN_MATCH_FRACTION * len(tokenized) and len(set(names)) > 1:
                return pattern
    return _build_line_pattern(example)


def _build_time_group(text: str) -> str:
    parts = re.findall(r"\d+|[A-Za-z]{2,}|\s+|.", text)
    return "(?P<time>{})".format("".join(map(_generalize_part, parts)))


def _generalize_part(part: str) -> str:
    if part.isdigit():
        return r"\d+"
    if part.isspace():
        return " +"
    return "[A-Za-z]+" if len(part) > 1 else _escape_text(part)


def _build_time_prefix(tokens: _Tokens) -> str:
    date = next((text for kind, text in tokens[:2] if kind == "date" and is_date(text)), None)
    return f"{_build_time_group(date)}.*?" if date else ""


def _escape_text(text: str) -> str:
    if text == "\ufffd" or not text.isprintable():
        return "."
    return re.escape(text) if set(text) & set(r"\.^$*+?{}[]|()") else text


def _build_line_pattern(tokens: _Tokens) -> str:
    labels: list[str] = []
    for index, (kind, _) in enumerate(tokens):
        if kind == "number":
            label = _LABEL_BEFORE_NUMBER.search("".join(text for _, text in tokens[:index]))
            labels.append(label[1] if label else f"value{len(labels) + 1}")
    names = iter(deduplicate_names(labels))
    pattern = ""
    for kind, text in tokens:
        if kind == "number":
            # A run of zeros and ones with a leading zero is a bit field.
            is_bit_field = re.fullmatch(r" *0[01]{7,}", text)
            name = next(names)
            separator = r"\s+" if text[0] == " " and pattern.endswith("?)") else ""
            pattern += separator + ("[01]+" if is_bit_field else f"(?P<{name}>{_NUMBER})")
        elif kind == "date" and is_date(text) and "(?P<time>" not in pattern:
            pattern += _build_time_group(text)
        elif kind in ("date", "clock"):
            pattern += "".join(map(_generalize_part, re.findall(r"\d+|[A-Za-z]{2,}|\s+|.", text)))
        else:
            pattern += r"\s+" if kind == "space" else _escape_text(text)
    return pattern
