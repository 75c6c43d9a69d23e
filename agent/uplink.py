"""The agent's link to its broker. `check` builds it here too, so that both connect alike."""

from agent.gateway import Gateway
from agent.memory_plan import UPLINK_QUEUE_BYTES
from transport.limits import MAX_DOWNLINK_MESSAGE_BYTES
from transport.links.base import Message
from transport.links.mqtt import MqttLink
from transport.urls import Broker

_MAX_RECONNECT_DELAY_S = 60.0


def create_uplink(gateway: Gateway, broker: Broker, *, client_id_suffix: str = "") -> MqttLink:
    """Return an unstarted link to `broker`, with the will, keepalive and subscriptions of `gateway`."""
    will = gateway.will
    return MqttLink(
        broker,
        subscriptions=gateway.subscriptions,
        # With a fixed client id, the broker ends the previous connection before it accepts this one.
        client_id=f"edgesketch-{gateway.name}{client_id_suffix}",
        will=Message(will.topic, will.payload, will.retain),
        keepalive_s=gateway.keepalive_s,
        max_message_bytes=MAX_DOWNLINK_MESSAGE_BYTES,
        queue_bytes=UPLINK_QUEUE_BYTES,
        max_retry_delay_s=_MAX_RECONNECT_DELAY_S,
    )
