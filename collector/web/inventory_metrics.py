"""The Prometheus metrics of the gateways' inventories."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from collector.views.status import GatewaySummary
from transport.protocol.messages import Inventory

type _ValueGetter = Callable[[GatewaySummary, Inventory], float | None]

_GAUGES: tuple[tuple[str, str, _ValueGetter], ...] = (
    ("uptime_seconds", "Of the agent, while it is online.", lambda gateway, _: gateway.uptime_s),
    ("memory_bytes", "The agent's resident set size.", lambda _, each: each.host.memory_bytes),
    ("memory_budget_bytes", "The agent's memory setting.", lambda _, each: each.host.memory_budget_bytes),
    ("disk_free_bytes", "Free space for the state directory.", lambda _, each: each.host.disk_free_bytes),
    ("cpu_temperature_celsius", "Of the hottest CPU zone.", lambda _, each: each.host.cpu_temperature_c),
    ("outbox_reports", "Reports that no collector has acknowledged.", lambda _, each: each.outbox_reports),
    (
        "inventory_timestamp_seconds",
        "When these values were received.",
        lambda gateway, _: gateway.inventory_s,
    ),
)


def collect_inventory_metrics(gateways: Iterable[GatewaySummary]) -> Iterator[Metric]:
    """Yield a gauge for each value. A gateway that has not reported the value has no sample."""
    inventories = [(gateway, gateway.inventory) for gateway in gateways if gateway.inventory]
    info = GaugeMetricFamily("edgesketch_gateway_info", "Always 1.", labels=["gateway", "version"])
    for gateway, inventory in inventories:
        info.add_metric([gateway.name, inventory.version], 1)
    yield info
    for name, help_text, get_value in _GAUGES:
        gauge = GaugeMetricFamily(f"edgesketch_gateway_{name}", help_text, labels=["gateway"])
        for gateway, inventory in inventories:
            if (value := get_value(gateway, inventory)) is not None:
                gauge.add_metric([gateway.name], value)
        yield gauge
