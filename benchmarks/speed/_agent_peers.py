"""Peer scripts for the agent benchmark. Each prints a line when its input opens, and at its first reading.

python _agent_peers.py serial PATH COUNT [RADIUS]
python _agent_peers.py serial-scored PATH COUNT
python _agent_peers.py mqtt PORT COUNT
"""

import json
import sys

from river import cluster

# Tuned to the simulated pump: it gives few micro-clusters, which is DBSTREAM's fastest case.
RADIUS = 8.0


def read_serial(path: str, expected_count: int, radius: float = RADIUS, *, with_scores: bool = False) -> None:
    import serial

    if with_scores:
        from river.anomaly import HalfSpaceTrees

        detector = HalfSpaceTrees(seed=0)

    model, port, partial_line, reading_count = (
        cluster.DBSTREAM(radius),
        serial.Serial(path, 921_600, timeout=1),
        b"",
        0,
    )
    names = None
    print("open", flush=True)
    while reading_count < expected_count:
        *lines, partial_line = (partial_line + port.read(port.in_waiting or 1)).split(b"\n")
        for line in lines:
            if names is None:
                names = line.decode().strip().split(",")
                continue
            reading = dict(zip(names, map(float, line.split(b",")), strict=True))
            model.learn_one(reading)
            if with_scores:
                detector.score_one(reading)
                detector.learn_one(reading)
            if (reading_count := reading_count + 1) == 1:
                print("first", flush=True)


def read_mqtt(port: int, expected_count: int) -> None:
    from paho.mqtt.client import CallbackAPIVersion, Client

    model, client, reading_count = cluster.DBSTREAM(RADIUS), Client(CallbackAPIVersion.VERSION2), 0

    def learn_message(_client, _data, message) -> None:
        nonlocal reading_count
        model.learn_one(json.loads(message.payload))
        if (reading_count := reading_count + 1) == 1:
            print("first", flush=True)
        if reading_count == expected_count:
            client.disconnect()

    client.on_connect = lambda *_: client.subscribe("sensors/#")
    client.on_subscribe = lambda *_: print("open", flush=True)
    client.on_message = learn_message
    client.connect("127.0.0.1", port)
    client.loop_forever()


if __name__ == "__main__":
    kind, address, expected_count, *radius = sys.argv[1:]
    if kind.startswith("serial"):
        read_serial(address, int(expected_count), *map(float, radius), with_scores=kind == "serial-scored")
    else:
        read_mqtt(int(address), int(expected_count))
