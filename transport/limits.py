"""Size limits on sensor input, streams and protocol messages. They bound memory use on untrusted input."""

# Sensor input, enforced by the decoders.

MAX_LINE_BYTES = 64 * 1024
MAX_SENSOR_MESSAGE_BYTES = 64 * 1024
MAX_FRAME_BYTES = 8192
"""Size of a COBS-encoded serial frame, without its delimiters."""
MAX_NESTING_DEPTH = 16
MAX_MESSAGE_ELEMENTS = 2048
"""Number of objects and lists, or of lines, in one sensor message."""
MAX_READING_CHANNELS = 1024
"""Number of channels in one decoded reading."""
MAX_INPUT_NAME_CHARS = 200
"""Length of a decoded device or channel name."""
MAX_LIST_LENGTH = 64
"""A longer list of numbers is treated as a waveform or an image, and is not split into channels."""
MAX_HELD_DEVICES = 1024
"""Number of devices on one source that use sample and hold, because they send one value per topic."""
MAX_TRACKED_CHANNELS = 4096
# An entry of `Bindings` takes about 110 bytes. All live sources of a gateway share one instance.
MAX_LIVE_BINDINGS_BYTES, MAX_FILE_BINDINGS_BYTES = 192 * 1024, 768 * 1024
"""Number of channels, over all devices, for which one decoding stage keeps state."""

# Streams, enforced by the agent. Within these limits a stream's totals always fit in one report.

MAX_STREAM_CHANNELS = 256
MAX_STREAM_COUNTERS = 16
"""Number of running totals."""
MAX_STREAM_NAMES_BYTES = 32_000
"""Total UTF-8 size of a stream's names."""

# Protocol messages, enforced by the receiver. docs/formats.md lists them.

MAX_PAYLOAD_BYTES = 64_000
MAX_PAYLOAD_STREAMS_BYTES = MAX_PAYLOAD_BYTES - 5000
"""Total size of the stream reports in one payload. The rest is reserved for its header and counters."""
MAX_GATEWAY_NAME_BYTES = 64
MAX_WIRE_NAME_CHARS = 256
"""Length of any name or id in a message."""
MAX_TEXT_CHARS = 1000
"""Length of an event message, a mode description or a problem description."""
MAX_COUNT = 2**53
"""Upper bound of every count. float64 represents all integers up to this value exactly."""
MAX_REPORT_READINGS = 10**12
"""Readings in one stream report. A store can sum millions of such counts in 64 bits."""
MAX_REPORT_CHANNELS = 1024
MAX_REPORT_MODES = 256
MAX_REPORT_MODE_COUNTS = 4 * MAX_REPORT_MODES
"""Entries in a stream report's `mode_readings`."""
MAX_REPORT_USAGE_ENTRIES = 1024
"""Entries in each list of a stream report's `usage`."""
MAX_REPORT_EVENTS = 256
MAX_REPORT_COUNTERS = 64
MAX_EVENT_SAMPLES = 16
MAX_CAPTURE_READINGS, MAX_CAPTURE_CHANNELS = 1024, 16
MAX_QUERY_REPORT_IDS = 256
MAX_QUERY_RUNS = 2048
MAX_QUERY_SPANS = 64
MAX_MERGED_RANGES = 128
"""Original sequence ranges in a stream report that merges several runs."""
MAX_STATUS_PROBLEMS = 16
MAX_COMMANDS = 64
MAX_REMOTE_LIMITS = 64
MAX_REMOTE_SETTINGS_BYTES = 12_000
"""The limits, and the JSON size, of one stream's remote settings."""
MIN_TIMESTAMP_S, MAX_TIMESTAMP_S = -62e9, 253e9
"""Unix times within the range of `datetime`, years 1 to 9999, less a margin."""

# MQTT payloads that a link accepts. A larger one is discarded as it arrives.

DEFAULT_MQTT_MESSAGE_BYTES = 128 * 1024
MAX_DOWNLINK_MESSAGE_BYTES = 64 * 1024
"""Size of a message from the broker to a gateway."""
