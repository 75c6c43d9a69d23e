"""A client for systemd's sd_notify protocol: readiness, shutdown and watchdog notifications."""

import contextlib
import os
import socket

# systemd recommends at least two notifications per watchdog timeout.
_NOTIFICATIONS_PER_TIMEOUT = 4


class SystemdNotifier:
    """Sends service state to `$NOTIFY_SOCKET`. Every method is a no-op if that variable is not set."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        timeout_us = os.environ.get("WATCHDOG_USEC", "")
        self._watchdog_interval_s = (
            int(timeout_us) / 1e6 / _NOTIFICATIONS_PER_TIMEOUT if timeout_us.isdecimal() else None
        )
        self._next_watchdog_s = 0.0

    def notify_ready(self) -> None:
        self._send_state("READY=1")

    def notify_stopping(self) -> None:
        self._send_state("STOPPING=1")

    def notify_watchdog(self, now_s: float) -> None:
        """Send a watchdog notification if one is due at the monotonic time `now_s`.

        Call this from the main loop, so that systemd restarts the service if that loop hangs.
        """
        if self._watchdog_interval_s is not None and now_s >= self._next_watchdog_s:
            self._next_watchdog_s = now_s + self._watchdog_interval_s
            self._send_state("WATCHDOG=1")

    def _send_state(self, state: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
