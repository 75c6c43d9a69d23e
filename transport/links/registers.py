"""Modbus register maps: parsing them, planning the read requests, and decoding the responses.

The settings loader imports this module, so it must not import the optional dependency pymodbus.

>>> registers = parse_registers("temp_c:0:int16:0.1,flow:1:float32")
>>> (request,) = plan_requests(registers)
>>> request.address, request.count, request.decode_response([0xFF38, 0x4020, 0x0000])
(0, 3, {'temp_c': -20.0, 'flow': 2.5})
"""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import msgspec

type Table = Literal["holding", "input", "coil", "discrete"]

_STRUCT_FORMATS = frozendict(
    int16="h", uint16="H", int32="i", uint32="I", int64="q", uint64="Q", float32="f", float64="d"
)
# The protocol's limit for one read of registers. The limit for coils and discrete inputs is higher.
MAX_WORDS_PER_REQUEST = 125
_ADDRESS_COUNT = 65_536
_URL_FIELDS = ("address", "type", "scale", "table", "word_order", "byte_order")


class Register(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The location and encoding of one channel. The field names are settings keys."""

    address: Annotated[int, msgspec.Meta(ge=0, lt=_ADDRESS_COUNT)]
    """The zero-based protocol address: register number 40001 is holding register 0."""
    table: Table = "holding"
    type: Literal["int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"] = "uint16"
    word_order: Literal["big", "little"] = "big"
    byte_order: Literal["big", "little"] = "big"
    """The order of the two bytes within each word."""
    scale: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        if self.table in ("coil", "discrete") and self.type != "uint16":
            raise ValueError(f"a {self.table} is one bit and takes no type")
        if self.address + self.word_count > _ADDRESS_COUNT:
            raise ValueError(f"a {self.type} at {self.address} runs past the last address")

    @property
    def word_count(self) -> int:
        return struct.calcsize(f">{_STRUCT_FORMATS[self.type]}") // 2

    def decode_words(self, words: Sequence[int], missing: Sequence[float] = ()) -> float:
        """Return the scaled value of the 16-bit `words`, or NaN if it or the raw value is in `missing`."""
        word_format = f"{'>' if self.byte_order == 'big' else '<'}{self.word_count}H"
        data = struct.pack(word_format, *(words if self.word_order == "big" else words[::-1]))
        (raw_value,) = struct.unpack(f">{_STRUCT_FORMATS[self.type]}", data)
        value: float = raw_value * self.scale + self.offset
        # A decimal sentinel such as -999.9 is rounded by float32, and by scaling.
        tolerance = 1e-7 if self.type == "float32" else 1e-15
        if any(
            math.isclose(each, sentinel, rel_tol=tolerance)
            for sentinel in missing
            for each in (raw_value, value)
        ):
            return math.nan
        return value


class ReadRequest(msgspec.Struct):
    """One read of `count` contiguous addresses, which covers `registers`."""

    table: Table
    address: int
    count: int
    registers: dict[str, Register]

    def decode_response(self, words: Sequence[int], missing: Sequence[float] = ()) -> dict[str, float]:
        """Return the value of each register in the response `words`, by channel name."""
        return {
            name: register.decode_words(
                words[register.address - self.address :][: register.word_count], missing
            )
            for name, register in self.registers.items()
        }


def plan_requests(registers: Mapping[str, Register]) -> list[ReadRequest]:
    """Coalesce contiguous `registers` into read requests.

    No request spans a gap, because many devices reject a read that includes an unmapped address.
    """
    requests: list[ReadRequest] = []
    for name, register in sorted(registers.items(), key=lambda item: (item[1].table, item[1].address)):
        end = register.address + register.word_count
        previous = requests[-1] if requests and requests[-1].table == register.table else None
        if (
            previous
            and register.address <= previous.address + previous.count
            and end - previous.address <= MAX_WORDS_PER_REQUEST
        ):
            previous.count = max(previous.count, end - previous.address)
            previous.registers[name] = register
        else:
            requests.append(
                ReadRequest(register.table, register.address, register.word_count, {name: register})
            )
    return requests


def parse_registers(text: str) -> dict[str, Register]:
    """Parse comma-separated NAME:ADDRESS[:TYPE[:SCALE[:TABLE[:WORD_ORDER[:BYTE_ORDER]]]]] entries of a URL.

    Raises:
        ValueError: An entry of `text` is invalid.
    """
    registers = {}
    for entry in text.split(","):
        name, *values = entry.split(":", len(_URL_FIELDS))
        fields = {key: value for key, value in zip(_URL_FIELDS, values, strict=False) if value}
        try:
            registers[name] = msgspec.convert(fields, Register, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(
                f"the register {entry!r} is invalid ({error}); write it like temp_c:0:int16:0.1"
            ) from error
    return registers
