"""Decodes Sparkplug B payloads, and keeps the aliases and data types that birth certificates define.

It needs the `sparkplug` extra. The schema is the subset of Eclipse Tahu's that carries numeric metrics.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import (
    TIME_KEY,
    UPDATE_KEY,
    DecodeError,
    Document,
    join_records,
)
from transport.limits import MAX_HELD_DEVICES, MAX_INPUT_NAME_CHARS, MAX_TRACKED_CHANNELS

# The field number and type of each field, by message. A list marks a repeated field.
_SCHEMA: frozendict[str, dict[str, tuple[int, str | list[str]]]] = frozendict(
    Payload={"timestamp": (1, "uint64"), "metrics": (2, ["Metric"]), "seq": (3, "uint64")},
    Metric={
        "name": (1, "bytes"),
        "alias": (2, "uint64"),
        "timestamp": (3, "uint64"),
        "datatype": (4, "uint32"),
        "is_historical": (5, "bool"),
        "is_null": (7, "bool"),
        "properties": (9, "PropertySet"),
        "int_value": (10, "uint32"),
        "long_value": (11, "uint64"),
        "float_value": (12, "float"),
        "double_value": (13, "double"),
        "boolean_value": (14, "bool"),
        "template_value": (18, "Template"),
    },
    Template={"metrics": (2, ["Metric"]), "is_definition": (5, "bool")},
    PropertySet={"keys": (1, ["bytes"]), "values": (2, ["PropertyValue"])},
    PropertyValue={"int_value": (3, "uint32"), "string_value": (8, "bytes")},
)
_SIGNED_INTEGER_BITS = frozendict({1: 8, 2: 16, 3: 32, 4: 64})
_MAX_NUMERIC_DATATYPE = 11
_VALUE_FIELDS = ("int_value", "long_value", "float_value", "double_value", "boolean_value")
_METADATA_PREFIXES = (
    "bdSeq",
    "Node Control/",
    "Device Control/",
    "Properties/",
    "Node Info/",
    "Device Info/",
)
_GOOD_QUALITY = 192
_SEQUENCE_MODULUS = 256


def _build_payload_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="sparkplug_b.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        descriptor = file.message_type.add(name=message_name)
        for name, (number, field_type) in fields.items():
            is_repeated = isinstance(field_type, list)
            type_name = field_type if isinstance(field_type, str) else field_type[0]
            attributes: dict[str, Any] = (
                {"type": "TYPE_MESSAGE", "type_name": f".{type_name}"}
                if type_name in _SCHEMA
                else {"type": f"TYPE_{type_name.upper()}"}
            )
            label = "LABEL_REPEATED" if is_repeated else "LABEL_OPTIONAL"
            descriptor.field.add(name=name, number=number, label=label, **attributes)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


_Payload = _build_payload_class()


class _Definition(NamedTuple):
    name: str
    datatype: int


class _EdgeNode(msgspec.Struct):
    """The state of one session of an edge node, which an NBIRTH starts."""

    birth_sequence: int | None = None
    next_sequence: int | None = None
    definitions: dict[str, dict[int | str, _Definition]] = {}
    """By stream, then by alias and by name."""


class SparkplugDecoder:
    """Decodes the messages of one source. `is_live` excludes historical metrics, which are not current."""

    def __init__(self, diagnostics: DecodeDiagnostics, *, is_live: bool) -> None:
        self._diagnostics = diagnostics
        self._is_live = is_live
        self._nodes: dict[str, _EdgeNode] = {}
        self._definition_count = 0

    def decode_message(self, topic: str, data: bytes) -> tuple[str, list[Document] | None]:
        """Return the stream name GROUP/NODE[/DEVICE] and its documents, or None in their place for a death.

        Raises:
            DecodeError: `data` is not a Sparkplug B payload, or is the death of an earlier session.
        """
        group, message_type, node_id, *device_id = topic.partition("spBv1.0/")[2].split("/")
        node_name = f"{group}/{node_id}"
        stream = "/".join([node_name, *device_id])
        try:
            payload = _Payload.FromString(data)
        except message.DecodeError as error:
            raise DecodeError("invalid Sparkplug payload") from error
        birth_sequence = next(
            (metric.long_value or metric.int_value for metric in payload.metrics if metric.name == b"bdSeq"),
            None,
        )
        node = self._nodes.get(node_name) or _EdgeNode()
        if message_type == "NDEATH":
            # A broker can publish the will of an old connection after the node has reconnected.
            if None not in (birth_sequence, node.birth_sequence) and birth_sequence != node.birth_sequence:
                raise DecodeError("Sparkplug death of an earlier session")
            return stream, None
        if message_type == "NBIRTH":
            self._definition_count -= sum(map(len, node.definitions.values()))
            node = _EdgeNode(birth_sequence)
        if node_name in self._nodes or len(self._nodes) < MAX_HELD_DEVICES:
            self._nodes[node_name] = node
        self._count_lost_messages(node, payload)
        if message_type == "DDEATH":
            return stream, None
        if is_birth := message_type.endswith("BIRTH"):
            self._definition_count -= len(node.definitions.pop(stream, ()))
        definitions = node.definitions.get(stream, {})
        can_define = is_birth and node_name in self._nodes
        records = self._read_metrics(payload.metrics, definitions, "", payload.timestamp, can_define)
        documents = [document | {UPDATE_KEY: "change"} for document in join_records(records)]
        if definitions:
            node.definitions[stream] = definitions
        return stream, documents

    def _count_lost_messages(self, node: _EdgeNode, payload: Any) -> None:
        if payload.HasField("seq"):
            # The numbers are per node, so a subscription to some of its devices has gaps too.
            if node.next_sequence not in (None, payload.seq):
                self._diagnostics.record_inference(
                    "seq", "has gaps", "Sparkplug messages were lost, or the topic filter excludes some"
                )
            node.next_sequence = (payload.seq + 1) % _SEQUENCE_MODULUS

    def _read_metrics(
        self,
        metrics: Any,
        definitions: dict[int | str, _Definition],
        prefix: str,
        time_ms: int,
        is_birth: bool,
    ) -> Iterator[Document]:
        for metric in metrics:
            name = prefix + metric.name.decode(errors="replace") if metric.name else ""
            keys = [*([metric.alias] if metric.HasField("alias") else []), *filter(None, [name])]
            if is_birth and name:
                self._add_definition(definitions, keys, _Definition(name, metric.datatype))
            definition = definitions.get(name or (keys[0] if keys else "")) or _Definition(name, 0)
            name, datatype = definition.name, metric.datatype or definition.datatype
            if not name:
                self._diagnostics.record_skip("Sparkplug alias with no birth")
                reason = "its name is only in the birth certificate; request a rebirth or restart the node"
                self._diagnostics.record_inference("Sparkplug alias", "not read", reason)
            elif metric.is_historical and self._is_live:
                self._diagnostics.record_skip("historical Sparkplug metric")
            elif metric.HasField("template_value"):
                if not metric.template_value.is_definition:
                    members, member_time_ms = metric.template_value.metrics, metric.timestamp or time_ms
                    yield from self._read_metrics(members, definitions, f"{name}/", member_time_ms, is_birth)
            elif datatype <= _MAX_NUMERIC_DATATYPE and not name.startswith(_METADATA_PREFIXES):
                yield {
                    name: self._read_value(metric, name, datatype),
                    TIME_KEY: metric.timestamp or time_ms or None,
                }

    def _add_definition(
        self, definitions: dict[int | str, _Definition], keys: list[int | str], definition: _Definition
    ) -> None:
        # A metric has up to two keys: its alias and its name.
        if self._definition_count >= 2 * MAX_TRACKED_CHANNELS or len(definition.name) > MAX_INPUT_NAME_CHARS:
            self._diagnostics.record_skip("Sparkplug metric over a limit")
            return
        for key in keys:
            self._definition_count += key not in definitions
            definitions[key] = definition

    def _read_value(self, metric: Any, name: str, datatype: int) -> float | None:
        properties = {}
        if metric.HasField("properties"):
            properties = dict(zip(metric.properties.keys, metric.properties.values, strict=False))
        if (unit := properties.get(b"engUnit")) and unit.string_value:
            self._diagnostics.record_unit(name, unit.string_value.decode(errors="replace"))
        quality = properties.get(b"Quality")
        if quality and quality.HasField("int_value") and quality.int_value != _GOOD_QUALITY:
            self._diagnostics.record_skip("value flagged as bad")
            return None
        field = next(filter(metric.HasField, _VALUE_FIELDS), None)
        if field is None or metric.is_null:
            return None
        value = getattr(metric, field)
        if field == "float_value":
            return float(str(np.float32(value)))  # The shortest decimal: 0.1, not 0.10000000149.
        if field in ("int_value", "long_value") and (bits := _SIGNED_INTEGER_BITS.get(datatype)):
            # Encoders sign-extend to the width of the type or of the field.
            return float((value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
        if not datatype and isinstance(value, int) and value >> (31 if field == "int_value" else 63):
            self._diagnostics.record_skip("Sparkplug integer of unknown sign")
            return None
        return float(value)
