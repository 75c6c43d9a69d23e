"""Extracts the readings of a file that is one JSON value.

Such a file is an export, so a long collection in it holds readings. In a message, the same collection may
hold the channels of one reading.

>>> rows = extract_export_documents({"temp": list(range(100)), "flow": list(range(100, 200))})
>>> len(rows), rows[1]
(100, {'temp': 1, 'flow': 101})
"""

from itertools import islice
from typing import Any

from transport.decoding.documents.lists import (
    extract_batched_documents,
    extract_documents,
    is_time_series,
    is_timestamp,
)
from transport.decoding.documents.loader import Document
from transport.decoding.fields.roles import is_time_name
from transport.limits import MAX_LIST_LENGTH, MAX_NESTING_DEPTH


def extract_export_documents(message: object) -> list[Document]:
    """Return one document per reading in the deserialized `message`."""
    message = _normalize_collections(message, depth=0)
    documents = extract_documents(message, None)
    if len(documents) > 1 and any(map(is_time_name, map(str, documents[0]))):
        return documents
    return extract_batched_documents(message if isinstance(message, dict) else {"data": message}) or documents


def _normalize_collections(value: Any, depth: int) -> Any:
    """Return `value` with each collection of readings in it as a list of objects."""
    if depth > MAX_NESTING_DEPTH or not isinstance(value, dict | list):
        return value
    items = list(value.values()) if isinstance(value, dict) else value
    is_keyed_by_time = isinstance(value, dict) and is_timestamp(next(iter(value), None))
    if not is_keyed_by_time and is_time_series(items):
        return _remove_record_ids(items)
    if depth and isinstance(value, dict) and list(islice(value, 2)) == ["0", "1"] and _are_scalars(items):
        return items  # A column that is keyed by row number.
    if len(items) > MAX_LIST_LENGTH:
        # Nested rows may be named by a list of columns beside them.
        return _convert_untimed_rows(value) if isinstance(value, list) and not depth else value
    if isinstance(value, list):
        return [_normalize_collections(item, depth + 1) for item in value]
    document = {key: _normalize_collections(item, depth + 1) for key, item in value.items()}
    # The row numbers in the "split" layout of pandas are no column.
    return document if "columns" in document else _convert_untimed_columns(document)


def _are_scalars(items: list[Any]) -> bool:
    return {dict, list}.isdisjoint(map(type, items))


def _remove_record_ids(records: list[Document]) -> list[Document]:
    """Remove an `id` that never repeats. It numbers the `records`, and must not be taken for a tag's name."""
    sample = records[:MAX_LIST_LENGTH]
    if len({str(record.get("id")) for record in sample}) == len(sample):
        for record in records:
            record.pop("id", None)
    return records


def _convert_untimed_rows(rows: list[Any]) -> list[Any]:
    """Convert `rows` such as [[20.5, 40], …] to objects. Any other list is returned as it is."""
    if set(map(type, rows)) != {list} or not _are_scalars(rows[0]) or any(map(is_timestamp, rows[0])):
        return rows
    return [{f"c{column}": value for column, value in enumerate(row, 1)} for row in rows]


def _convert_untimed_columns(document: Document) -> Document:
    """Replace the long parallel lists in `document` by one list of objects, unless one holds timestamps."""
    columns = {
        key: items
        for key, items in document.items()
        if isinstance(items, list) and len(items) > MAX_LIST_LENGTH and _are_scalars(items)
    }
    if len(set(map(len, columns.values()))) != 1 or any(is_timestamp(items[0]) for items in columns.values()):
        return document
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return {key: value for key, value in document.items() if key not in columns} | {"rows": rows}
