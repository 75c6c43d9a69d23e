"""Delivery from a closed interval to the broker: outbox, acknowledgement, notifications, uplink budget."""
