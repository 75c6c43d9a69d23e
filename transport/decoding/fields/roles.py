"""Assigns each column a role (timestamp, device, label, channel or metadata) from its name and the options.

>>> [get_exclusion_reason(name) for name in ("tankTemp", "fw_version", "Wifi.Signal", "signal")]
[None, 'it is an identifier', 'it describes the link or the system', None]
"""

import functools
import re
from collections.abc import Iterable

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.options import DecodeOptions, InputKind
from transport.decoding.rows import AttributeRole
from transport.limits import MAX_INPUT_NAME_CHARS, MAX_TRACKED_CHANNELS

# These columns identify the sender, like _SENDER_ID, but only if they contain text.
_SENDER_NAME = re.compile(
    r"(sensor|probe|station|machine|meter|room|location|site|topic)(_name)?|(device|node)_name"
)
# In a long-format table with a single value column, these columns name the series.
_SERIES_NAME = re.compile(
    r"(sensor|metric|measurement|variable|parameter|tag|field|series|var|item|point|signal|channel|register"
    r"|quantity|measurand|property|attribute|data_?point)(_?(name|path|key)|_type|_label)?|name|key|path"
    r"|(value_)?type"
)
# These name the series even if they are numbers.
_SERIES_ID = re.compile(
    r"(metric|variable|parameter|tag|series|item|point|signal|channel|statistic)_?(id|index)"
    r"|ch|channel|register|alias"
)
_VALUE_NAME = re.compile(
    r"((var|tag|point|sensor|measured|numeric|float|double|v)_?)?val(ue)?|state|reading|wert|valeur|valor"
)
_UNIT_NAME = re.compile(
    r"(eng(ineering)?_)?units?|uom|unit_of_measure(ment)?|einheit|unit[ée]|unidad|eenheid"
)
_CHANNEL_UNIT_NAME = re.compile(r"(?P<subject>.+)_(?:units?|uom)")
_FLAG_NAME = re.compile(
    r"(?i)(?P<prefix>.*?[._ ])??(?:(?P<validity>(?:is_?)?(?:valid(?:ity)?|(?P<negated>questionable)))|q|qc"
    r"|(?:opc_?)?quality(?:_?(?:code|flag|detail))?|data_?integrity"
    r"|(?P<status>status(?:_?code)?(?:\.symbol)?|flag|(?:is_?)?good))"
)
# These columns describe a machine's state or hold free text. They are no key, and no grouped number.
_TEXT_NAME = re.compile(
    r"(.*_)?(status|state|mode|label|class|message|text|list|flags|codes|history|samples|raw|event|alarm)"
)
_COUNTER_CANDIDATE = re.compile(
    r"c\d+|unnamed_0|[tni]|n[or]|num|number|count|cnt|row|line|record|entry|sample|reading|step|x_value"
    r"|.*_time(_m?s)?|(sample|reading)_count|frame|msg|loop|iter(ation)?|cycle|tempo|tiempo|temps|muestra|amostra"
    r"|contador|z(ä|ae)hler|compteur|minutos|minuten|segundos|sekunden|secondes|horas|tijd|czas|waktu"
    r"|(t_)?(ms|us|s|secs?|seconds|milliseconds|mins?|minutes|hours)|"
)

# These patterns match the output of `normalize_name`: "batteryLevel (%)" becomes "battery_level".
_TIME_UNIT = "(_(utc|local|gmt|iso|unix|epoch|s|sec|seconds|ms|us|ns))*"
_TIME = re.compile(
    rf"(ts|time|(time_?)?stamp|date_?time|date|epoch|unix_?(time(stamp)?)?|utc|(utc|local|unix|iso|epoch)_time"
    rf"|(date|time)_?(utc|string)|last_(changed|updated)|(created|received|recorded|measured|observed)(_at)?|zeit(stempel)?|uhrzeit|datum|fecha|hora|heure)"
    rf"{_TIME_UNIT}"
)
_TIME_HINT = re.compile(
    r"(?<!up)(?<!up_)(?<!run)(?<!run_)time|date|datum|ymd|yyyymm|stamp|epoch|unix|^(t|c2)$|_at$"
)
_DEVICE_NAMES = ("device", "device_id", "deviceid", "sensor_id", "node", "host")
# In a log with no device column, these columns identify the sender.
_SENDER_ID = re.compile(
    r"(node|station|mote|machine|asset|entity|slave)_?id|slave(_addr(ess)?)?|mac(_address)?|dev_eui"
    r"|meter_?(id|no|nr|number|serial(_number)?)|z(ä|ae)hlernummer|ean(_code)?|mpan|mprn|nmi"
)
# Unlike an `id`, these never number the messages.
_SENDER_LABEL = re.compile(r"name|serial(_(no|number))?|sn")
_ADDRESS_NAME = re.compile(r"(unit_|sender_|src_)?(id|uid|addr|address)")
_UNNAMED_COLUMN = re.compile(r"c\d+")
TITLE_NAME = "title"
"""The name by which options and inferences refer to the lines of text above key-value lines."""
_IDENTIFIER_REASON = "it is an identifier"
_COMMENT_REASON = "it is a remark"
_EXCLUDED_NAMES = frozendict(
    {
        _IDENTIFIER_REASON: (
            r"(.*_)?(id|uuid|uid|guid|eui|mac|addr|address|imei|iccid|version|firmware|fw|ver|crc|checksum)"
            r"|(chip|node|sensor|msg|dev|device|mote|station|numeric)id|serial(_(no|number|num))?|sn|ip|port|f_?port|protocol|model|build"
            r"|table|code|((hw|sw|board)_)?rev(ision)?|(mac|adv|addr|address|msg|message|packet|device|sensor)_type|subtype|fw_.*|sw|hw"
        ),
        "it is a sequence number": (
            r"(.*_)?(seq|seq_?(no|nr|num|number)|sequence(_(no|num|number))?|f_?cnt)|nonce|index|idx|packet"
            r"|(sample|reading)_(no|nr|num|number|index)"
            r"|(msg|message|packet|pkt|frame|boot|loop|tx|rx|uplink|reset|restart|reboot|mqtt|record|row)"
            r"_?(count|counter|cnt|no|nr|num|number|index)"
        ),
        "it is a clock": (
            r"(.*_)?(up_?time|millis|micros|elapsed|time_?stamp|ts|epoch)(_.*)?|last_(seen|update)|(run|boot)_?time(_.*)?"
            r"|utc_offset.*"
            r"|time_since_.*|ticks?|year|month|day|hour|minute|second|millitm|minuto|segundo|stunde|sekunde"
        ),
        "it describes the link or the system": (
            r"(.*_)?(rssi|snr|lqi|link_?quality|heap|free_?heap|rsrp|rsrq|sinr|csq|ssid|bssid)\d?(_.*)?"
            r"|(wi_?fi|mqtt|lora|ram|fs)_.*|wi_?fi|signal_(strength|quality)|tx_?power|spreading_factor"
            r"|.*_wi_?fi_signal(_.*)?|reconnects|baud(_?rate)?"
            r"|free_?(mem|memory|ram)|mem_free|load_?avg|reset_reason|update_available|cpu_(freq|frequency|mhz)"
        ),
        _COMMENT_REASON: r"notes?|comments?|remarks?|description",
    }
)
_EXCLUSION_PATTERNS = tuple((reason, re.compile(pattern)) for reason, pattern in _EXCLUDED_NAMES.items())
_METADATA_GROUP = re.compile(
    r"wi_?fi(_sta)?|sys|mqtt|cloud|eth|ble|ws|radio|link|lora(wan)?|network|update|firmware|rx_(info|metadata)"
)
# Radio parameters if an SNR field is present. Otherwise they measure sound, mains power or a drive.
_RADIO_PARAMETER = re.compile(r"noise(_floor)?|freq(uency)?\d?|channel|sf|dr|bw|bandwidth")
_TOTAL = re.compile(
    r"(.*_)?((?<!moving_)(?<!still_)(?<!static_)(?<!move_)[ar]?energy|k_?wh|wh|kvarh|pulses|counter|odometer)"
    r"(_(\d+|[abc]|l\d|k_?wh|wh|total|today|yesterday|daily|in|out|import(ed)?|export(ed)?|returned|consumed"
    r"|produced))*"
    r"|(.*_)?(total|today|yesterday|cumulative|accumulated|lifetime|totalizer)(_(k_?wh|wh|mm|l|m3|returned))?"
    r"|(total|cumulative|accumulated|daily)_(rain|volume|water|gas|flow|lit(er|re)s|consumption|count|act).*"
    r"(?<!power)(?<!rate)|(pulse|strike|step|cycle|tip|trigger)_?(count|cnt)|rain_(mm|in)"
    r"|(run|running|operating|engine)_hours|meter_reading|z(ä|ae)hlerstand|pulse\d*"
    r"|(.*_)?(yield|energy)_?(day|today|total|month|year)|(total|(hour|dai|week|month|year)ly|event)_?(rain|yield).*"
)
# These are totals only if their values increase, since they also name the amount per interval.
_TOTAL_HINT = re.compile(
    r"e\d+|(.*_)?(yield|consumption|usage|production|generation|import|export)(_.*)?"
    r"|(.*_)?(verbrauch|bezug|einspeisung|betriebsstunden)(_.*)?"
)
# Quantities whose values can be as large as a Unix time.
_LARGE_QUANTITY = re.compile(
    r".*(byte|octet|bit|bps|mem|free|used|size|space|disk|freq|hz|ohm|resist|count).*"
)
# Quantities that may rise for a whole log, and that do not accumulate.
_RISING_QUANTITY = re.compile(
    r"(?i)(?<![a-z])(soc|position|strain|stress|height|percent|pct|bar|psi|[hkm]pa|deg_?[cf]?)(?![a-z])|[%°]"
)
_SETPOINT = re.compile(
    r"(.*_)?(set|setpoint|target|limit|max|min|threshold|sp)(_.*)?|.*(_f|tempf|fahrenheit)"
)

_TOTAL_GROUP = re.compile(r"(ret_)?aenergy|counters?|counts|totals?")
_MEASUREMENT = re.compile(
    r"(.*_)?(temp|hum|press|volt|curr|power|light|lux|soil|moist|level|flow|speed|rpm|dist|weight|vib|acc"
    r"|gyr|alt|batt|co2|pm\d|gas|wind|rain|value|adc|sensor|analog|depth|dew|heat|angle|force|load).*"
    r"|(.*_)?(rh|ph|ec|tds|uv|t?voc|[xyz])\d*(_.*)?"
)
_TEMPERATURE = re.compile(r".*(temp|ds_?18|celsius).*|(.*_)?t\d*(_[cf])?")
_LOG_WORD = re.compile(
    r"(?<![a-z_])(error|fail(ed|ure)?|fault|warn(ing)?|fatal|exception|timeout|timed|invalid|unable|cannot"
    r"|could|not|no(?= [a-z])|please|wait(ing)?|ready|done|ok|hello|welcome|found|check|retry(ing)?|attempt"
    r"|setup|begin|init[a-z]*|(re)?(boot|start|connect)(ing|ed)?|disconnected|calibrating|sending|loading"
    r"|logger|demo|example|v\d+\.\d+)(?![a-z_])",
    re.IGNORECASE,
)
_BRACKETED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[\W_]+")


class RoleResolver:
    """Selects the columns for each role. `DecodeOptions` takes precedence over the name heuristics."""

    def __init__(self, options: DecodeOptions, diagnostics: DecodeDiagnostics, input_kind: InputKind) -> None:
        self._options = options
        self._input_kind = input_kind
        self.splits_series = not options.device_column
        """Whether the columns that identify a series are appended to the device name."""
        self.is_single_payload = input_kind == "payload"
        self.detects_keys = self.splits_series and input_kind == "file"
        self.detects_live_keys = self.splits_series and input_kind == "live"
        self._row_number_column: str | None = None
        self.missing_columns = dict.fromkeys(
            filter(None, (options.time_column, options.device_column, options.label_column))
        )
        """The columns that the options name and that the input has not contained yet."""
        self._diagnostics = diagnostics
        self._ignore_pattern = _compile_wildcards(options.ignore)
        self._keep_pattern = _compile_wildcards(options.keep)
        self._hexadecimal_pattern = _compile_wildcards(options.hexadecimal)
        self.hexadecimal_columns: set[str] = set()
        """The columns of hexadecimal numbers that the options do not declare. They are not read."""
        self.rejected_keys: set[str] = set()
        """The columns whose values have shown that they are not a series key."""

    def is_declared_hexadecimal(self, name: str) -> bool:
        return self._hexadecimal_pattern.fullmatch(name) is not None

    def record_hexadecimal_column(self, name: str) -> None:
        if len(self.hexadecimal_columns) < MAX_TRACKED_CHANNELS:
            self.hexadecimal_columns.add(name)
        self._diagnostics.record_inference(
            name, "not a channel", "it holds hexadecimal numbers", "hexadecimal"
        )

    def is_kept(self, name: str) -> bool:
        return self._keep_pattern.fullmatch(name) is not None

    def is_ignored(self, name: str) -> bool:
        return self._ignore_pattern.fullmatch(name) is not None

    def find_time_columns(self, names: Iterable[str]) -> list[str]:
        if self._options.time_column:
            return self._find_by_name(self._options.time_column, names)
        return [name for name in self._exclude_overridden(names) if is_time_name(name)]

    def find_device_column(self, names: Iterable[str]) -> str | None:
        if self._options.device_column:
            return next(iter(self._find_by_name(self._options.device_column, names)), None)
        # "device.id" is the only nested name accepted: "sensor.id" may identify one of several probes.
        candidates = [
            name
            for name in self._exclude_overridden(names)
            if "." not in name.removeprefix("tags.") or name == "device.id"
        ]
        matches = {normalize_name(name.removeprefix("tags.")): name for name in candidates}
        return next((matches[word] for word in _DEVICE_NAMES if word in matches), None)

    def find_qualifier_columns(self, names: list[str], *, is_log: bool) -> list[str]:
        """Return the `names` whose values are appended to the device name to separate senders or series."""
        if not self.splits_series:
            return []
        names = [name for name in self._exclude_overridden(names) if name != self.find_label_column(names)]
        device, is_long_format = self.find_device_column(names), self._is_long_format(names)
        patterns = [_SENDER_ID, _SENDER_NAME] if is_log and (is_long_format or not device) else []
        if is_long_format:
            patterns += [_SERIES_NAME, _SERIES_ID]
        # A plain id may be a message number, but beside a value and a quality flag it is a tag's name.
        has_tag_id = is_long_format and any(map(_FLAG_NAME.fullmatch, names))
        return [
            name
            for name, word in zip(names, map(normalize_name, names), strict=True)
            if name != device
            and (any(each.fullmatch(word) for each in patterns) or (has_tag_id and word == "id"))
        ]

    def find_sender_labels(self, names: list[str]) -> list[str]:
        """Return the `names` that tell senders apart if they vary. In a file, `is_key_candidate` has them."""
        if not self.splits_series or self.detects_keys or self.find_device_column(names):
            return []
        return [
            name for name in self._exclude_overridden(names) if _SENDER_LABEL.fullmatch(normalize_name(name))
        ]

    def find_attribute_columns(self, names: list[str]) -> list[tuple[AttributeRole, str]]:
        """Return the role and name of each quality flag and unit column among `names`."""
        attributes: list[tuple[AttributeRole, str]] = []
        names = self._exclude_overridden(names)
        is_long_format = self._is_long_format(names)
        for name in names:
            if match := _FLAG_NAME.fullmatch(name):
                prefix = match["prefix"] or ""
                has_value = f"{prefix}value".lower() in map(str.lower, names) if prefix else is_long_format
                has_subject = has_value or (prefix and select_flagged_channels(name, names))
                if (match["validity"] and not prefix) or (has_value and not match["status"]):
                    attributes.append(("code", name))
                elif has_subject or not (match["status"] or name.lower().endswith("q")):
                    attributes.append(("word", name))
            elif _UNIT_NAME.fullmatch(normalize_name(name)):
                attributes.append(("variant", name))
            elif find_unit_subject(name, names):
                attributes.append(("unit", name))
        return attributes

    def is_key_candidate(self, name: str, *, is_text: bool) -> bool:
        """Return whether the column `name` may be a series key, which its values must confirm."""
        if self.detects_live_keys:
            return self.is_live_key_candidate(name) and (is_text or not _UNNAMED_COLUMN.fullmatch(name))
        reason = None if normalize_name(name) == "description" else get_exclusion_reason(name)
        return (
            self.detects_keys
            and name not in self.rejected_keys
            and bool(self._exclude_overridden([name]))
            and (
                is_key_name(name)
                or (reason is None and is_text and not _TEXT_NAME.fullmatch(normalize_name(name)))
            )
        )

    def is_live_key_candidate(self, name: str) -> bool:
        is_possible = name == TITLE_NAME or _UNNAMED_COLUMN.fullmatch(name) or is_address_name(name)
        return bool(is_possible and name not in self.rejected_keys and self._exclude_overridden([name]))

    def reject_key(self, name: str) -> None:
        if len(self.rejected_keys) < MAX_TRACKED_CHANNELS:
            self.rejected_keys.add(name)

    def record_possible_key(self, name: str) -> None:
        self._diagnostics.record_inference(
            name,
            "may identify several senders or quantities, which now share channels",
            "its values vary, and do not show whether it is a key",
            "device_column",
        )

    @staticmethod
    def _is_long_format(names: list[str]) -> bool:
        """Return whether `names` have one generic value column, and no column that names a measurement."""
        words = [normalize_name(name) for name in names if not get_exclusion_reason(name)]
        if "v" in names and not {"id", "tag", "name", "key"}.isdisjoint(names):
            words = ["value" if word == "v" else word for word in words]  # Elsewhere it is a voltage.
        other_words = [
            word for word in words if not (_VALUE_NAME.fullmatch(word) or _SERIES_NAME.fullmatch(word))
        ]
        return any(map(_VALUE_NAME.fullmatch, words)) and not any(map(is_measurement_name, other_words))

    def record_qualifier(self, name: str) -> None:
        self._diagnostics.record_inference(
            name, "names the stream", "it says where or what was measured", "ignore"
        )

    def detect_row_number(self, name: str, value: str) -> None:
        """Make the first column a counter candidate if its first `value` in a file is 0 or 1."""
        if (
            self._input_kind == "file"
            and value in ("0", "1")
            and len(name) > 1
            and not is_measurement_name(name)
        ):
            self._row_number_column = name

    def is_counter_candidate(self, name: str) -> bool:
        return (
            name == self._row_number_column or _COUNTER_CANDIDATE.fullmatch(normalize_name(name)) is not None
        )

    def find_label_column(self, names: Iterable[str]) -> str | None:
        requested_name = self._options.label_column
        return next(iter(self._find_by_name(requested_name, names)), None) if requested_name else None

    def select_channels(self, names: list[str], metadata_pattern: str) -> list[str]:
        """Return the `names` that may be channels, excluding those that match `metadata_pattern`."""
        for requested_name in self.missing_columns:
            self._diagnostics.record_inference(
                requested_name, "not found", "an option names it, and a reading came without it"
            )
        has_snr = any(normalize_name(name).endswith("snr") for name in names)
        return [name for name in names if self._is_channel(name, has_snr, metadata_pattern)]

    def _is_channel(self, name: str, has_snr: bool, metadata_pattern: str) -> bool:
        if len(name) > MAX_INPUT_NAME_CHARS:
            self._diagnostics.record_inference(
                name, "not a channel", f"its name is over {MAX_INPUT_NAME_CHARS} characters long"
            )
            return False
        if self.is_ignored(name):
            return False
        if self.is_kept(name):
            return True
        reason = get_exclusion_reason(name, has_snr=has_snr)
        if not reason and metadata_pattern and re.fullmatch(metadata_pattern, name):
            reason = "this kind of device sends it as housekeeping or as a total"
        if reason:
            self._diagnostics.record_inference(
                name,
                "not a channel",
                reason,
                "keep, or device_column" if reason == _IDENTIFIER_REASON else "keep",
            )
        return not reason

    def _find_by_name(self, requested_name: str, names: Iterable[str]) -> list[str]:
        matches = [name for name in names if name.casefold() == requested_name.casefold()]
        if matches:
            self.missing_columns.pop(requested_name, None)
        return matches

    def _exclude_overridden(self, names: Iterable[str]) -> list[str]:
        """Return the `names` that match neither the `ignore` nor the `keep` option."""
        return [name for name in names if not self.is_ignored(name) and not self.is_kept(name)]


def _compile_wildcards(patterns: tuple[str, ...]) -> re.Pattern[str]:
    # Only `*` is a wildcard, unlike in fnmatch, because brackets are common in names.
    choices = (".*".join(map(re.escape, pattern.strip().split("*"))) for pattern in patterns)
    return re.compile("|".join(choices) or "(?!)", re.IGNORECASE)


def normalize_name(name: str) -> str:
    """Return `name` in snake case, without bracketed text."""
    return _convert_to_snake_case(name[:MAX_INPUT_NAME_CHARS])


@functools.lru_cache(maxsize=512)
def _convert_to_snake_case(name: str) -> str:
    return "_".join(filter(None, _WORD_BREAK.split(_BRACKETED.sub(" ", name)))).lower()


def get_exclusion_reason(name: str, *, has_snr: bool = False) -> str | None:
    """Return why `name` is not a channel, or None. `has_snr` is true if the reading has an SNR field."""
    groups, leaf = _split_path(name)
    if any(map(_METADATA_GROUP.fullmatch, groups)) or (has_snr and _RADIO_PARAMETER.fullmatch(leaf)):
        return "it describes the link or the system"
    if _TIME.fullmatch(leaf):
        return "it is a clock"
    if leaf in _DEVICE_NAMES:
        return _IDENTIFIER_REASON
    return next((reason for reason, pattern in _EXCLUSION_PATTERNS if pattern.fullmatch(leaf)), None)


def is_time_name(name: str) -> bool:
    return _TIME.fullmatch(normalize_name(name)) is not None


def has_time_hint(name: str) -> bool:
    """Return whether `name` suggests a time. The values must confirm it: "response_time" matches too."""
    return _TIME_HINT.search(normalize_name(name)) is not None


def is_sender_id(name: str) -> bool:
    """Return whether the column `name` identifies a sender even if its values are numeric."""
    return any(pattern.fullmatch(normalize_name(name)) for pattern in (_SENDER_ID, _SERIES_ID))


def is_sender_name(name: str) -> bool:
    """Return whether the column `name` identifies a sender, at least if it holds text."""
    word = normalize_name(name)
    return word in _DEVICE_NAMES or any(pattern.fullmatch(word) for pattern in (_SENDER_ID, _SENDER_NAME))


def is_address_name(name: str) -> bool:
    """Return whether `name` denotes a sender if its values recur, as `id` and `sensor` do."""
    word = normalize_name(name)
    return any(pattern.fullmatch(word) for pattern in (_ADDRESS_NAME, _SENDER_NAME, _SENDER_LABEL))


def is_series_name(name: str) -> bool:
    return _SERIES_NAME.fullmatch(normalize_name(name)) is not None


def is_key_name(name: str) -> bool:
    """Return whether `name` denotes an identifier, a sender, a series or a unit."""
    if reason := get_exclusion_reason(name):
        return reason == _IDENTIFIER_REASON
    return any(
        pattern.fullmatch(normalize_name(name)) for pattern in (_SENDER_NAME, _SERIES_NAME, _UNIT_NAME)
    )


def is_device_name(name: str) -> bool:
    return normalize_name(name) in _DEVICE_NAMES


def is_value_name(name: str) -> bool:
    """Return whether `name` is that of a long-format table's value column, which names no quantity."""
    return _VALUE_NAME.fullmatch(normalize_name(name)) is not None


def is_text_name(name: str) -> bool:
    return _TEXT_NAME.fullmatch(normalize_name(name)) is not None and not is_value_name(name)


def is_validity_name(name: str) -> bool:
    match = _FLAG_NAME.fullmatch(name)
    return bool(match and match["validity"])


def is_negated_flag_name(name: str) -> bool:
    """Return whether true under `name` marks a bad value."""
    match = _FLAG_NAME.fullmatch(name)
    return bool(match and match["negated"])


def select_flagged_channels(name: str, channels: Iterable[str]) -> list[str]:
    """Return the `channels` that the flag `name` applies to: those of its object, or the one that it names.

    >>> [select_flagged_channels(name, ["air_temp", "air_temp2"]) for name in ("air_temp_qc", "air_quality")]
    [['air_temp'], []]
    """
    match = _FLAG_NAME.fullmatch(name)
    prefix = match["prefix"] or "" if match else ""
    subjects = normalize_name(prefix), normalize_name(f"{prefix}value")
    if prefix and not prefix.endswith("."):
        return [channel for channel in channels if normalize_name(channel) in subjects]
    if match and match["status"] and prefix:
        return [channel for channel in channels if normalize_name(channel) == subjects[1]]
    return [channel for channel in channels if channel.startswith(prefix)]


def is_state_name(name: str) -> bool:
    """Return whether the flag `name` may be a state, such as "pump_status", in which false is a value."""
    match = _FLAG_NAME.fullmatch(name)
    return bool(
        match and match["prefix"] and match["status"] and not match["status"].lower().endswith("good")
    )


def find_unit_subject(name: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` whose unit is in the column `name`: "power" for "power_unit"."""
    if not (match := _CHANNEL_UNIT_NAME.fullmatch(normalize_name(name))):
        return None
    subjects = match["subject"], f"{match['subject']}_value"
    return next((each for each in names if normalize_name(each) in subjects), None)


def is_comment_name(name: str) -> bool:
    return get_exclusion_reason(name) == _COMMENT_REASON


def is_total_name(name: str) -> bool:
    groups, leaf = _split_path(name)
    has_energy_unit = re.search(r"[(\[][kM]?Wh[)\]]", name)
    return bool(_TOTAL.fullmatch(leaf) or has_energy_unit or any(map(_TOTAL_GROUP.fullmatch, groups)))


def has_total_hint(name: str) -> bool:
    leaf = _split_path(name)[1]
    return bool(_TOTAL_HINT.fullmatch(leaf)) and not is_total_name(name) and not is_measurement_name(name)


def is_quantity_name(name: str) -> bool:
    """Return whether `name` denotes a quantity, so that a large value in it is not a timestamp."""
    if has_time_hint(name):
        return False
    is_named = is_measurement_name(name) or is_value_name(name) or is_total_name(name)
    return is_named or _LARGE_QUANTITY.fullmatch(normalize_name(name)) is not None


def may_be_unnamed_total(name: str) -> bool:
    """Return whether `name` says nothing against a running total, so that its values decide."""
    return len(name) > 1 and not (
        is_measurement_name(name)
        or is_temperature_name(name)
        or is_value_name(name)
        or _RISING_QUANTITY.search(name)
    )


def is_celsius_reading_name(name: str) -> bool:
    """Return whether the channel `name` may be a measured temperature in degrees Celsius."""
    word = normalize_name(name)
    is_possible = is_temperature_name(name) or re.fullmatch(r"c\d+", word)
    return bool(is_possible) and not _SETPOINT.fullmatch(word) and not name.endswith("F)")


def is_measurement_name(name: str) -> bool:
    return _MEASUREMENT.fullmatch(normalize_name(name)) is not None


def is_temperature_name(name: str) -> bool:
    return _TEMPERATURE.fullmatch(normalize_name(name)) is not None


def has_log_word(text: str) -> bool:
    """Return whether `text` contains a word that is common in log messages and rare in column names."""
    return _LOG_WORD.search(text) is not None


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return `names` with a numeric suffix on each duplicate: temp, temp_2."""
    suffixes: dict[str, int] = {}
    for name in names:
        unique_name = name
        while unique_name in suffixes:
            suffixes[name] += 1
            unique_name = f"{name}_{suffixes[name]}"
        suffixes[unique_name] = 1
    return list(suffixes)


def _split_path(name: str) -> tuple[list[str], str]:
    """Return the normalized parent keys and the leaf key of the dotted `name`, without list indices."""
    *groups, leaf = [normalize_name(part) for part in name.split(".") if not part.isdigit()] or [name]
    return groups, leaf
