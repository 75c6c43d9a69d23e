"""Flattens documents into rows, column by column.

Documents are buffered until `drain_rows`. Those with the same keys are then transposed into columns, so the
role of each key is resolved once per group.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple
lazy import zlib

import msgspec
import numpy as np

from summaries.core.microclusters import Floats
from summaries.units import DAY_S
from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.conventions import (
    COMMON_ENVELOPE_KEYS,
    GENERIC_CONVENTION,
    Convention,
    Route,
    find_convention,
)
from transport.decoding.documents.loader import (
    DEVICE_KEY,
    RESERVED_KEYS,
    SERIES_KEY,
    TIME_KEY,
    TITLE_KEY,
    UPDATE_KEY,
    UTC_OFFSET_FIELD,
    VARIANT_KEY,
    DecodeError,
    Document,
    convert_to_document,
    convert_to_float,
    decode_float_list,
    get_nested_value,
)
from transport.decoding.fields.numbers import (
    MISSING_VALUE_WORDS,
    DecimalMarkDetector,
    get_unit,
    is_hexadecimal,
    parse_hexadecimal,
    parse_quantities,
)
from transport.decoding.fields.quality import OpcDaValue, ZeroQualityValue, record_zero_as_good
from transport.decoding.fields.roles import (
    TITLE_NAME,
    RoleResolver,
    has_time_hint,
    is_sender_id,
    is_text_name,
    is_time_name,
    normalize_name,
)
from transport.decoding.fields.timestamps import (
    COMPACT_DATE_FORMAT,
    TimestampParser,
    is_compact_date,
    is_date,
)
from transport.decoding.options import DecodeOptions
from transport.decoding.rows import AttributeRole, ParsedRows, UpdateKind, qualify_device_name
from transport.limits import (
    MAX_INPUT_NAME_CHARS,
    MAX_LIST_LENGTH,
    MAX_NESTING_DEPTH,
    MAX_READING_CHANNELS,
    MAX_TRACKED_CHANNELS,
)
lazy from transport.decoding.documents.lists import convert_list_to_mapping, extract_batched_documents

type _Column = Sequence[Any]
type _TypedColumn = tuple[Sequence[Any], set[type]]

_NUMERIC_TYPES = frozenset({float, int, bool, type(None), OpcDaValue, ZeroQualityValue})
_QUALITY_TYPES = frozenset({OpcDaValue, ZeroQualityValue})
_CONTAINER_TYPES = frozenset({dict, list})
_MAX_PLANNED_NAMES = 4096
_PLAN_OVERHEAD_NAMES = 8
_MAX_SERIES_CHARS = MAX_INPUT_NAME_CHARS // 2
_LOCAL_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d(?P<time>[T ][\d:.]+)?")
_FIXED_TIME_NAME = re.compile(r"(?i)boot|start|build|last|install|next|expir|reset")


class _DocumentGroup(msgspec.Struct, frozen=True):
    """Documents, with the route and the input position of each."""

    documents: _Column
    routes: Sequence[Route]
    positions: Sequence[float]

    def split_by_key(self, keys: Iterable[Hashable]) -> list[_DocumentGroup]:
        keys = list(keys)
        if keys.count(keys[0]) == len(keys):
            return [self]
        rows_by_key = defaultdict(list)
        for row, key in enumerate(keys):
            rows_by_key[key].append(row)
        return list(map(self._select_rows, rows_by_key.values()))

    def _select_rows(self, rows: list[int]) -> _DocumentGroup:
        documents, routes = [self.documents[row] for row in rows], [self.routes[row] for row in rows]
        return _DocumentGroup(documents, routes, [self.positions[row] for row in rows])

    def expand_documents(self, replacements: list[list[Document]]) -> _DocumentGroup:
        """Replace each document by its list in `replacements`, with fractional positions for order."""
        documents = [*documents for documents in replacements]
        routes = [
            *[route] * len(expansion) for route, expansion in zip(self.routes, replacements, strict=True)
        ]
        positions = [
            position + index / len(expansion)
            for position, expansion in zip(self.positions, replacements, strict=True)
            for index in range(len(expansion))
        ]
        return _DocumentGroup(documents, routes, positions)


class _ColumnPlan(msgspec.Struct, frozen=True):
    """The column names for each role, cached per convention and set of keys."""

    channels: tuple[str, ...]
    times: list[str]
    device: str | None
    qualifiers: list[str]
    label: str | None
    attributes: list[tuple[AttributeRole, str]]
    other_names: list[str]
    """The fields that have no role, or are channels. They may be an unnamed time."""
    key_names: list[str]
    """Those of `other_names` that may be a series key."""


class _PendingTimestamps(NamedTuple):
    """Timestamp strings whose parsing is deferred until all groups are flattened."""

    cells: Sequence[str]
    positions: Sequence[float]
    times: Floats
    """The output array, which `_parse_pending_timestamps` fills."""


class _SchemaMismatchError(Exception):
    """Documents with the same top-level keys have different nested keys, which `shapes` lists."""

    def __init__(self, shapes: list[Hashable]) -> None:
        self.shapes = shapes


class DocumentFlattener:
    """Converts buffered documents to `ParsedRows`. `is_log` is true for a byte stream or a file."""

    def __init__(
        self, options: DecodeOptions, roles: RoleResolver, diagnostics: DecodeDiagnostics, *, is_log: bool
    ) -> None:
        self._options = options
        self._roles = roles
        self._diagnostics = diagnostics
        self._is_log = is_log
        self._timestamp_parser = TimestampParser(options, diagnostics)
        self._decimal_detector = DecimalMarkDetector(options.decimal, diagnostics)
        self._plans: dict[tuple[Convention, tuple[str, ...]], _ColumnPlan] = {}
        self._planned_name_count = 0
        self._is_opc_da = False
        self._pending_timestamps: list[_PendingTimestamps] = []
        self._long_list_names: list[str] = []
        """The lists that the last flattening left out."""
        self._full_names_by_short_name: dict[str, str] = {}
        self.pending: list[tuple[Document, Route, int]] = []
        """The input buffer. Callers append (document, route, input position)."""
        self._tables: list[ParsedRows] = []

    def try_add_columns(self, columns: dict[str, list[str]], position: int) -> bool:
        """Add the documents from `position` on that `columns` hold, unless their keys have a convention."""
        if find_convention(tuple(columns)) is not GENERIC_CONVENTION or columns.keys() & COMMON_ENVELOPE_KEYS:
            return False
        self._convert_pending()
        row_count = len(next(iter(columns.values())))
        group = _DocumentGroup((), [Route()] * row_count, range(position, position + row_count))
        typed_columns: dict[str, _TypedColumn] = {name: (cells, {str}) for name, cells in columns.items()}
        self._tables.append(self._build_rows(group, GENERIC_CONVENTION, typed_columns))
        return True

    def drain_rows(self) -> list[ParsedRows]:
        """Return the rows of the columns and the `pending` documents, and clear the buffer."""
        self._convert_pending()
        self._parse_pending_timestamps()
        tables, self._tables = self._tables, []
        return tables

    def _convert_pending(self) -> None:
        if not self.pending:
            return
        # Unlike zip(*pending), this creates no iterator per document for the garbage collector to trace.
        group = _DocumentGroup(*(list(map(itemgetter(index), self.pending)) for index in range(3)))
        self.pending.clear()
        routes = group.routes
        if routes[0] is routes[-1] and routes.count(routes[0]) == len(routes):
            route_groups = [group]
        else:
            route_groups = group.split_by_key(map(attrgetter("convention", "channel", "is_scalar"), routes))
        self._tables += [*self._convert_group(route_group) for route_group in route_groups]

    def _parse_pending_timestamps(self) -> None:
        """Parse all timestamps in input order, since one date may determine the date order of later ones."""
        pending, self._pending_timestamps = self._pending_timestamps, []
        if len(pending) == 1:
            pending[0].times[:] = self._timestamp_parser.parse_timestamps(pending[0].cells)
        elif pending:
            cells = [*part.cells for part in pending]
            sort_order = np.argsort([*part.positions for part in pending], kind="stable")
            times = np.empty(len(cells))
            times[sort_order] = self._timestamp_parser.parse_timestamps(
                [cells[index] for index in sort_order.tolist()]
            )
            for part in pending:
                part.times[:], times = times[: len(part.cells)], times[len(part.cells) :]

    def _convert_group(self, group: _DocumentGroup, *, allow_batch: bool = True) -> Iterator[ParsedRows]:
        for subgroup in group.split_by_key(map(tuple, group.documents)):
            keys = tuple(subgroup.documents[0])
            convention = subgroup.routes[0].convention
            if convention is GENERIC_CONVENTION:
                convention = find_convention(keys)
            if convention.skip_reason:
                self._diagnostics.record_skip(convention.skip_reason, len(subgroup.documents))
            elif convention.envelope or any(
                convert_to_document(subgroup.documents[0].get(key)) is not None
                for key in COMMON_ENVELOPE_KEYS
            ):
                yield from self._convert_envelopes(subgroup, convention)
            else:
                yield from self._convert_uniform_group(subgroup, convention, allow_batch=allow_batch)

    def _convert_envelopes(self, group: _DocumentGroup, convention: Convention) -> Iterator[ParsedRows]:
        outer_keys = [key for key in group.documents[0] if isinstance(key, str)]
        time_keys = [*convention.time, *self._roles.find_time_columns(outer_keys), TIME_KEY]
        unwrapped = group.expand_documents(
            [self._unwrap_envelope(document, convention, time_keys) for document in group.documents]
        )
        if unwrapped.documents:
            for subgroup in unwrapped.split_by_key(map(tuple, unwrapped.documents)):
                yield from self._convert_uniform_group(subgroup, convention, allow_batch=False)

    def _unwrap_envelope(
        self, document: Document, convention: Convention, time_keys: list[str]
    ) -> list[Document]:
        """Return the envelope's content with the time and device of `document`, or [] if it is missing."""
        envelopes = (
            convert_to_document(get_nested_value(document, path))
            for path in convention.envelope or COMMON_ENVELOPE_KEYS
        )
        content = next((envelope for envelope in envelopes if envelope is not None), None)
        if content is None:
            if convention.envelope:
                self._diagnostics.record_skip(f"{convention.name} message with no {convention.envelope[0]}")
            return [] if convention.envelope else [document]
        outer_fields = next(({TIME_KEY: document[key]} for key in time_keys if key in document), {})
        if convention.device:
            outer_fields[DEVICE_KEY] = get_nested_value(document, convention.device[0])
        else:
            tags = document.get("tags")
            fields = document | tags if isinstance(tags, dict) else document
            key = self._roles.find_device_column(key for key in fields if isinstance(key, str))
            outer_fields[DEVICE_KEY] = fields.get(DEVICE_KEY) or fields.get(key)
            if isinstance(tags, dict) and self._roles.splits_series:
                # A device with no other tag has one measurement as a rule. A host has many.
                is_single = key not in (None, "host") and tags.keys() == {key} and "value" not in content
                series = self._build_series_name(document, tags, key)
                outer_fields[VARIANT_KEY if is_single else SERIES_KEY] = series
        return [content | outer_fields]

    def _build_series_name(self, document: Document, tags: Document, device_key: str | None) -> str:
        """Join the measurement and the tags of an InfluxDB point, which together identify its series."""
        measurement = _convert_to_text(document.get("name", document.get("measurement")))
        parts = [measurement] if measurement and not self._roles.is_ignored("measurement") else []
        parts += sorted(
            f"{key}={value}"
            for key, value in tags.items()
            if key != device_key and not self._roles.is_ignored(str(key))
        )
        name = "/".join(parts)
        if len(name) > _MAX_SERIES_CHARS:
            return f"{name[:_MAX_SERIES_CHARS]}~{zlib.crc32(name.encode(errors='replace')):08x}"
        return name

    def _convert_uniform_group(
        self, group: _DocumentGroup, convention: Convention, *, allow_batch: bool
    ) -> Iterator[ParsedRows]:
        prefix = group.routes[0].channel
        columns: dict[str, _TypedColumn] = {}
        self._long_list_names = []
        try:
            has_lists = self._flatten_documents(
                group.documents, f"{prefix}." if prefix else "", columns, depth=1
            )
        except _SchemaMismatchError as mismatch:
            for subgroup in group.split_by_key(mismatch.shapes):
                yield from self._convert_uniform_group(subgroup, convention, allow_batch=allow_batch)
            return
        except DecodeError as error:
            if not (allow_batch and extract_batched_documents(group.documents[0])):
                self._diagnostics.record_skip(str(error), len(group.documents))
                return
            has_lists = True
        if has_lists and allow_batch and extract_batched_documents(group.documents[0]):
            inner = group.expand_documents(
                [extract_batched_documents(document) or [document] for document in group.documents]
            )
            yield from self._convert_group(inner, allow_batch=False)
        else:
            yield self._build_rows(group, convention, columns)

    def _flatten_documents(
        self, documents: _Column, prefix: str, columns: dict[str, _TypedColumn], depth: int
    ) -> bool:
        """Add the leaves of same-keyed `documents` to `columns`, and return whether any has a list."""
        if depth > MAX_NESTING_DEPTH:
            raise DecodeError("nested too deeply")
        if len(columns) + len(documents[0]) > MAX_READING_CHANNELS:
            raise DecodeError("too many channels")
        has_lists = False
        cells = list(chain.from_iterable(map(dict.values, documents)))
        for index, key in enumerate(documents[0]):
            column = cells[index :: len(documents[0])]
            name = key if key in RESERVED_KEYS else f"{prefix}{key}"
            types = set(map(type, column))
            if types.isdisjoint(_CONTAINER_TYPES):
                columns[name] = column, types
                continue
            inner: _Column = column
            if list in types:
                has_lists = True
                inner = [
                    self._convert_list_to_mapping(name, value) if isinstance(value, list) else value
                    for value in column
                ]
            shapes: list[Hashable] = [tuple(value) if isinstance(value, dict) else None for value in inner]
            if shapes.count(shapes[0]) < len(shapes):
                raise _SchemaMismatchError(shapes)
            has_lists |= self._flatten_documents(inner, f"{name}.", columns, depth + 1)
        return has_lists

    def _convert_list_to_mapping(self, name: str, items: list[Any]) -> Document:
        if len(items) > MAX_LIST_LENGTH:
            self._long_list_names.append(name)
            return {}
        return convert_list_to_mapping(items)

    def _build_rows(
        self, group: _DocumentGroup, convention: Convention, columns: dict[str, _TypedColumn]
    ) -> ParsedRows:
        for name in self._long_list_names:
            self._diagnostics.record_inference(
                name, "not a channel", f"it is a list of over {MAX_LIST_LENGTH} values"
            )
        plan = self._get_plan(convention, tuple(columns))
        values = np.empty((len(group.routes), len(plan.channels)))
        units: list[tuple[int, int, str]] = []
        for index, name in enumerate(plan.channels):
            values[:, index], column_units = self._convert_column(name, *columns[name])
            units += [(row, index, unit) for row, unit in column_units]
        if not _QUALITY_TYPES.isdisjoint(chain.from_iterable(map(itemgetter(1), columns.values()))):
            self._apply_zero_quality(values, [columns[name] for name in plan.channels])
        devices = self._resolve_devices(group, convention, plan, columns)
        for name in plan.qualifiers:
            parts = self._extract_qualifiers(name, columns[name][0])
            if name != SERIES_KEY and any(parts):
                self._roles.record_qualifier(name)
            devices = list(map(qualify_device_name, devices, parts, strict=True))
        time_names = plan.times or self._find_unnamed_time(plan, columns)
        return ParsedRows(
            plan.channels,
            values,
            devices,
            np.fromiter(group.positions, float, len(values)),
            self._convert_times(time_names, columns, group.positions) if time_names else None,
            [_convert_to_text(value) or "" for value in columns[plan.label][0]] if plan.label else None,
            _get_update_kind(group, convention, columns),
            self._select_attributes(plan, columns),
            units,
        )

    def _apply_zero_quality(self, values: Floats, columns: list[_TypedColumn]) -> None:
        """Mask the `values` with the quality code 0, if the source has sent the good code of OPC DA."""
        self._is_opc_da |= any(OpcDaValue in types for _, types in columns)
        for index, (cells, types) in enumerate(columns):
            if ZeroQualityValue in types and self._is_opc_da:
                is_bad = [isinstance(cell, ZeroQualityValue) for cell in cells]
                values[is_bad, index] = np.nan
                self._diagnostics.record_skip("value flagged as bad", sum(is_bad))
            elif ZeroQualityValue in types:
                record_zero_as_good("quality", self._diagnostics)

    def _find_unnamed_time(self, plan: _ColumnPlan, columns: dict[str, _TypedColumn]) -> list[str]:
        """Return the first field of a log that holds dates which vary or have a name such as "sampleTime"."""
        if not self._is_log or self._options.time_column:
            return []
        for name in plan.other_names:
            first, last = columns[name][0][0], columns[name][0][-1]
            if (
                isinstance(first, str)
                and (first != last or has_time_hint(name))
                and is_date(first)
                and not _FIXED_TIME_NAME.search(name)
            ):
                return [name]
        return []

    def _select_attributes(
        self, plan: _ColumnPlan, columns: dict[str, _TypedColumn]
    ) -> dict[tuple[AttributeRole, str], _Column]:
        attributes: dict[tuple[AttributeRole, str], _Column] = {
            (role, name): self._extract_qualifiers(name, columns[name][0])
            if role == "variant"
            else columns[name][0]
            for role, name in plan.attributes
        }
        if TITLE_KEY in columns and self._roles.is_key_candidate(TITLE_NAME, is_text=True):
            attributes["key", TITLE_NAME] = columns[TITLE_KEY][0]
        for name in plan.key_names:
            first = columns[name][0][0]
            is_text = isinstance(first, str) and convert_to_float(first) is None and not is_date(first)
            if self._roles.is_key_candidate(name, is_text=is_text):
                attributes["key", name] = columns[name][0]
        return attributes

    def _get_plan(self, convention: Convention, names: tuple[str, ...]) -> _ColumnPlan:
        plan = self._plans.get((convention, names))
        if plan is None:
            if self._planned_name_count > _MAX_PLANNED_NAMES:
                self._plans.clear()
                self._planned_name_count = 0
            self._planned_name_count += len(names) + _PLAN_OVERHEAD_NAMES
            plan = self._plans[convention, names] = self._build_plan(convention, names)
        return plan

    def _build_plan(self, convention: Convention, names: tuple[str, ...]) -> _ColumnPlan:
        payload_names = [name for name in names if name not in RESERVED_KEYS]
        times, device = (
            _select_time_fields(self._roles.find_time_columns(payload_names)),
            self._roles.find_device_column(payload_names),
        )
        # Precedence: the options, then the convention, then the name heuristics.
        if not (times and self._options.time_column):
            times = [name for name in (TIME_KEY, *convention.time) if name in names][:1] or times
        if DEVICE_KEY in names and not (device and self._options.device_column):
            device = DEVICE_KEY
        if not times and not self._options.time_column:
            times = [
                name
                for name in payload_names
                if is_time_name(name.partition(".")[2]) and _is_in_metadata_object(name)
            ][:1]
        label = self._roles.find_label_column(payload_names)
        reserved_names = {*times, device, label, *convention.device}
        is_generic = convention is GENERIC_CONVENTION
        attributes = self._roles.find_attribute_columns(payload_names) if is_generic else []
        attributes = [(role, name) for role, name in attributes if name not in reserved_names]
        reserved_names.update(name for role, name in attributes if role == "code")
        channels = self._roles.select_channels(
            [name for name in payload_names if name not in reserved_names], convention.metadata_pattern
        )
        keys = self._roles.find_qualifier_columns(payload_names, is_log=True) if is_generic else []
        if is_generic and not keys:
            keys = self._roles.find_sender_labels([name for name in payload_names if name != label])
        keys = [name for name in keys if name != device]
        channels = [name for name in channels if not (name in keys and is_sender_id(name))]
        reserved_names.update(keys, (name for _, name in attributes))
        if self._roles.splits_series:
            keys = [name for name in (SERIES_KEY, VARIANT_KEY) if name in names] or keys
        # A key that a topic or a single payload usually holds constant names the stream only if it varies.
        certain_keys = {SERIES_KEY, *self._roles.find_qualifier_columns(payload_names, is_log=self._is_log)}
        qualifiers = [name for name in keys if name in certain_keys and not self._roles.is_single_payload]
        attributes = [("variant", name) for name in keys if name not in qualifiers] + attributes
        other_names = [name for name in payload_names if name not in reserved_names]
        key_names = [
            name for name in other_names if is_generic and self._roles.is_key_candidate(name, is_text=True)
        ]
        return _ColumnPlan(
            tuple(channels), times, device, qualifiers, label, attributes, other_names, key_names
        )

    def _extract_qualifiers(self, name: str, column: _Column) -> list[str | None]:
        accepts_numbers = name in RESERVED_KEYS or is_sender_id(name)
        parts = {
            cell: _convert_to_text(cell) if accepts_numbers or convert_to_float(cell) is None else None
            for cell in set(column)
        }
        return list(map(parts.__getitem__, column))

    def _convert_column(
        self, name: str, column: _Column, types: set[type]
    ) -> tuple[Floats, list[tuple[int, str]]]:
        """Return the values of `column`, and the (row, unit) of each that has a unit."""
        if types <= _NUMERIC_TYPES:
            with suppress(OverflowError):
                return np.fromiter(column, float, len(column)), []
        decimal_mark, is_declared_hexadecimal = (
            self._options.decimal,
            self._roles.is_declared_hexadecimal(name),
        )
        if types == {str} and decimal_mark != "comma" and not is_declared_hexadecimal:
            characters = "".join(column)
            if not any(character in characters for character in "_eE"):
                with suppress(ValueError):
                    return _convert_numerals(column), []
        if (
            types == {str}
            and not is_declared_hexadecimal
            and (quantities := parse_quantities(column, decimal_mark))
        ):
            return quantities[0], list(enumerate([quantities[1]] * len(column)))
        cells = set(column)
        texts = [cell for cell in cells if isinstance(cell, str)]
        values_by_text = {
            text: parse_hexadecimal(text) if is_declared_hexadecimal else convert_to_float(text, decimal_mark)
            for text in texts
            if not (text.count(",") > 1 and is_text_name(name))
        }
        values_by_cell = {
            cell: values_by_text.get(cell) if isinstance(cell, str) else convert_to_float(cell)
            for cell in cells
        }
        if len(cells) == 1:
            values = np.full(len(column), values_by_cell[column[0]], float)
        else:
            values = np.array(list(map(values_by_cell.__getitem__, column)), float)
        if is_declared_hexadecimal:
            return values, []
        if None in values_by_cell.values():
            self._diagnostics.record_inference(name, "text left out", "it is no number or two-state word")
            self._record_ambiguous_numbers(name, values_by_text)
            # One cell such as "51B" may be line noise, but zero padding or a second cell is evidence.
            hexadecimal_texts = [text for text in texts if is_hexadecimal(text)]
            if len(hexadecimal_texts) > 1 or any(text[0] == "0" for text in hexadecimal_texts):
                self._roles.record_hexadecimal_column(name)
        units = {
            text: unit
            for text, value in values_by_text.items()
            if value is not None and (unit := get_unit(text))
        }
        rows = [(row, units[value]) for row, value in enumerate(column) if value in units] if units else []
        return values, rows

    def _record_ambiguous_numbers(self, name: str, values_by_text: dict[str, float | None]) -> None:
        """Record the ambiguity of a text such as "1,234", and then any evidence in the rest of its column."""
        unread_texts = [text for text, value in values_by_text.items() if value is None]
        ambiguous_texts = [text for text in unread_texts if convert_to_float(text, "point") is not None]
        if ambiguous_texts and not is_text_name(name):
            self._decimal_detector.observe_row([min(ambiguous_texts), *sorted(values_by_text)], ",")

    def _convert_times(
        self, names: list[str], columns: dict[str, _TypedColumn], positions: Sequence[float]
    ) -> Floats:
        column, types = columns[names[0]]
        is_compact = len(names) == 1 and is_compact_date(names[0], _convert_to_text(column[0]) or "")
        if len(names) == 1 and types <= _NUMERIC_TYPES and not is_compact:
            return self._timestamp_parser.convert_epochs(self._convert_column(TIME_KEY, column, types)[0])
        if len(names) > 1 or types != {str}:
            cells = zip(*(columns[name][0] for name in names), strict=True)
            column = [" ".join(filter(None, map(_convert_to_text, cell))) for cell in cells]
        if is_compact:
            column = list(map(COMPACT_DATE_FORMAT.format, column))
        elif UTC_OFFSET_FIELD in columns and not names[0].lower().endswith("utc"):
            column = list(map(_append_utc_offset, column, columns[UTC_OFFSET_FIELD][0], strict=True))
        elif names[0].lower().endswith("utc") and is_date(f"{column[0]} +00:00"):
            column = [f"{cell} +00:00" for cell in column]
        self._pending_timestamps.append(_PendingTimestamps(column, positions, np.empty(len(column))))
        return self._pending_timestamps[-1].times

    def _resolve_devices(
        self,
        group: _DocumentGroup,
        convention: Convention,
        plan: _ColumnPlan,
        columns: dict[str, _TypedColumn],
    ) -> Sequence[str | None]:
        default_device = self._options.device
        if default_device and not self._is_log:
            topic_devices: list[str | None] = [default_device] * len(group.routes)
        else:
            topic_devices = [route.device or default_device for route in group.routes]
        is_named_by_topic = group.routes[0].convention is not GENERIC_CONVENTION and group.routes[0].device
        if is_named_by_topic and not self._options.device_column:
            return topic_devices
        if convention.device and not convention.envelope and not self._options.device_column:
            payload_devices = [self._build_device_name(document, convention) for document in group.documents]
        elif plan.device:
            column, types = columns[plan.device]
            if types == {str} and MISSING_VALUE_WORDS.isdisjoint(map(str.lower, set(column))):
                return column
            payload_devices = list(map(_convert_to_text, column))
        else:
            return topic_devices
        return [name or fallback for name, fallback in zip(payload_devices, topic_devices, strict=True)]

    def _build_device_name(self, document: Document, convention: Convention) -> str | None:
        parts = {
            field: text for field in convention.device if (text := _convert_to_text(document.get(field)))
        }
        name = "/".join(parts.values())
        if (
            not self._is_log
            or len(parts) < len(convention.device)
            or len(self._full_names_by_short_name) >= MAX_TRACKED_CHANNELS
        ):
            return name
        short_name = "/".join(text for field, text in parts.items() if field != convention.minor_device_field)
        return short_name if self._full_names_by_short_name.setdefault(short_name, name) == name else name


def _convert_numerals(cells: Sequence[str]) -> Floats:
    """Return `float` of each of `cells`, or raise ValueError. The JSON parser is faster, and stricter."""
    text = ",".join(cells)
    with suppress(ValueError):
        if text.count(",") == len(cells) - 1:
            return np.fromiter(decode_float_list(f"[{text}]"), float, len(cells))
    return np.fromiter(map(float, cells), float, len(cells))


def _append_utc_offset(time: str, offset_s: object) -> str:
    match = _LOCAL_ISO_TIME.fullmatch(time)
    if not match or not isinstance(offset_s, int) or abs(offset_s) >= DAY_S:
        return time
    hours, minutes = divmod(abs(offset_s) // 60, 60)
    return f"{time}{'' if match['time'] else 'T00:00'}{'-' if offset_s < 0 else '+'}{hours:02}:{minutes:02}"


def _get_update_kind(
    group: _DocumentGroup, convention: Convention, columns: dict[str, _TypedColumn]
) -> UpdateKind:
    if UPDATE_KEY in columns:
        return "change" if columns[UPDATE_KEY][0][0] == "change" else "partial"
    return "partial" if convention.is_partial or group.routes[0].is_scalar else "complete"


def _select_time_fields(times: list[str]) -> list[str]:
    """Select from `times` one field with the full timestamp, or a date field and a time field."""
    names_by_normalized = {normalize_name(name): name for name in times}
    if names_by_normalized.keys() == {"date", "time"}:
        return [names_by_normalized["date"], names_by_normalized["time"]]
    return [names_by_normalized[word] for word in ("ts", "timestamp", "time") if word in names_by_normalized][
        :1
    ] or times[:1]


def _is_in_metadata_object(name: str) -> bool:
    return name.partition(".")[0].lower() in ("meta", "metadata", "header", "data", "payload")


def _convert_to_text(value: object) -> str | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value) if isinstance(value, str | int | float) else ""
    return None if text.lower() in MISSING_VALUE_WORDS else text
