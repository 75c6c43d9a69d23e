"""The MQTT client. `MqttLink` creates a `BrokerSocket` and a `Session` for each connection attempt."""

from transport.links.mqtt.link import MqttLink

__all__ = ["MqttLink"]
