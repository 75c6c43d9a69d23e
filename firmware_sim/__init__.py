"""Simulated sensor boards, with ground-truth modes and fault injection."""

from firmware_sim.board import Board, Samples, Sensor
from firmware_sim.faults import AirLeak, Bias, Blockage, Cavitation, Dropout, Fault, ShortCycling, Stuck, Wear
from firmware_sim.formats import BOOT_NOISE, encode, garbage, header
from firmware_sim.links import MqttPublisher, SerialPort
from firmware_sim.machines import ColdRoom, Compressor, Greenhouse, Pump, VariableSpeedPump

__all__ = [
    "BOOT_NOISE",
    "AirLeak",
    "Bias",
    "Blockage",
    "Board",
    "Cavitation",
    "ColdRoom",
    "Compressor",
    "Dropout",
    "Fault",
    "Greenhouse",
    "MqttPublisher",
    "Pump",
    "Samples",
    "Sensor",
    "SerialPort",
    "ShortCycling",
    "Stuck",
    "VariableSpeedPump",
    "Wear",
    "encode",
    "garbage",
    "header",
]
