"""Encoders for NMEA 0183, DSMR P1, VE.Direct and Sparkplug B."""

import functools
import operator
import struct

from transport.decoding.protocols.dsmr import compute_crc16

START_S = 1_773_489_600  # 2026-03-14T12:00:00Z


def encode_sentence(body):
    return f"${body}*{functools.reduce(operator.xor, body.encode()):02X}\r\n".encode()


def encode_telegram(power_kw, gas_m3=912.345, time="260314130000W"):
    lines = [
        *("/ABC5\\2METER", "", "1-3:0.2.8(50)", f"0-0:1.0.0({time})", "0-0:96.1.1(45303030)"),
        *("1-0:1.8.1(002210.400*kWh)", f"1-0:1.7.0({power_kw:06.3f}*kW)", "1-0:52.7.0(230.5*V)"),
        *("1-0:99.97.0(1)(0-0:96.7.19)(250104180320W)(0000237126*s)", "1-0:32.32.0(00002)"),
        *(f"0-1:24.2.1(260314125500W)({gas_m3:09.3f}*m3)", "!"),
    ]
    text = "\r\n".join(lines).encode()
    return text + b"%04X\r\n" % compute_crc16(text)


def encode_block(**fields):
    data = "".join(f"\r\n{label}\t{value}" for label, value in fields.items()).encode() + b"\r\nChecksum\t"
    return data + bytes([-sum(data) % 256])


def encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + encode_varint(number >> 7)


def encode_fields(*fields):
    """Encode (field number, value) pairs as a protobuf message. A float has 32 bits."""
    data = b""
    for number, value in fields:
        if isinstance(value, bytes):
            data += encode_varint(number << 3 | 2) + encode_varint(len(value)) + value
        elif isinstance(value, float):
            data += encode_varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            data += encode_varint(number << 3) + encode_varint(value)
    return data


METRIC_FIELDS = frozendict(
    name=1,
    alias=2,
    datatype=4,
    is_historical=5,
    is_null=7,
    properties=9,
    int=10,
    long=11,
    float=12,
    boolean=14,
    text=15,
    template=18,
)


def encode_metric(**fields):
    return encode_fields(*((METRIC_FIELDS[name], value) for name, value in fields.items()))


def encode_payload(*metrics, time_s=START_S):
    return encode_fields((1, time_s * 1000), *((2, encode_metric(**metric)) for metric in metrics))
