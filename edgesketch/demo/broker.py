"""An in-process MQTT broker that listens only on the loopback interface."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Iterator

from amqtt.broker import Broker


@contextlib.contextmanager
def run_embedded_broker() -> Iterator[str]:
    """Run a broker in a background thread, and yield its address as `host:port`."""
    # amqtt logs each client disconnection as an error.
    for name in ("amqtt", "transitions"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    settings = {
        "listeners": {"default": {"type": "tcp", "bind": address}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }

    async def start_broker() -> Broker:
        broker = Broker(settings)
        await broker.start()
        return broker

    loop = asyncio.new_event_loop()
    # amqtt's tasks do not catch a client's disconnection, so asyncio would print it as a traceback.
    loop.set_exception_handler(lambda *_: None)
    broker = loop.run_until_complete(start_broker())
    thread = threading.Thread(target=loop.run_forever, name="broker", daemon=True)
    thread.start()
    try:
        yield address
    finally:
        asyncio.run_coroutine_threadsafe(broker.shutdown(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
