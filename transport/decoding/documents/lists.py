"""Extracts one document per reading from the lists in a message: records, tags, columns and SenML packs."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from transport.decoding.documents.loader import (
    DEVICE_KEY,
    SERIES_KEY,
    TIME_KEY,
    UPDATE_KEY,
    UTC_OFFSET_FIELD,
    Document,
    convert_to_float,
    get_nested_value,
    join_records,
)
from transport.decoding.fields.quality import apply_flags, is_set_flag
from transport.decoding.fields.roles import (
    has_time_hint,
    is_device_name,
    is_quantity_name,
    is_sender_name,
    is_series_name,
    is_time_name,
    is_value_name,
)
from transport.decoding.fields.timestamps import is_date, is_likely_epoch
from transport.limits import MAX_LIST_LENGTH, MAX_NESTING_DEPTH

_SENML_LABELS = frozendict(
    {
        -2: "bn",
        -3: "bt",
        -4: "bu",
        -5: "bv",
        -6: "bs",
        0: "n",
        1: "u",
        2: "v",
        3: "vs",
        4: "vb",
        5: "s",
        6: "t",
    }
)
_SENML_RELATIVE_BELOW_S = 2**28
_READING_LIST_KEYS = frozenset(
    {"metrics", "readings", "records", "samples", "measurements", "data", "feeds", "values", "results"}
)
# An object that wraps a list of readings has few other keys, such as a device, a time and a count.
_MAX_BATCH_WRAPPER_KEYS = 4
# A timestamped list with more elements than this holds readings, whatever its key.
_MAX_METADATA_LIST_LENGTH = 8
_TAG_NAME_KEYS = ("name", "tag", "tagName", "tag_name", "key", "id")
_TAG_VALUE_KEYS = ("value", "v", "val")
_TAG_TIME_KEYS = ("t", "ts", "time", "timestamp")
_TAG_QUALITY_KEYS = ("q", "quality", "valid")
_COLUMN_NAME_KEYS = ("columns", "fields", "header", "headers", "labels")
_LABEL_OBJECT_KEYS = ("metric", "labels", "tags")


def extract_documents(message: object, now_unix_s: float | None) -> list[Document]:
    """Return the documents in the deserialized `message`. SenML's relative times count from `now_unix_s`."""
    if isinstance(message, dict):
        return [message]
    if not isinstance(message, list) or not message:
        return []
    if all(isinstance(item, list) and _are_objects(item) for item in message):
        return [*_inherit_sender(item) for item in message]
    if not _are_objects(message):
        return _convert_rows(message, {}) or [
            {f"c{column}": value for column, value in enumerate(message, 1)}
        ]
    if _is_senml(message):
        return _resolve_senml_records(message, now_unix_s)
    if any(is_device_name(key) for key in message[0] if isinstance(key, str)):
        return message  # Long format: the device and the name select each record's stream.
    if values_by_name := convert_name_value_pairs(message):
        return _convert_tags(message) or [values_by_name]
    return message


def extract_device_documents(message: Document) -> Iterator[Document]:
    """Yield the documents of a `message` whose top-level keys are device names."""
    for device, content in message.items():
        for document in content if isinstance(content, list) else [content]:
            if isinstance(document, dict):
                yield {**document, DEVICE_KEY: device}


def extract_batched_documents(document: Document) -> list[Document]:
    """Return the readings in the lists nested in `document`, each with the scalar fields around its list.

    If there are several lists, each is a separate series.
    """
    lists = list(_find_reading_lists(document, {}, (), depth=0))
    if len(lists) == 1:
        return lists[0][1]
    common_parts = set.intersection(*(set(path) for path, _ in lists)) if lists else set()
    return [
        reading | {SERIES_KEY: "/".join(part for part in path if part not in common_parts)}
        for path, readings in lists
        for reading in readings
    ]


def convert_name_value_pairs(items: list[Any]) -> Document | None:
    """Convert `items` such as [{"name": "rpm", "value": 9}] to {"rpm": 9}, or return None."""
    pairs = _read_tags(items)
    values_by_name = dict(pairs)
    return values_by_name if pairs and len(values_by_name) == len(pairs) else None


def convert_list_to_mapping(items: list[Any]) -> Document:
    """Key `items` by their own names if they have them, since their order may vary, and else by index."""
    if values_by_name := convert_name_value_pairs(items):
        return values_by_name
    if key := _find_name_key(items) or _find_series_key(items):
        items_by_name = {item[key]: item for item in items}
        if len(items_by_name) == len(items):
            return items_by_name
    return dict(enumerate(items))


def _are_objects(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) for item in items)


def _inherit_sender(records: list[Document]) -> list[Document]:
    """Return `records` with the first one's sender, which an export may omit from the others."""
    sender = {key: value for key, value in records[0].items() if is_sender_name(str(key))}
    return [sender | record for record in records] if sender else records


def _find_text_key(items: list[Document], keys: Iterable[str]) -> str | None:
    return next((key for key in keys if all(isinstance(item.get(key), str) for item in items)), None)


def _find_name_key(items: list[Any]) -> str | None:
    if not _are_objects(items):
        return None
    key = _find_text_key(items, _TAG_NAME_KEYS)
    if key != "id":
        return key
    # Beside a name, an id may number the readings.
    names = (each for each in map(str, items[0]) if each.endswith("Name") and not is_sender_name(each))
    return _find_text_key(items, names) or key


def _find_series_key(items: list[Any]) -> str | None:
    """Return the key that names the quantity in `items` such as [{"type": "rpm", "Value": 9}], or None."""
    keys = list(map(str, items[0])) if _are_objects(items) else []
    if not any(map(is_value_name, keys)):
        return None
    # The id of a timestamped element may number the readings.
    has_ids = all(isinstance(item.get("id"), int) for item in items) and not any(map(has_time_hint, keys))
    return "id" if has_ids else _find_text_key(items, filter(is_series_name, keys))


def _has_several_senders(items: list[Document]) -> bool:
    keys = [key for key in items[0] if is_sender_name(str(key))]
    return any(item.get(key) != items[0][key] for key in keys for item in items)


def _read_tags(items: list[Any]) -> list[tuple[str, Any]]:
    """Return the name and value of each of `items`, with None for a bad value, or [] if they are not tags."""
    name_key = _find_name_key(items)
    value_key = name_key and next(
        (key for key in _TAG_VALUE_KEYS if all(key in item for item in items)), None
    )
    if not value_key:
        return []
    return [
        (
            item[name_key],
            None
            if "questionable" in item and is_set_flag(item["questionable"])
            else apply_flags(item[value_key], [item[key] for key in _TAG_QUALITY_KEYS if key in item]),
        )
        for item in items
    ]


def _convert_tags(items: list[Document]) -> list[Document]:
    """Convert a list of tag updates, which have their own timestamps or repeat a name, or return []."""
    pairs = _read_tags(items)
    time_key = next((key for key in _TAG_TIME_KEYS if key in items[0]), None)
    is_unique = len(dict(pairs)) == len(pairs)
    if not pairs or (is_unique and (time_key is None or {"name", "value"} <= items[0].keys())):
        return []
    if _has_several_senders(items):
        return []  # Long format: the sender and the name select each record's stream.
    records = (
        {name: value} | ({TIME_KEY: item.get(time_key)} if time_key else {})
        for (name, value), item in zip(pairs, items, strict=True)
    )
    return [document | {UPDATE_KEY: "change"} for document in join_records(records)]


def is_timestamp(value: object) -> bool:
    return isinstance(value, str | int | float) and (is_likely_epoch(str(value)) or is_date(str(value)))


def is_time_series(items: list[Any]) -> bool:
    """Return whether `items` are many objects, with a strictly monotonic timestamp under any name."""
    if len(items) <= _MAX_METADATA_LIST_LENGTH or set(map(type, items)) != {dict}:
        return False
    for path in _find_timestamp_paths(items[0]):
        times = [str(get_nested_value(item, path)) for item in items[:MAX_LIST_LENGTH]]
        if sorted(set(times)) in (times, times[::-1]):
            return True
    return False


def _find_timestamp_paths(record: Document, prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        if is_timestamp(value) and not is_quantity_name(str(key)):
            yield f"{prefix}{key}"
        elif isinstance(value, dict) and not prefix:
            yield from _find_timestamp_paths(value, f"{key}.")


def _convert_rows(rows: list[Any], parent: Document) -> list[Document]:
    """Convert `rows` such as [[time, value], …], named by a list of columns in `parent`, or return []."""
    if not (rows and all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows)):
        return []
    if len(rows[0]) > _MAX_METADATA_LIST_LENGTH and all(map(is_timestamp, rows[0])):
        rows = list(map(list, zip(*rows, strict=True)))  # They are columns.
    width = len(rows[0])
    headers = (parent.get(key) for key in _COLUMN_NAME_KEYS)
    names = next(
        (list(map(str, each)) for each in headers if isinstance(each, list) and len(each) == width), None
    )
    time_index = next((index for index, cell in enumerate(rows[0]) if is_timestamp(cell)), None)
    if names is None and time_index is not None and width > 1:
        names = ["value"] if width == 2 else [f"c{number}" for number in range(1, width)]
        names.insert(time_index, TIME_KEY)
    if names is None:
        return []
    documents = [dict(zip(names, row, strict=True)) for row in rows]
    index = parent.get("index")  # The "split" layout of pandas.
    if isinstance(index, list) and len(index) == len(rows) and is_timestamp(index[0]):
        return [document | {TIME_KEY: time} for document, time in zip(documents, index, strict=True)]
    return documents


def _convert_columns(document: Document) -> list[Document]:
    """Convert parallel lists such as {"time": […], "temp": […]}, or return []."""
    lists = {str(key): items for key, items in document.items() if isinstance(items, list) and items}
    time_key = next(
        (key for key, items in lists.items() if has_time_hint(key) and is_timestamp(items[0])), None
    )
    if time_key is None:
        return []
    times = lists.pop(time_key)
    columns = {TIME_KEY: times} | {key: items for key, items in lists.items() if len(items) == len(times)}
    rows = zip(*columns.values(), strict=True) if len(columns) > 1 else ()
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _convert_time_keys(document: Document) -> list[Document]:
    """Convert an object whose keys are timestamps, or an object of such columns, or return []."""

    def has_time_keys(value: object) -> bool:
        return isinstance(value, dict) and len(value) > 1 and all(map(is_timestamp, value))

    if has_time_keys(document):
        return [
            (value if isinstance(value, dict) else {"value": value}) | {TIME_KEY: time}
            for time, value in document.items()
        ]
    readings: dict[object, Document] = {}
    for name, column in document.items():
        if has_time_keys(column) and not any(isinstance(value, dict | list) for value in column.values()):
            for time, value in column.items():
                readings.setdefault(time, {TIME_KEY: time})[name] = value
    return list(readings.values())


def _convert_list(key: object, items: list[Any], parent: Document, depth: int) -> list[Document]:
    """Return the readings in `items`, the value of `key` in `parent`, or [] if it is not a list of them."""
    if not _are_objects(items):
        return _convert_rows(items, parent)
    if key == "e" and _is_senml(items):  # SenML drafts and LwM2M put the base fields outside the list.
        return _resolve_senml_records([parent | items[0], *items[1:]], None)
    if tags := _convert_tags(items):
        return tags
    if values_by_name := convert_name_value_pairs(items):
        return [values_by_name] if len(items) > MAX_LIST_LENGTH else []
    has_time = any(
        isinstance(name, str) and (is_time_name(name) or (has_time_hint(name) and is_timestamp(value)))
        for name, value in items[0].items()
    )
    is_wrapped = key in _READING_LIST_KEYS or (depth == 0 and len(parent) <= _MAX_BATCH_WRAPPER_KEYS)
    is_readings = has_time and (is_wrapped or len(items) > _MAX_METADATA_LIST_LENGTH)
    return items if is_readings or len(items) > MAX_LIST_LENGTH or is_time_series(items) else []


def _find_reading_lists(
    document: Document, inherited: Document, path: tuple[str, ...], depth: int
) -> Iterator[tuple[tuple[str, ...], list[Document]]]:
    """Yield each list of readings in `document`, with the keys and labels that lead to it."""
    if depth > MAX_NESTING_DEPTH:
        return
    shared = inherited | {key: value for key, value in document.items() if not isinstance(value, list | dict)}
    for key in _LABEL_OBJECT_KEYS:
        if isinstance(labels := document.get(key), dict):
            shared |= {f"{key}.{name}": label for name, label in labels.items() if isinstance(label, str)}

    def add_shared_fields(readings: list[Document]) -> list[Document]:
        # Numbers and dates around an export describe the export, like its row count or its creation time.
        is_export = len(readings) > _MAX_METADATA_LIST_LENGTH
        fields = {
            key: value
            for key, value in shared.items()
            if not (is_export and (convert_to_float(value) is not None or is_time_name(str(key))))
            or is_device_name(str(key))
            or key == UTC_OFFSET_FIELD
        }
        return [fields | reading for reading in readings]

    if readings := _convert_columns(document) or _convert_time_keys(document):
        yield path, add_shared_fields(readings)
        return
    for key, child in document.items():
        if isinstance(child, dict):
            yield from _find_reading_lists(child, shared, (*path, str(key)), depth + 1)
        elif isinstance(child, list) and (readings := _convert_list(key, child, document, depth)):
            yield (*path, str(key)), add_shared_fields(readings)
        elif isinstance(child, list) and _are_objects(child):
            for index, item in enumerate(child):
                parts = _collect_labels(item) or [str(index)]
                yield from _find_reading_lists(item, shared, (*path, str(key), *parts), depth + 1)


def _collect_labels(item: Document) -> list[str]:
    """Return the text and the ids in `item` and in its nested objects, which distinguish it in its list."""
    fields = [
        *item.items(),
        *(pair for child in item.values() if isinstance(child, dict) for pair in child.items()),
    ]
    return [
        str(value)
        for key, value in fields
        if (isinstance(value, str) and not is_date(value))
        or (isinstance(value, int) and str(key).endswith("id"))
    ]


def _is_senml(records: list[Document]) -> bool:
    keys = {_SENML_LABELS.get(key, key) for record in records for key in record}
    return bool(keys & {"n", "bn"} and keys & {"v", "vb", "vs", "s"})


def _resolve_senml_records(records: list[Document], now_unix_s: float | None) -> list[Document]:
    """Resolve SenML `records` (RFC 8428) into one document per device and time.

    A base field applies until it is redefined. One name with several units gives several channels.
    """
    values: list[tuple[str, float | None, str, str, float]] = []
    units: dict[tuple[str, str], set[str]] = {}
    base: Document = {}
    for raw_record in records:
        record = {_SENML_LABELS.get(key, key): value for key, value in raw_record.items()}
        base |= {key: record[key] for key in ("bn", "bt", "bu", "bv", "bs") if key in record}
        device, channel = _resolve_senml_names(base.get("bn"), record.get("n"))
        unit = str(record.get("u", base.get("bu", "")))
        time_s = None
        if "bt" in base or "t" in record:
            time_s = (convert_to_float(base.get("bt", 0)) or 0) + (convert_to_float(record.get("t", 0)) or 0)
        for key, name in (("v", channel), ("vb", channel), ("s", f"{channel}_total")):
            value = convert_to_float(record.get(key))
            if value is not None and not math.isnan(value):
                value += convert_to_float(base.get(f"b{key}", 0)) or 0
                values.append((device, time_s, name, unit, value))
                units.setdefault((device, name), set()).add(unit)
    readings: dict[tuple[str, float | None], Document] = {}
    for device, time_s, name, unit, value in values:
        channel = f"{name} ({unit})" if unit and len(units[device, name]) > 1 else name
        readings.setdefault((device, time_s), {})[channel] = value
    return [
        {**channels, TIME_KEY: _resolve_senml_time(time_s, now_unix_s), DEVICE_KEY: device or None}
        for (device, time_s), channels in readings.items()
    ]


def _resolve_senml_names(base: object, name: object) -> tuple[str, str]:
    base = base if isinstance(base, str) else ""
    if name and isinstance(name, str):
        return base.rstrip(":/"), name
    # For a record without a name, the last segment of the base name is the channel.
    base = base.rstrip(":/")
    separator_index = max(base.rfind(":"), base.rfind("/"))
    return base[: max(separator_index, 0)], base[separator_index + 1 :] or "value"


def _resolve_senml_time(time_s: float | None, now_unix_s: float | None) -> float | None:
    if time_s is None or time_s >= _SENML_RELATIVE_BELOW_S:
        return time_s
    return None if now_unix_s is None else now_unix_s + time_s
