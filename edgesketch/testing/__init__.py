"""For users' own tests: simulated boards, and a rig that runs the real agent code on a simulated clock."""

from edgesketch.testing.rig import Rig
from firmware_sim import (
    BOOT_NOISE,
    Bias,
    Board,
    ColdRoom,
    Dropout,
    Fault,
    Greenhouse,
    MqttPublisher,
    Pump,
    Samples,
    Sensor,
    SerialPort,
    Stuck,
    Wear,
    encode,
    garbage,
    header,
)

__all__ = [
    "BOOT_NOISE",
    "Bias",
    "Board",
    "ColdRoom",
    "Dropout",
    "Fault",
    "Greenhouse",
    "MqttPublisher",
    "Pump",
    "Rig",
    "Samples",
    "Sensor",
    "SerialPort",
    "Stuck",
    "Wear",
    "encode",
    "garbage",
    "header",
]
