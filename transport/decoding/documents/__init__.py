"""Structured messages: deserialization, publisher conventions and flattening."""
