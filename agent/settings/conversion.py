"""Converts TOML values to typed settings, with one-line error messages, and formats values as TOML.

>>> print(format_toml_value(["°C", 85]))
["°C", 85]
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
lazy import difflib

import msgspec

from transport.errors import UserError

type Duration = str | float
type Size = str | int


def convert_table[T](
    table: Mapping[str, Any], struct_type: type[T], location: str, link_keys: Collection[str] = ()
) -> T:
    """Validate `table` and convert it to `struct_type`.

    Args:
        table: Values from a TOML table or a URL's query.
        struct_type: The struct to build.
        location: The origin of `table`, for the error message.
        link_keys: Keys that are valid only in a URL's query, for the hint about an unknown key.

    Raises:
        UserError: A key is unknown, or a value is invalid.
    """
    try:
        # Not strict, since every option in a URL is text.
        return msgspec.convert(table, struct_type, strict=False)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        key = path.strip(".`")
        explanation = _format_error(message, struct_type, key, link_keys)
        raise UserError(f"In {location}{f', at {key}' if key else ''}: {explanation}.") from error


def format_toml_value(value: object) -> str:
    """Return `value` as TOML. JSON strings, numbers and lists are valid TOML with unprintables escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _format_error(message: str, struct_type: type, key: str, link_keys: Collection[str]) -> str:
    """Rewrite msgspec's `message` about `key` in the terms of a settings file, with a hint."""
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
        name = unknown[1]
        if "password" in name.lower():
            return "a password is not allowed here; add ?password_file=FILE to the broker's URL"
        if name in link_keys:
            return f"{name} goes in the URL's query, like ?{name}=…, if this kind of source takes it"
        known = {*link_keys, *(field.encode_name for field in _walk_fields(struct_type))}
        matches = difflib.get_close_matches(name, known - {name}, 1)
        hint = f"did you mean {matches[0]}" if matches else "docs/settings.md lists them all"
        return f"{name!r} is not a setting here; {hint}"
    if message.startswith("Invalid enum value"):
        field = next(
            field for field in _walk_fields(struct_type) if field.encode_name == key.rpartition(".")[2]
        )
        choices = (v for node in _walk_types(field.type) for v in getattr(node, "values", ()))
        return f"{message.removeprefix('Invalid enum value ')} is not one of {', '.join(map(str, choices))}"
    message = message.replace("`object`", "a table").replace("`array`", "a list").replace(" | null", "")
    return f"{message[0].lower()}{message[1:]}".rstrip(".")


def _walk_fields(struct_type: type) -> Iterator[msgspec.inspect.Field]:
    """Yield the fields of `struct_type`, including those of nested structs."""
    for node in _walk_types(msgspec.inspect.type_info(struct_type)):
        yield from getattr(node, "fields", ())


def _walk_types(info: msgspec.inspect.Type) -> Iterator[msgspec.inspect.Type]:
    yield info
    match info:
        case msgspec.inspect.StructType(fields=fields):
            children = [field.type for field in fields]
        case msgspec.inspect.UnionType(types=types):
            children = list(types)
        case msgspec.inspect.DictType(value_type=value_type):
            children = [value_type]
        case _:
            children = []
    for node in children:
        yield from _walk_types(node)
