"""The stored form of a stream: `ModelState`, which is saved rarely, and `EventState`, which is saved often.

Layout: one version byte, the little-endian CRC-32 of the body, and the body in MessagePack.
"""

import zlib

import msgspec

from agent.events.silence_detector import ArrivalStatistics
from agent.events.timing_detector import TimingAnomalies
from agent.events.tracker import TrackerState
from agent.streams.current_mode import CurrentMode
from agent.streams.monitor import MonitorState
from agent.timing.model import TimingModel
from agent.usage.meter import UsageMeter
from summaries.novelty.anomaly import Anomaly, PastAnomaly

_VERSION = 1
_HEADER_BYTES = 5


class ModelState(msgspec.Struct):
    monitor: MonitorState | None
    arrivals: ArrivalStatistics = msgspec.field(name="pauses")
    timing: TimingModel = msgspec.field(default_factory=TimingModel)


class EventState(msgspec.Struct):
    tracker: TrackerState = msgspec.field(name="alarms")
    current_mode: CurrentMode = msgspec.field(name="now")
    usage_meter: UsageMeter = msgspec.field(default_factory=UsageMeter)
    anomalies: list[Anomaly] = []
    past_anomalies: list[PastAnomaly] = []
    timing_anomalies: TimingAnomalies | None = None


def encode_state(state: ModelState | EventState) -> bytes:
    body = msgspec.msgpack.encode(state, enc_hook=lambda numpy_scalar: numpy_scalar.item())
    return bytes([_VERSION]) + _compute_checksum(body) + body


def decode_state[T: (ModelState, EventState)](data: bytes, state_type: type[T]) -> T:
    """Decode `data` as `state_type`. Raises ValueError for a wrong checksum or an unknown version."""
    header, body = data[:_HEADER_BYTES], data[_HEADER_BYTES:]
    if header[1:] != _compute_checksum(body):
        raise ValueError("the stream's saved state is corrupt: its CRC-32 does not match")
    if header[0] != _VERSION:
        raise ValueError(
            f"the stream's saved state has version {header[0]}, and this release reads {_VERSION}"
        )
    return msgspec.msgpack.decode(body, type=state_type)


def _compute_checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
