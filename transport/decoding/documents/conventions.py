"""The topic and payload conventions of MQTT publishers, as a table.

A message follows the first convention whose `topic` matches. If none does, or the message has no topic, it
follows the first convention whose `signature_keys` are all present.

>>> route = resolve_route("zigbee2mqtt/cellar/pump")
>>> route.convention.name, route.device
('Zigbee2MQTT', 'cellar/pump')
"""

import functools
import re

import msgspec

from transport.protocol.topics import ROOT


class Convention(msgspec.Struct, frozen=True, eq=False):
    """How one kind of publisher structures its topics and payloads."""

    name: str
    topic: str = ""
    """A regular expression with optional groups `device` and `channel`. `channel` prefixes payload keys."""
    signature_keys: tuple[str, ...] = ()
    """Top-level payload keys that identify the convention when no topic pattern matches."""
    skip_reason: str = ""
    """If set, the messages contain no readings and are counted under this reason."""
    envelope: tuple[str, ...] = ()
    """Dotted paths to the channels, as an object or a JSON string. The first one present is used."""
    time: tuple[str, ...] = ()
    device: tuple[str, ...] = ()
    """The fields that name the device when the topic does not. Those present are joined with "/"."""
    minor_device_field: str = ""
    """In a log, this field is part of the device name only if the name would otherwise collide."""
    metadata_pattern: str = ""
    """A regular expression for fields that are not channels under this convention."""
    is_partial: bool = False
    """Whether a message holds only a subset of the device's channels."""
    is_keyed_by_device: bool = False
    is_sparkplug: bool = False
    is_scalar_only: bool = False
    """Whether it applies to scalar payloads only, because custom topics also match `topic`."""


_NOT_DATA = "topic that is not data"
_LEVEL = "[^/]+"
_ANY_PREFIX = "(?:.*/)?"
_TASMOTA_METADATA = (
    r"ENERGY\.(Total.*|Yesterday|Today.*|Period|Export.*|Import.*)(\.\d+)?|COUNTER\..*|.*\.(Total_?(in|out).*)"
    r"|Sleep|Berry\..*|Vcc|ZbReceived\..*\.(Endpoint|Group)"
)
_TASMOTA_STATE_METADATA = r"(?!(POWER\d*|Dimmer\d*|Fanspeed|FanSpeed|PWM\.PWM\d+|Shutter\d+\.Position)$).*"
_SHELLY_METADATA = (
    r"(.*\.)?(timer_(started.*|duration|remaining)|has_timer|has_update|is_valid|overpower_value|move_.*"
    r"|transition.*|event_cnt|cfg_.*|slat_.*|pos_control|total_returned|unixtime)|em1?data:.*|script:.*"
)
_RTL_433_METADATA = (
    r"channel|freq\d?|noise|mic|mod|flags|exception|transmit|startup|len|num_rows|rows\..*|codes\..*"
)
_ESPHOME_TYPES = "sensor|binary_sensor|switch|number|cover|valve|fan|light|lock|climate"
_SPARKPLUG_MESSAGES = rf"(N(BIRTH|DATA|DEATH)/{_LEVEL}|D(BIRTH|DATA|DEATH)/{_LEVEL}/{_LEVEL})"
_VENUS_PORTAL = "[0-9a-f]{12}"

CONVENTIONS = (
    Convention("edgesketch", rf"{ROOT}/.*", skip_reason="edgesketch's own topic"),
    Convention("attributes and broker statistics", rf"{_ANY_PREFIX}\$.*", skip_reason=_NOT_DATA),
    Convention(
        "discovery",
        r"homeassistant/(.*/config|status)|(tasmota/discovery|esphome/(discover|ping)).*",
        skip_reason=_NOT_DATA,
    ),
    Convention("Sparkplug B", rf"{_ANY_PREFIX}spBv1\.0/{_LEVEL}/{_SPARKPLUG_MESSAGES}", is_sparkplug=True),
    Convention("Sparkplug B", rf"{_ANY_PREFIX}spBv1\.0/.*", skip_reason=_NOT_DATA),
    Convention(
        "commands and availability",
        r".*/(set|get|config|availability|LWT|lwt|online|connected|debug)"
        rf"|{_ANY_PREFIX}(commands?|cmn?d)(/.*)?",
        skip_reason=_NOT_DATA,
    ),
    Convention(
        "Zigbee2MQTT",
        rf"{_ANY_PREFIX}zigbee2mqtt[^/]*/(bridge(/.*)?|.*/[sg]et/.*|.+/(action|click))",
        skip_reason=_NOT_DATA,
    ),
    Convention(
        "Zigbee2MQTT",
        rf"{_ANY_PREFIX}zigbee2mqtt[^/]*/(?P<device>.+)",
        time=("last_seen",),
        metadata_pattern=r"device\..*|power_outage_count|.*_(calibration|precision)|action(_(group|transaction))?|click",
    ),
    Convention("Tasmota", rf"{_ANY_PREFIX}tele/(?P<device>.+)/SENSOR", metadata_pattern=_TASMOTA_METADATA),
    Convention("Tasmota", rf"(?P<device>{_LEVEL})/tele/SENSOR", metadata_pattern=_TASMOTA_METADATA),
    Convention(
        "Tasmota",
        rf"{_ANY_PREFIX}(tele|stat)/(?P<device>.+)/(STATE|RESULT)",
        metadata_pattern=_TASMOTA_STATE_METADATA,
        is_partial=True,
    ),
    Convention(
        "Tasmota",
        rf"(?P<device>{_LEVEL})/(tele|stat)/(STATE|RESULT)",
        metadata_pattern=_TASMOTA_STATE_METADATA,
        is_partial=True,
    ),
    Convention("Tasmota", rf"(?P<device>{_LEVEL})/stat/(?P<channel>POWER\d*)"),
    Convention("Tasmota", rf"{_ANY_PREFIX}stat/(?P<device>.+)/(?P<channel>POWER\d*)"),
    Convention(
        "Tasmota",
        rf"{_ANY_PREFIX}stat/(?P<device>.+)/STATUS(8|10)",
        envelope=("StatusSNS",),
        metadata_pattern=_TASMOTA_METADATA,
    ),
    Convention(
        "Tasmota",
        rf"{_ANY_PREFIX}(tele|stat)/.+/(INFO\d|STATUS\d*|UPTIME|LOGGING|UPGRADE|HASS_STATE)",
        skip_reason=_NOT_DATA,
    ),
    Convention(
        "Shelly",
        rf"shellies/(announce|{_LEVEL}/(announce|info|(input_event|longpush)/.*))",
        skip_reason=_NOT_DATA,
    ),
    Convention(
        "Shelly",
        r"(?P<device>.+)/events/rpc",
        envelope=("params",),
        metadata_pattern=_SHELLY_METADATA + r"|events\..*",
        is_partial=True,
    ),
    Convention("Shelly", r".+/(status/(sys|wifi|mqtt|cloud|ble|eth|ws)|rpc)", skip_reason=_NOT_DATA),
    Convention(
        "Shelly",
        r"(?P<device>.+)/status/(?P<channel>[a-z0-9]+:\d+)",
        metadata_pattern=_SHELLY_METADATA,
        is_partial=True,
    ),
    Convention(
        "Shelly",
        rf"shellies/(?P<device>{_LEVEL})/(?P<channel>.+)",
        metadata_pattern=_SHELLY_METADATA,
        is_partial=True,
    ),
    Convention("Homie", rf"homie/(5/(?=.+/.+/))?(?P<device>{_LEVEL})/(?P<channel>{_LEVEL}/{_LEVEL})"),
    Convention(
        "ESPHome", rf".+/(text_sensor|text|select|button|event|update)/{_LEVEL}/state", skip_reason=_NOT_DATA
    ),
    Convention(
        "ESPHome", rf"(?P<device>.+)/({_ESPHOME_TYPES})/(?P<channel>{_LEVEL})/state", is_scalar_only=True
    ),
    Convention(
        "ESPHome",
        rf"(?P<device>.+)/(climate|fan|cover|valve)/(?P<channel>{_LEVEL}/{_LEVEL})/state",
        is_scalar_only=True,
    ),
    Convention("OpenMQTTGateway", r".*/((SYS|WebUI|RLS|LOG)toMQTT|BTtoMQTT)", skip_reason=_NOT_DATA),
    Convention(
        "OpenMQTTGateway",
        rf".*/(BT|LORA)toMQTT/(?P<device>{_LEVEL})",
        metadata_pattern=r"distance|cidc|acts|cont|track|prmac|encr|(manufacturer|service)data.*|pferror|packetSize"
        r"|tx|mov",
    ),
    Convention(
        "OpenMQTTGateway",
        rf".*/RTL_433toMQTT/(.*/)?(?P<device>{_LEVEL})",
        metadata_pattern=_RTL_433_METADATA + "|duration",
    ),
    Convention(
        "rtl_433",
        rf"rtl_433/{_LEVEL}/states",
        signature_keys=("enabled", "since", "frames"),
        skip_reason="receiver statistics",
    ),
    Convention(
        "rtl_433",
        rf"rtl_433/{_LEVEL}/devices/(?P<device>.+)/(?P<channel>[^/\d][^/]*)",
        metadata_pattern=_RTL_433_METADATA,
    ),
    Convention("rtl_433", signature_keys=("time", "src", "lvl", "msg"), skip_reason="boot or log line"),
    Convention("rtl_433", signature_keys=("time", "center_frequency"), skip_reason="receiver statistics"),
    Convention(
        "rtl_433",
        rf"rtl_433(/{_LEVEL})?/events",
        device=("model", "channel", "id"),
        metadata_pattern=_RTL_433_METADATA,
    ),
    *(
        Convention(
            "rtl_433",
            signature_keys=("model", *signature_keys),
            device=("model", "channel", "id"),
            minor_device_field="channel",
            metadata_pattern=_RTL_433_METADATA,
        )
        for signature_keys in (("time", "id"), ("time", "channel"), ("mic",), ("protocol", "id"))
    ),
    Convention(
        "The Things Stack",
        rf"v3/{_LEVEL}/devices/(?P<device>{_LEVEL})/up",
        signature_keys=("end_device_ids",),
        envelope=("uplink_message.decoded_payload",),
        time=("received_at",),
        device=("end_device_ids.device_id",),
    ),
    Convention(
        "The Things Stack",
        rf"v3/{_LEVEL}/devices/{_LEVEL}/(join|down|service|location)(/.*)?",
        skip_reason=_NOT_DATA,
    ),
    Convention(
        "ChirpStack",
        rf"application/{_LEVEL}/device/(?P<device>{_LEVEL})/(event/up|rx)",
        signature_keys=("deviceInfo", "deduplicationId"),
        envelope=("object", "objectJSON"),
        time=("time", "publishedAt"),
        device=("deviceInfo.devEui",),
    ),
    Convention(
        "ChirpStack",
        rf"application/{_LEVEL}/device/{_LEVEL}/event/.*|{_ANY_PREFIX}gateway/[0-9a-f]{{16}}/(event|state)/.*",
        skip_reason=_NOT_DATA,
    ),
    Convention("thin-edge.io", rf"te/device/(?P<device>{_LEVEL})/[^/]*/[^/]*/m(/[^/]*)?"),
    Convention("thin-edge.io", r"te/(device/.*|errors)", skip_reason=_NOT_DATA),
    Convention("ThingsBoard", r"v1/gateway/telemetry", is_keyed_by_device=True),
    Convention(
        "ThingsBoard",
        r"v1/(gateway|devices/me)/(attributes|rpc|connect|disconnect|claim).*",
        skip_reason=_NOT_DATA,
    ),
    Convention(
        "Shelly",
        signature_keys=("src", "method", "params"),
        envelope=("params",),
        device=("src",),
        metadata_pattern=_SHELLY_METADATA,
        is_partial=True,
    ),
    Convention(
        "Venus OS",
        rf"{_ANY_PREFIX}([RW]/{_VENUS_PORTAL}/.*|N/{_VENUS_PORTAL}/((settings|platform|logger)/.*|{_LEVEL}"
        r"|.+/(Mgmt|History|Info|Settings|Devices|Interfaces)/.*|.+/(DeviceInstance|Connected|CustomName)))",
        skip_reason=_NOT_DATA,
    ),
    Convention(
        "Venus OS",
        rf"{_ANY_PREFIX}N/(?P<device>{_VENUS_PORTAL}/{_LEVEL}/\d+)/(?P<channel>.+)",
        is_scalar_only=True,
    ),
    Convention(
        "Domoticz",
        signature_keys=("idx", "nvalue"),
        device=("name", "idx"),
        metadata_pattern=r"unit|hwid|Battery|description|LastUpdate|Level(Names|Actions|OffHidden)|.*Style",
    ),
    Convention(
        "ifm IoT Core",
        signature_keys=("code", "cid", "data"),
        metadata_pattern=r"cid|data\.eventno|.*/counter\.data|.*/pd(in|out)\.data|data\.value",
    ),
    Convention("Ruuvi Gateway", signature_keys=("gw_mac", "data"), skip_reason="undecoded radio packet"),
)

# Envelope keys that also occur in custom messages. They are unwrapped only if they hold an object.
COMMON_ENVELOPE_KEYS = ("values", "fields", "decoded_payload")
GENERIC_CONVENTION = Convention("plain")

_BY_TOPIC = tuple(convention for convention in CONVENTIONS if convention.topic)
_BY_SIGNATURE = tuple(convention for convention in CONVENTIONS if convention.signature_keys)


class Route(msgspec.Struct, frozen=True):
    """The convention, device and channel prefix that are derived from a topic."""

    convention: Convention = GENERIC_CONVENTION
    device: str | None = None
    """Under `GENERIC_CONVENTION`, the whole topic. A device name in the payload then takes precedence."""
    channel: str = ""
    is_scalar: bool = False
    """Whether the payload is a single value."""


@functools.cache
def _compile_topic(convention: Convention) -> re.Pattern[str]:
    return re.compile(convention.topic)


@functools.lru_cache(maxsize=128)
def resolve_route(topic: str, *, is_scalar: bool = False) -> Route:
    for convention in _BY_TOPIC:
        if (is_scalar or not convention.is_scalar_only) and (
            match := _compile_topic(convention).fullmatch(topic)
        ):
            levels = match.groupdict()
            return Route(convention, levels.get("device"), levels.get("channel", "").replace("/", "."))
    return Route(GENERIC_CONVENTION, topic)


def resolve_scalar_route(topic: str) -> tuple[Route, str]:
    """Return the route and the channel name for a scalar payload on `topic`."""
    route = resolve_route(topic, is_scalar=True)
    device, channel = route.device, route.channel
    if not channel:
        device, _, channel = (device or "value").rpartition("/")
    return Route(route.convention, device or None, is_scalar=True), channel


def find_convention(keys: tuple[object, ...]) -> Convention:
    return next(
        (convention for convention in _BY_SIGNATURE if all(key in keys for key in convention.signature_keys)),
        GENERIC_CONVENTION,
    )
