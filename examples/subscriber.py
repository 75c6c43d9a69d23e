"""Print each report, using only paho-mqtt and msgpack. The format is in docs/formats.md.

python examples/subscriber.py localhost 1883
"""

import math
import struct
import sys

import msgpack
import paho.mqtt.client as mqtt


def unpack_array(code: str, data: bytes) -> list[float]:
    """Return the little-endian values in `data`, whose `struct` format character is `code`."""
    return [value for (value,) in struct.iter_unpack(f"<{code}", data)]


def decode_row_means(rows: dict) -> list[list[float]]:
    """Return the mean of each micro-cluster in `rows`, over the feature channels."""
    lows, exact = unpack_array("d", rows["lows"]), iter(unpack_array("d", rows.get("exact", b"")))
    steps = [2.0**exponent for exponent in rows["exponents"]]
    return [
        [
            next(exact) if code == 65535 else low + code * step
            for code, low, step in zip(codes, lows, steps, strict=True)
        ]
        for codes in struct.iter_unpack(f"<{len(lows)}H", rows["means"])
    ]


def print_stream_report(gateway: str, stream: dict) -> None:
    channels = stream["channels"]
    print(f"{gateway} {stream['device'] or ''}: {stream['readings']} readings")
    totals = unpack_array("d", stream["totals"])
    for index, (name, count) in enumerate(zip(channels, stream["counts"], strict=True)):
        if count:
            mean, scatter, minimum, maximum = totals[index :: len(channels)]
            sd = math.sqrt(scatter / max(count - 1, 1))
            print(f"  {name}: mean {mean:.6g}, sd {sd:.3g}, from {minimum:g} to {maximum:g}")
    for mode_id, statistics, description, name in stream.get("modes", []):
        print(f"  mode {mode_id}: {unpack_array('f', statistics)[0]:.0%}, {name or description}")
    if (rows := stream.get("rows")) and rows["exponents"]:
        weight, centre = max(zip(rows["weights"], decode_row_means(rows), strict=True))
        print(f"  heaviest row: {weight} readings at", *(f"{value:.4g}" for value in centre))
    for event in stream.get("events", []):
        print(f"  {'cleared' if 'cleared' in event else 'raised'}: {event.get('message', event['kind'])}")


def handle_message(client, userdata, message) -> None:
    report = msgpack.unpackb(message.payload)
    if report["version"] == 1:
        for stream in report["streams"]:
            print_stream_report(report["gateway"], stream)
        sys.stdout.flush()


if __name__ == "__main__":
    host, port = sys.argv[1], int(sys.argv[2])
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    # Subscribe in on_connect, because paho does not resubscribe after a reconnect.
    client.on_connect = lambda client, *_: client.subscribe("edgesketch/+/report", qos=1)
    client.on_subscribe = lambda *_: print("Waiting for reports.", flush=True)
    client.on_message = handle_message
    client.connect(host, port)
    client.loop_forever()
