"""The latest broker outage. It is stored, so that all collectors and `edgesketch fleet` agree on it."""

import math
from typing import NamedTuple

from sqlalchemy import Connection, select

from collector.parameters import GATEWAY_HEALTH
from collector.store.database import Store
from collector.store.schema import broker_status


class BrokerStatus(NamedTuple):
    lost_s: float | None
    """When the latest outage began, or None if there has been none."""
    restored_s: float | None
    """When it ended, or None if it has not."""
    is_outage_alerted: bool

    @property
    def is_down(self) -> bool:
        return self.lost_s is not None and self.restored_s is None

    def get_explained_since_s(self, now_s: float) -> float:
        """Return the time from which the broker's outage explains a gateway's, or infinity if it does not."""
        is_over = (
            self.restored_s is not None and now_s >= self.restored_s + GATEWAY_HEALTH.reconnect_timeout_s
        )
        return math.inf if self.lost_s is None or is_over else self.lost_s - GATEWAY_HEALTH.broker_shutdown_s


def read_broker_status(connection: Connection) -> BrokerStatus:
    return BrokerStatus(*connection.execute(select(broker_status)).one())


def store_broker_status(store: Store, now_s: float, *, is_connected: bool) -> None:
    """Begin or end an outage, unless the stored status already agrees with `is_connected`."""
    with store.begin_read() as connection:
        status = read_broker_status(connection)
    if status.is_down != is_connected:
        return
    values: dict[str, float | None] = {"restored_s": now_s if is_connected else None}
    # An outage that begins while gateways are still reconnecting continues the previous one.
    if not is_connected and now_s < status.get_explained_since_s(now_s):
        values["lost_s"] = now_s
    with store.begin_write() as connection:
        connection.execute(broker_status.update().values(values))
