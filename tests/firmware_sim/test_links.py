from concurrent.futures import ThreadPoolExecutor

import pytest
import serial

from firmware_sim import SerialPort


def test_reader_receives_all_bytes_and_gets_error_on_unplug(tmp_path):
    sent = bytes(range(256)) * 1000
    with SerialPort(tmp_path / "tty") as port, serial.Serial(str(port.path), timeout=60) as reader:
        port.wait_for_reader()
        with ThreadPoolExecutor() as pool:
            received = pool.submit(reader.read, len(sent))
            port.write(sent)
            port.wait_until_read()
        assert received.result() == sent
        port.unplug()
        with pytest.raises(serial.SerialException):
            reader.read(1)
