import errno
import fcntl
import os
import struct
import subprocess
import termios

import pytest
import serial

from firmware_sim import SerialPort
from tests.support.processes import wait_until
from transport.errors import UserError
from transport.links.base import Chunk, Connected, Disconnected, Rejected
from transport.links.serial import SerialLink, find_persistent_path, open_port
from transport.urls import parse_source


def create_link(url, **options):
    return SerialLink(parse_source(url).port, **options)


def wait_for_event(link, event_type):
    return wait_until(
        lambda: [event for event in link.receive_events(1) if isinstance(event, event_type)], interval_s=0
    )[0]


def test_link_reconnects_after_device_number_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("transport.links.serial.UDEV_SERIAL_DIRECTORY", tmp_path)
    (tmp_path / "by-id").mkdir()
    with SerialPort(tmp_path / "by-id" / "usb-board") as board:
        original_device = board.path.resolve()
        with create_link(f"serial://{original_device}") as link:
            wait_for_event(link, Connected)
            with original_device.open("rb"):  # Prevents reuse of the device number.
                board.unplug()
                assert "was disconnected" in wait_for_event(link, Disconnected).reason
                board.plug_in()
            assert board.path.resolve() != original_device
            wait_for_event(link, Connected)
            board.write(b"1,2\n")
            assert wait_for_event(link, Chunk).data == b"1,2\n"


def test_multiple_adapters_are_identified_by_path(tmp_path, monkeypatch):
    monkeypatch.setattr("transport.links.serial.UDEV_SERIAL_DIRECTORY", tmp_path)
    for link, port in {"by-id/ch340": "tty0", "by-path/usb-1": "tty0", "by-path/usb-2": "tty1"}.items():
        (tmp_path / link).parent.mkdir(exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / port)
    assert find_persistent_path(f"{tmp_path}/tty0") == f"{tmp_path}/by-path/usb-1"


def test_full_queue_applies_backpressure_without_data_loss(tmp_path):
    sent = bytes(range(256)) * 40
    with SerialPort(tmp_path / "port") as board, create_link(board.url, queue_bytes=1000) as link:
        wait_for_event(link, Connected)
        board.write(sent)
        received = b""
        while len(received) < len(sent):
            chunks = link.receive_events(90)
            assert sum(len(chunk.data) for chunk in chunks) < 1000 + 4096
            received += b"".join(chunk.data for chunk in chunks)
        assert received == sent


def test_port_is_opened_exclusively(tmp_path):
    with SerialPort(tmp_path / "port") as board, create_link(board.url) as first:
        first.wait_until_connected()
        with create_link(board.url) as second, pytest.raises(UserError, match="another program has it open"):
            second.wait_until_connected()


@pytest.mark.parametrize(("name", "fix"), [("absent", "Plug the device in"), ("file", "is a serial port")])
def test_invalid_path_error_includes_fix(tmp_path, name, fix):
    (tmp_path / "file").touch()
    with create_link(f"serial://{tmp_path / name}") as link, pytest.raises(UserError, match=fix):
        link.wait_until_connected()


def test_permission_error_names_dialout_group(tmp_path, monkeypatch):
    def raise_permission_error(*_, **__):
        raise serial.SerialException(errno.EACCES, "denied")  # File permissions do not apply to root.

    monkeypatch.setattr(serial, "Serial", raise_permission_error)
    with (
        create_link(f"serial://{tmp_path}/port") as link,
        pytest.raises(UserError, match="usermod -aG dialout"),
    ):
        link.wait_until_connected()


def test_kernel_refuses_second_reader_until_port_is_closed(tmp_path):
    def open_as_ordinary_user():
        user = {"user": 65_534} if os.geteuid() == 0 else {}  # Exclusive mode does not apply to root.
        command = ["head", "-c0", board.path.resolve()]
        return subprocess.run(command, capture_output=True, text=True, env={"LC_ALL": "C"}, **user).stderr

    with SerialPort(tmp_path / "port") as board:
        board.path.chmod(0o666)
        with create_link(board.url) as link:
            link.wait_until_connected()
            assert "busy" in open_as_ordinary_user()
        assert open_as_ordinary_user() == ""


def test_process_that_opened_port_earlier_is_named(tmp_path):
    with SerialPort(tmp_path / "port") as board, board.path.open("rb") as terminal:
        reader = subprocess.Popen(["sleep", "300"], stdin=terminal)
        try:
            with create_link(board.url) as link:
                assert f"Stop sleep (pid {reader.pid})" in wait_for_event(link, Rejected).reason
                link.request_reopen("Check the board.")
                assert "Stop sleep" in wait_for_event(link, Disconnected).reason
        finally:
            reader.kill()
            reader.wait()


@pytest.mark.parametrize(
    ("query", "is_dtr_set", "is_rts_set", "rs485_fields"),
    [
        ("", True, True, None),
        ("&dtr=false&rts=off", False, False, None),
        ("&rs485=true&rs485_delay=2ms", True, False, [0b011, 2, 2]),
        ("&rs485=true&rts=false&dtr=true", True, True, [0b101, 0, 0]),
    ],
)
def test_line_options_reach_driver(tmp_path, monkeypatch, query, is_dtr_set, is_rts_set, rs485_fields):
    """A pseudo-terminal has no modem lines, so those ioctl calls are recorded instead."""
    levels, rs485_calls, real_ioctl = [], [None], fcntl.ioctl

    def record_ioctl(descriptor, request, *arguments):
        if request in (termios.TIOCMBIS, termios.TIOCMBIC):
            levels.append((*struct.unpack("I", arguments[0]), request == termios.TIOCMBIS))
        elif request == serial.serialposix.TIOCSRS485:
            rs485_calls.append(list(arguments[0][:3]))
        elif request != serial.serialposix.TIOCGRS485:
            return real_ioctl(descriptor, request, *arguments)
        return None

    monkeypatch.setattr(fcntl, "ioctl", record_ioctl)
    with SerialPort(tmp_path / "port") as board, board.path.open("rb") as terminal:
        attributes = termios.tcgetattr(terminal)
        attributes[2] |= termios.HUPCL
        termios.tcsetattr(terminal, termios.TCSANOW, attributes)
        with open_port(parse_source(board.url + query).port, str(board.path), timeout_s=0):
            assert bool(termios.tcgetattr(terminal)[2] & termios.HUPCL) == ("dtr" not in query)
    assert levels == [(termios.TIOCM_DTR, is_dtr_set), (termios.TIOCM_RTS, is_rts_set)]
    assert rs485_calls[-1] == rs485_fields


def test_driver_without_rs485_mode_is_reported(tmp_path):
    with (
        SerialPort(tmp_path / "port") as board,
        create_link(f"{board.url}&rs485=true") as link,
        pytest.raises(UserError, match="no RS-485 mode"),
    ):
        link.wait_until_connected()
