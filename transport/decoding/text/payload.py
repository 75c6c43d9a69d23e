"""Parses an MQTT payload that consists of lines of text. `MessageDecoder` imports it lazily."""

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import TIME_KEY, TOO_MANY_PARTS, DecodeError, Document, parse_json
from transport.decoding.fields.numbers import parse_value
from transport.decoding.fields.roles import deduplicate_names
from transport.decoding.options import DecodeOptions
from transport.decoding.protocols.lines import ProtocolLineParser
from transport.decoding.tabular.header import detect_row, find_header, get_separators, is_data_row
from transport.decoding.tabular.schema import count_leading_time_cells
from transport.decoding.text.non_data import is_log_line
from transport.limits import MAX_MESSAGE_ELEMENTS
lazy from transport.decoding.text.key_value import (
    parse_influx_line,
    parse_key_value_line,
    parse_undelimited_line,
    unify_units,
)


def parse_text_payload(text: str, options: DecodeOptions, diagnostics: DecodeDiagnostics) -> list[Document]:
    """Return the documents in `text`. No state is kept, so a header applies only within its payload."""
    separators = get_separators(options.separator)
    if len(lines := text.split("\n", MAX_MESSAGE_ELEMENTS)) > MAX_MESSAGE_ELEMENTS:
        raise DecodeError(TOO_MANY_PARTS)
    documents: list[Document] = []
    header_candidates: list[str] = []
    protocol_parser = ProtocolLineParser(options, diagnostics)
    for line in filter(None, map(str.strip, lines)):
        if "\t" not in line and (protocol_documents := protocol_parser.parse_line(line)) is not None:
            documents += protocol_documents
            continue
        if line[0] == "#" or is_log_line(line):
            continue
        if line[0] == "{" and isinstance(message := parse_json(line), dict):
            documents.append(message)
        elif point := parse_influx_line(line, is_expected=True):
            documents.append(point)
        elif parsed := parse_key_value_line(line) or (
            None if header_candidates else parse_undelimited_line(line)
        ):
            documents.append(unify_units(parsed, options, diagnostics))
        elif row := detect_row(line, separators):
            separator, cells = row
            names = find_header(header_candidates, separator, cells)[1] or list(options.columns)
            if names or (is_data_row(cells, separator) and not _is_phrase(cells, separator)):
                documents.append(_build_document(cells, names))
        else:
            header_candidates = [line]
    return documents


def _is_phrase(cells: list[str], separator: str) -> bool:
    """Return whether the headerless `cells` are text with numbers, such as a version and a build date."""
    texts = [cell for cell in cells[count_leading_time_cells(cells) :] if parse_value(cell, "comma") is None]
    return bool(texts) if separator == " " else any(" " in text for text in texts)


def _build_document(cells: list[str], names: list[str]) -> Document:
    time_field: Document = {}
    if len(names) < len(cells) and (time_cell_count := count_leading_time_cells(cells)):
        time_field, cells = {TIME_KEY: " ".join(cells[:time_cell_count])}, cells[time_cell_count:]
    names = names[: len(cells)] + [""] * (len(cells) - len(names))
    return time_field | dict(
        zip(
            deduplicate_names(name or f"c{column_number}" for column_number, name in enumerate(names, 1)),
            cells,
            strict=True,
        )
    )
