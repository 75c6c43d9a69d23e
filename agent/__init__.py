"""The gateway agent. Data moves one way: inputs, streams, outbox, publisher.

`service` owns the sockets, signals and system clock. `gateway` calls each layer below it in turn and
owns every commit. The import contracts in pyproject.toml enforce the layers.
"""
