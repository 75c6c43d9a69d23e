"""Reconnecting I/O threads. Import each link from its module, so that only its own library is loaded."""
