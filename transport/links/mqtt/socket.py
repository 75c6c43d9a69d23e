"""The TCP, TLS or WebSocket connection to a broker, with traffic accounting and translation of its errors.

`ssl` is imported lazily and used only if `broker.tls` is set, because loading OpenSSL takes megabytes.
"""

import contextlib
import functools
import socket
import struct
import sys
from typing import override
lazy import ssl

from transport.errors import UserError
from transport.links.base import LinkError
from transport.urls import Broker
lazy from transport.links.mqtt import websocket

CONNECT_TIMEOUT_S = 20.0
# The connection fails if sent data stays unacknowledged for this long, regardless of the keepalive.
_TCP_USER_TIMEOUT_MS = 120_000

# From Linux's struct tcp_info: bytes_received, segs_out, segs_in, and bytes_sent (with retransmissions).
_TCP_INFO = struct.Struct("=128xQII56xQ")
# IP and TCP headers, including the TCP timestamp option.
_SEGMENT_HEADER_BYTES = frozendict({socket.AF_INET: 52, socket.AF_INET6: 72})
# Traffic that tcp_info omits: the DNS lookup, the handshake's TCP options, and connection teardown.
_UNMEASURED_BYTES_PER_ATTEMPT = 700
_MAX_FRAME_PAYLOAD_BYTES = 16_000


class BrokerSocket:
    """The socket of one connection attempt. It is non-blocking once `open_connection` returns.

    `recv`, `send`, `fileno`, `setblocking` and `close` are the socket interface that paho requires.
    """

    _socket: socket.socket

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._is_open = False
        self._would_block_errors = (ssl.SSLWantReadError, ssl.SSLWantWriteError) if broker.tls else ()
        self._wire_bytes = _UNMEASURED_BYTES_PER_ATTEMPT

    def open_connection(self) -> None:
        """Connect, and complete the TLS handshake if the broker uses TLS. Raise OSError on failure."""
        self._socket = socket.create_connection((self._broker.host, self._broker.port), CONNECT_TIMEOUT_S)
        self._is_open = True
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if sys.platform == "linux":
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_USER_TIMEOUT_MS)
        if self._broker.tls:
            self._socket = tls_socket = get_tls_context(self._broker).wrap_socket(
                self._socket, server_hostname=self._broker.host, do_handshake_on_connect=False
            )
            tls_socket.do_handshake()
        self.setblocking(False)

    def recv(self, buffer_size: int) -> bytes:
        try:
            return self._socket.recv(buffer_size)
        except self._would_block_errors as error:
            raise BlockingIOError from error

    def send(self, buffer: bytes | bytearray) -> int:
        try:
            return self._socket.send(buffer)
        except self._would_block_errors as error:
            raise BlockingIOError from error

    def fileno(self) -> int:
        return self._socket.fileno()

    def setblocking(self, flag: bool) -> None:
        self._socket.setblocking(flag)

    def close(self) -> None:
        if self._is_open:
            self.measure_wire_bytes()
            self._is_open = False
            self._socket.close()

    def measure_wire_bytes(self) -> int:
        """Return the traffic in both directions including IP headers, as a mobile network bills it.

        It reads Linux's TCP_INFO. After `close`, it returns the last measurement.
        """
        if self._is_open and sys.platform == "linux":
            try:
                info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            except OSError:
                return self._wire_bytes  # The I/O thread closed the socket concurrently.
            received, segments_out, segments_in, sent = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
            header_bytes = (segments_out + segments_in) * _SEGMENT_HEADER_BYTES[self._socket.family]
            self._wire_bytes = _UNMEASURED_BYTES_PER_ATTEMPT + received + sent + header_bytes
        return self._wire_bytes


class BrokerWebSocket(BrokerSocket):
    """A `BrokerSocket` whose bytes travel in binary WebSocket frames."""

    def __init__(self, broker: Broker, path: str) -> None:
        super().__init__(broker)
        self._path = path
        self._decoder = websocket.FrameDecoder()
        self._unwritten_frames = b""
        self._framed_byte_count = 0
        """The size of the payload in `_unwritten_frames` that `send` has not yet reported as sent."""

    @override
    def open_connection(self) -> None:
        super().open_connection()
        self._socket.settimeout(CONNECT_TIMEOUT_S)
        handshake, response = websocket.Handshake(self._broker.authority, self._path), b""
        with contextlib.suppress(ConnectionResetError, BrokenPipeError):
            self._socket.sendall(handshake.request)
            # Single bytes, so that no frame is consumed with the header.
            while not response.endswith(b"\r\n\r\n") and len(response) < websocket.MAX_HANDSHAKE_BYTES:
                if not (byte := self._socket.recv(1)):
                    break
                response += byte
        try:
            handshake.verify_response(response)
        except websocket.WebSocketError as error:
            raise LinkError(
                f"Cannot reach the broker {self._broker}: {error}. "
                "Check the path, and that the port accepts MQTT over WebSocket."
            ) from error
        self.setblocking(False)

    @override
    def recv(self, buffer_size: int) -> bytes:
        if self._decoder.is_closed or not (data := super().recv(buffer_size)):
            return b""
        payload = self._decoder.decode_chunk(data)
        if self._decoder.ping_payload is not None and len(self._unwritten_frames) < buffer_size:
            self._unwritten_frames += websocket.encode_frame(
                websocket.Opcode.PONG, self._decoder.ping_payload
            )
            self._decoder.ping_payload = None
            with contextlib.suppress(BlockingIOError):  # The next `send` writes the rest.
                self._write_frames()
        if not payload and not self._decoder.is_closed:
            raise BlockingIOError
        return payload

    @override
    def send(self, buffer: bytes | bytearray) -> int:
        """Send a frame. After a BlockingIOError, the caller must pass the same bytes again, as with TLS."""
        if not self._framed_byte_count:
            payload = buffer[:_MAX_FRAME_PAYLOAD_BYTES]
            self._unwritten_frames += websocket.encode_frame(websocket.Opcode.BINARY, payload)
            self._framed_byte_count = len(payload)
        self._write_frames()
        sent_count, self._framed_byte_count = self._framed_byte_count, 0
        return sent_count

    def _write_frames(self) -> None:
        while self._unwritten_frames:
            self._unwritten_frames = self._unwritten_frames[super().send(self._unwritten_frames) :]


def create_broker_socket(broker: Broker) -> BrokerSocket:
    return BrokerWebSocket(broker, broker.websocket_path) if broker.websocket_path else BrokerSocket(broker)


@functools.cache
def get_tls_context(broker: Broker) -> ssl.SSLContext:
    """Return a context that verifies the certificate and host name of `broker`.

    It is cached, because a context with the system's CA certificates takes megabytes.

    Raises:
        UserError: The CA file, the client certificate or its key is unreadable or invalid.
    """
    for path in filter(None, (broker.ca, broker.cert, broker.key)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its path and its owner.") from error
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if broker.alpn:
        context.set_alpn_protocols([broker.alpn])
    try:
        if broker.ca:
            context.load_verify_locations(broker.ca)
        else:
            context.load_default_certs()
    except ssl.SSLError as error:
        raise UserError(f"{broker.ca} holds no certificate. Give the CA's, in PEM format.") from error
    if broker.cert:
        try:
            # Without `password`, OpenSSL would prompt for one on the terminal.
            context.load_cert_chain(broker.cert, broker.key, password="")
        except ssl.SSLError as error:
            raise UserError(
                f"Cannot use the client certificate {broker.cert}. "
                "Give it and its own key in PEM format, the key without a passphrase."
            ) from error
    return context


def translate_socket_error(error: OSError, broker: Broker) -> LinkError:
    """Return a LinkError with the likely cause of `error` on a connection to `broker`, and the fix."""
    match error:
        case socket.gaierror():
            cause = f"the host name {broker.host} does not resolve. Check its spelling, and the network"
        case ConnectionRefusedError():
            cause = "nothing listens there. Check the host and the port, and that the broker is running"
        case TimeoutError():
            cause = "the connection timed out. Check the address, the network and any firewall"
        case _ if broker.tls and (tls_cause := _describe_tls_error(error)):
            cause = tls_cause
        case _:
            cause = f"{error.strerror or error}. Check the network, and the broker's log"
    return LinkError(f"Cannot reach the broker {broker}: {cause}.")


def _describe_tls_error(error: OSError) -> str | None:
    """Return the cause of `error` and the fix, or None if it is not a TLS error."""
    match error:
        case ssl.SSLCertVerificationError():
            return (
                f"its certificate is not trusted ({error.verify_message.rstrip('.')}). Give its CA "
                "with ?ca=FILE, use the host name that is in the certificate, and check this machine's clock"
            )
        case ssl.SSLError() if "no application protocol" in str(error).lower().replace("_", " "):
            return "it does not accept this ALPN protocol. Give the name that it documents, with ?alpn=NAME"
        case ssl.SSLError(reason=str(reason)) if "ALERT" in reason:
            return (
                f"it refused the TLS session ({reason.lower().replace('_', ' ')}). "
                "Give a client certificate that it trusts, with ?cert=FILE&key=FILE"
            )
        case ssl.SSLError():
            return "TLS failed. Check that the port uses TLS; if it does not, use mqtt:// or ws://"
    return None
