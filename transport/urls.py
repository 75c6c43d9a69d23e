"""Parsing of broker and source URLs. Passwords never appear in a `str`, a `repr` or an error message.

>>> source = parse_source("mqtts://pi@hub.local/sensors/#?time=payload")
>>> source.broker.port, source.topic_filter, dict(source.options)
(8883, 'sensors/#', {'time': 'payload'})
>>> str(parse_broker("mqtt://pi:secret@hub.local"))
'mqtt://pi@hub.local:1883'
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import msgspec

from summaries.units import parse_seconds
from transport.errors import UserError

BROKER_PASSWORD_VARIABLE = "EDGESKETCH_BROKER_PASSWORD"
# A separate variable, so that the uplink's password is never sent to the sensors' broker.
SOURCE_PASSWORD_VARIABLE = "EDGESKETCH_SOURCE_PASSWORD"

_DEFAULT_BROKER_PORTS = frozendict(mqtt=1883, mqtts=8883, ws=80, wss=443)
_BROKER_OPTIONS = (
    "ca", "cert", "key", "password_file", "password_env", "protocol", "keepalive", "client_id", "alpn",
    "ws_path",
)  # fmt: skip
_SERIAL_OPTIONS = ("baud", "data_bits", "parity", "stop_bits", "dtr", "rts", "rs485", "rs485_delay")
LINK_OPTIONS = (*_BROKER_OPTIONS, *_SERIAL_OPTIONS, "unit", "every", "timeout", "framing")
"""The query parameters that configure the link, as opposed to the decoder."""
_MAX_BAUD = 16_000_000
_BOOLEANS = frozendict({"true": True, "false": False, "on": True, "off": False, "1": True, "0": False})


@dataclass(frozen=True, slots=True)
class Broker:
    """The address, credentials and connection options of an MQTT broker."""

    host: str
    port: int
    tls: bool = False
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: Path | None = None
    """The CA certificate file, which replaces the system's trust store."""
    cert: Path | None = None
    key: Path | None = None
    protocol: str = "auto"
    """The MQTT version: "5", "3.1.1", or "auto" for 5 with a fallback to 3.1.1."""
    keepalive_s: int | None = None
    client_id: str | None = None
    alpn: str | None = None
    """The protocol name to offer in the TLS handshake."""
    websocket_path: str | None = field(default=None, repr=False)
    """The HTTP path, whose query may hold a token. None for MQTT directly on TCP."""

    @property
    def authority(self) -> str:
        """The value of an HTTP Host header."""
        address = _format_address(self.host.encode("idna").decode(), self.port)
        return address.removesuffix(f":{_DEFAULT_BROKER_PORTS[self.scheme]}")

    @property
    def scheme(self) -> str:
        return ("ws" if self.websocket_path else "mqtt") + ("s" if self.tls else "")

    def __str__(self) -> str:
        user = f"{self.username}@" if self.username else ""
        return f"{self.scheme}://{user}{_format_address(self.host, self.port)}"


class SerialPort(msgspec.Struct, frozen=True):
    path: str
    baud: int = 115_200
    data_bits: int = 8
    parity: str = "N"
    stop_bits: int = 1
    dtr: bool | None = None
    """The level to hold DTR at. With None it is asserted while the port is open."""
    rts: bool = True
    """The level of RTS. In RS-485 mode, its level during transmission."""
    rs485: bool = False
    """Whether the kernel driver switches an RS-485 transceiver's direction with RTS."""
    rs485_delay_s: float | None = None
    """The delay between switching RTS and the data, before and after transmission."""

    def __str__(self) -> str:
        return self.path


class TcpAddress(msgspec.Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return _format_address(self.host, self.port)


# A source's `options` are the query parameters that remain after LINK_OPTIONS, for the decoder.
type Options = frozendict[str, str]


class SerialSource(msgspec.Struct, frozen=True):
    port: SerialPort
    options: Options

    def __str__(self) -> str:
        return f"serial://{self.port}"


class MqttSource(msgspec.Struct, frozen=True):
    broker: Broker
    topic_filter: str
    options: Options

    def __str__(self) -> str:
        return f"{self.broker}/{self.topic_filter}"


class ModbusSource(msgspec.Struct, frozen=True):
    address: SerialPort | TcpAddress
    unit: int
    poll_interval_s: float
    options: Options
    timeout_s: float = 1.0
    framing: str = "tcp"
    """Either "tcp", with a transaction id, or "rtu"."""

    def __str__(self) -> str:
        return f"modbus://{self.address}?unit={self.unit}"


class FileSource(msgspec.Struct, frozen=True):
    path: Path | None
    """None for standard input."""
    options: Options

    def __str__(self) -> str:
        return "standard input" if self.path is None else str(self.path)


type SourceUrl = SerialSource | MqttSource | ModbusSource | FileSource


def parse_broker(text: str, base_directory: Path = Path()) -> Broker:
    """Parse an mqtt://, mqtts://, ws:// or wss:// URL.

    Args:
        text: The URL. If it has a user but no password, BROKER_PASSWORD_VARIABLE supplies one.
        base_directory: The directory against which relative paths in the URL are resolved.

    Raises:
        UserError: The URL is invalid, or its password file is unreadable.
    """
    url = _UrlParser(text, base_directory)
    if url.scheme not in _DEFAULT_BROKER_PORTS:
        raise url.build_error(
            "is not a broker's URL; write it like mqtt://host:1883, mqtts://host:8883 or wss://host/mqtt"
        )
    if url.scheme.startswith("ws") and url.path:
        url.query.setdefault("ws_path", quote(url.path))
    elif url.path.strip("/"):
        raise url.build_error("has a path, which only a source takes; write the broker like mqtt://host:1883")
    broker = _build_broker(url, BROKER_PASSWORD_VARIABLE)
    if url.query:
        unknown = next(iter(url.query))
        raise url.build_error(f"has the unknown option {unknown!r}; choose from {', '.join(_BROKER_OPTIONS)}")
    return broker


def parse_source(text: str, base_directory: Path = Path()) -> SourceUrl:
    """Parse the URL or path of a source.

    Args:
        text: A serial, broker, modbus or file URL; a file or port path; or "-" for standard input.
        base_directory: The directory against which relative paths are resolved.

    Raises:
        UserError: The URL is invalid, or its password file is unreadable.
    """
    if text == "-":
        return FileSource(None, frozendict())
    # A malformed URL must not be treated as a path: the file-not-found error would print its password.
    if "://" not in text and (redact_password(text) == text or (base_directory / text).exists()):
        if Path(text).is_char_device() and text.startswith(("/dev/tty", "/dev/pts/", "/dev/serial/")):
            return SerialSource(SerialPort(text), frozendict())
        return FileSource(base_directory / text, frozendict())
    url = _UrlParser(text, base_directory)
    match url.scheme:
        case "serial":
            return SerialSource(_build_serial_port(url, default_baud=115_200), frozendict(url.query))
        case scheme if scheme in _DEFAULT_BROKER_PORTS:
            broker = _build_broker(url, SOURCE_PASSWORD_VARIABLE)
            return MqttSource(broker, _parse_topic_filter(url), frozendict(url.query))
        case "modbus":
            return _build_modbus_source(url)
        case "file":
            path = url.authority + url.path
            return FileSource(None if path == "-" else base_directory / path, frozendict(url.query))
    raise url.build_error(
        "is not a source; give serial:///dev/ttyUSB0?baud=115200, mqtt://host:1883/sensors/#, "
        "modbus://host:502, a file, or - for standard input"
    )


def expand_home(path: str) -> Path:
    """Return `path` with a leading ~ expanded. Raise UserError if the home directory is unknown."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise UserError(f"There is no home directory for {path!r}. Give a path that has no ~.") from error


def redact_password(text: str) -> str:
    """Return the URL `text` with any password replaced by ***, even if the URL is malformed.

    >>> redact_password("mqtt://pi:p/a@ss@hub?password=x&ca=y")
    'mqtt://pi:***@hub?password=***&ca=y'
    """
    text = re.sub(r"^((?:[^:/]*://|(?:mqtt|ws)s?:/)?+[^:/@]*):.*@", r"\1:***@", text, flags=re.DOTALL)
    # If the host is omitted, the password is in the position of the port.
    text = re.sub(r"^((?:mqtt|ws)s?://[^:/?@\[]*):(?!\d*(?:[/?]|\Z))[^@]*\Z", r"\1:***", text)
    return re.sub(r"(?i)([?&](?:password|pass|pwd|token|secret|ws_path)=)[^&]*", r"\1***", text)


class _UrlParser:
    """The components of a URL. `urlsplit` is unsuitable, because a topic filter's # is not a fragment.

    Each `pop_` method removes one parameter from `query`, and validates it.
    """

    def __init__(self, text: str, base_directory: Path) -> None:
        self._base_directory = base_directory
        self._redacted_text = redact_password(text)
        scheme, _, rest = text.partition("://")
        location, _, query = rest.partition("?")
        authority, slash, path = location.partition("/")
        if ":" in authority and "@" in rest[len(authority) :]:
            # The path or query can be the rest of a password, which must not be printed.
            raise self.build_error(
                "is ambiguous; in a password write / as %2F and ? as %3F, and elsewhere @ as %40"
            )
        if re.search(r"%00|[\0\ud800-\udfff]", text):
            raise self.build_error("contains a NUL, or bytes that are not UTF-8; type it again")
        self.scheme = scheme.lower()
        self.authority = authority
        self.path = unquote(slash + path)
        self.query: dict[str, str] = {}
        for pair in filter(None, query.split("&")):
            name, _, value = map(unquote, pair.partition("="))
            self.query[name] = f"{self.query[name]},{value}" if name in self.query else value

    def build_error(self, problem: str) -> UserError:
        return UserError(f"{self._redacted_text!r} {problem}.")

    def parse_address(self, default_port: int) -> TcpAddress:
        try:
            parts = urlsplit(f"//{self.authority.rpartition('@')[2]}")
            host, port = parts.hostname, parts.port
            if host and port != 0 and host.encode("idna"):
                return TcpAddress(host, port or default_port)
        except ValueError:
            pass
        raise self.build_error(
            f"needs a host, and a port from 1 to 65535, like {self.scheme}://host:{default_port}"
        )

    def pop_integer(self, name: str, default: int, minimum: int, maximum: int) -> int:
        text = self.query.pop(name, str(default))
        if not (re.fullmatch(r"[0-9]{1,10}", text) and minimum <= int(text) <= maximum):
            raise self.build_error(f"has {name}={text!r}; give an integer from {minimum} to {maximum}")
        return int(text)

    def pop_choice(self, name: str, default: str, choices: Collection[str]) -> str:
        if (text := self.query.pop(name, default)) not in choices:
            raise self.build_error(f"has {name}={text!r}; choose from {', '.join(choices)}")
        return text

    def pop_boolean(self, name: str) -> bool | None:
        return _BOOLEANS[self.pop_choice(name, "", _BOOLEANS)] if name in self.query else None

    def pop_ascii(self, name: str, max_chars: int) -> str | None:
        text = self.query.pop(name, None)
        if text is not None and not (re.fullmatch(r"[!-~]+", text) and len(text) <= max_chars):
            raise self.build_error(f"has an invalid {name}; give 1 to {max_chars} ASCII characters, no space")
        return text

    def pop_duration(self, name: str, min_s: float, max_s: float) -> float | None:
        if name not in self.query:
            return None
        try:
            seconds = parse_seconds(self.query.pop(name))
        except ValueError as error:
            raise self.build_error(f"has an invalid {name}: {error}") from error
        if not min_s <= seconds <= max_s:
            raise self.build_error(f"has {name} out of range; give {min_s:g}s to {max_s:g}s")
        return seconds

    def pop_path(self, name: str) -> Path | None:
        return self._base_directory / expand_home(self.query.pop(name)) if name in self.query else None


def _build_broker(url: _UrlParser, password_variable: str) -> Broker:
    tls, is_websocket = url.scheme in ("mqtts", "wss"), url.scheme in ("ws", "wss")
    address = url.parse_address(_DEFAULT_BROKER_PORTS[url.scheme])
    username, colon, password = map(unquote, url.authority.rpartition("@")[0].partition(":"))
    ca, cert, key = map(url.pop_path, ("ca", "cert", "key"))
    if (ca or cert or key) and not tls:
        raise url.build_error(f"names certificates but would not use TLS; start it with {url.scheme}s://")
    alpn, websocket_path = url.pop_ascii("alpn", 255), url.pop_ascii("ws_path", 4096)
    if alpn and not tls:
        raise url.build_error(f"has alpn, which is part of TLS; start it with {url.scheme}s://")
    if websocket_path and not is_websocket:
        raise url.build_error("has ws_path but would not use WebSocket; start it with ws:// or wss://")
    if key and not cert:
        raise url.build_error("has a key but no certificate; add cert=FILE")
    stored_password = _read_password(url, password_variable if username else None)
    if stored_password is not None and not username:
        raise url.build_error(f"has a password but no user; write it like {url.scheme}://user@host")
    keepalive_s = url.pop_duration("keepalive", 5, 65_535)
    return Broker(
        address.host,
        address.port,
        tls,
        username or None,
        password if colon else stored_password,
        ca,
        cert,
        key,
        protocol=url.pop_choice("protocol", "auto", ("auto", "5", "3.1.1")),
        keepalive_s=None if keepalive_s is None else round(keepalive_s),
        client_id=url.query.pop("client_id", None),
        alpn=alpn,
        websocket_path=f"/{(websocket_path or 'mqtt').removeprefix('/')}" if is_websocket else None,
    )


def _read_password(url: _UrlParser, default_variable: str | None) -> str | None:
    if path := url.pop_path("password_file"):
        try:
            return path.read_text(errors="replace").rstrip("\r\n")
        except OSError as error:
            raise UserError(
                f"Cannot read the password file {path}: {error.strerror}. Check its path and its owner."
            ) from error
    if variable := url.query.pop("password_env", None):
        if variable not in os.environ:
            raise url.build_error(f"takes its password from {variable}, which is not set; set that variable")
        return os.environ[variable]
    return os.environ.get(default_variable) if default_variable else None


def _parse_topic_filter(url: _UrlParser) -> str:
    topic_filter = url.path[1:] or "#"
    *parent_levels, last_level = topic_filter.split("/")
    invalid_levels = [
        level for level in (*parent_levels, last_level) if len(level) > 1 and ("#" in level or "+" in level)
    ]
    if invalid_levels or "#" in parent_levels or not topic_filter.isprintable():
        raise url.build_error(
            "has an invalid topic filter; + and # stand alone between slashes, and # comes last"
        )
    return topic_filter


def _build_serial_port(url: _UrlParser, *, default_baud: int) -> SerialPort:
    if url.authority or not url.path:
        raise url.build_error(f"needs three slashes and the port's path, like {url.scheme}:///dev/ttyUSB0")
    rs485 = bool(url.pop_boolean("rs485"))
    if "rs485_delay" in url.query and not rs485:
        raise url.build_error("has rs485_delay but is not in RS-485 mode; add rs485=true")
    return SerialPort(
        url.path,
        baud=url.pop_integer("baud", default_baud, 50, _MAX_BAUD),
        data_bits=url.pop_integer("data_bits", 8, 5, 8),
        parity=url.pop_choice("parity", "none", ("none", "even", "odd"))[0].upper(),
        stop_bits=url.pop_integer("stop_bits", 1, 1, 2),
        dtr=url.pop_boolean("dtr"),
        rts=url.pop_boolean("rts") is not False,
        rs485=rs485,
        rs485_delay_s=url.pop_duration("rs485_delay", 0, 0.1),
    )


def _build_modbus_source(url: _UrlParser) -> ModbusSource:
    address = url.parse_address(502) if url.authority else _build_serial_port(url, default_baud=9600)
    unit = url.pop_integer("unit", 1, 0, 255)
    poll_interval_s = url.pop_duration("every", 0.01, 86_400) or 1.0
    timeout_s = url.pop_duration("timeout", 0.01, 60) or 1.0
    framings = ("tcp", "rtu") if url.authority else ("rtu",)
    framing = url.pop_choice("framing", framings[0], framings)
    return ModbusSource(address, unit, poll_interval_s, frozendict(url.query), timeout_s, framing)


def _format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
