"""The service: the subscriber, HTTP server, alert dispatcher and analysis cache, one thread each."""

import hashlib
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import uvicorn

from collector.alerts import (
    DEFAULT_DEBOUNCE_S,
    AlertDispatcher,
    create_mqtt_destination,
    create_webhook_destination,
)
from collector.analysis.cache import AnalysisCache
from collector.notifiers import create_notifiers
from collector.parameters import STREAM_METRICS
from collector.store import Store
from collector.subscriber import Subscriber, create_link
from collector.web.app import create_app
from collector.web.auth import validate_auth_settings
from collector.web.context import Services
from collector.web.stream_metrics import StreamMetrics
from transport.errors import UserError
from transport.urls import parse_broker

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 20.0
_HEARTBEAT_TIMEOUT_S = 120.0


class Collector:
    """A context manager that runs the collector's threads.

    Args:
        store: An open store. The caller closes it.
        broker_url: The MQTT broker that the gateways publish to.
        listen: The HTTP host and port. With port 0 the system picks one, which `url` contains.
        token: The secret that requests must present. Required unless the host is loopback.
        webhook_url: Where to POST alerts, in addition to publishing them over MQTT.
        notify_routes: Apprise URLs for alerts, each with an optional prefix "alarm=" or "warning=".
        public_url: The address of the pages in those alerts' links. Defaults to that of `listen`.
        max_metrics_streams: How many streams have channel and mode series in /metrics.
        alert_debounce_s: How long an alert is delayed so that later changes can be batched into it.
        shared: Whether to use an MQTT shared subscription. The default is true on PostgreSQL.

    Raises:
        UserError: A URL or `token` is invalid, or `listen` cannot be bound.
    """

    def __init__(
        self,
        store: Store,
        broker_url: str,
        *,
        listen: tuple[str, int] = ("127.0.0.1", 8080),
        token: str | None = None,
        webhook_url: str | None = None,
        notify_routes: Sequence[str] = (),
        public_url: str | None = None,
        max_metrics_streams: int = STREAM_METRICS.default_max_streams,
        alert_debounce_s: float = DEFAULT_DEBOUNCE_S,
        shared: bool | None = None,
    ) -> None:
        broker = parse_broker(broker_url)
        destinations = [create_webhook_destination(webhook_url)] if webhook_url else []
        validate_auth_settings(listen[0], token)
        self._socket = _bind_socket(*listen)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        is_wildcard = ipaddress.ip_address(host).is_unspecified
        default_public_url = f"http://{socket.gethostname()}:{port}" if is_wildcard else self.url
        try:
            destinations += create_notifiers(notify_routes, public_url or default_public_url)
        except UserError:
            self._socket.close()
            raise
        store_id = store.read_id()
        # Stable across restarts, and distinct for any two collectors that can run concurrently.
        instance_id = hashlib.sha256(f"{store_id} {socket.gethostname()} {self.url}".encode()).hexdigest()[
            :12
        ]
        self._link = create_link(
            broker,
            store_id,
            instance_id=instance_id,
            shared=not store.is_sqlite if shared is None else shared,
        )
        self.subscriber = Subscriber(store, self._link)
        cache = AnalysisCache(store)
        dispatcher = AlertDispatcher(
            store, [create_mqtt_destination(self._link), *destinations], alert_debounce_s
        )
        stream_metrics = StreamMetrics(max_metrics_streams)
        app = create_app(Services(store, cache, self.subscriber, destinations, stream_metrics), token)
        self._server = uvicorn.Server(
            uvicorn.Config(
                app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=2
            )
        )
        self._stop_event = threading.Event()
        self._thread_error: Exception | None = None
        self._threads = [
            self._create_thread("subscriber", partial(self.subscriber.run, self._stop_event)),
            self._create_thread("http", partial(self._server.run, [self._socket])),
            self._create_thread("alerts", partial(dispatcher.run, self._stop_event)),
            self._create_thread("analysis", partial(cache.run, self._stop_event)),
        ]

    def __enter__(self) -> Self:
        self._link.start()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._server.should_exit = True
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0.0, deadline_s - time.monotonic()))
        self._socket.close()

    def is_progressing(self) -> bool:
        """Return whether the subscriber's heartbeat is recent. Re-raises the exception of a failed thread."""
        if self._thread_error is not None:
            raise self._thread_error
        return time.monotonic() - self.subscriber.heartbeat_s < _HEARTBEAT_TIMEOUT_S

    def _create_thread(self, name: str, target: Callable[[], object]) -> threading.Thread:
        def run_target() -> None:
            try:
                target()
            except Exception as error:
                log.error("The collector's %s thread failed: %r", name, error)
                self._thread_error = error

        return threading.Thread(target=run_target, name=name, daemon=True)


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(
            f"Cannot listen on {host}:{port}: {cause}. Give another --listen, or for the demo another --port."
        ) from error
