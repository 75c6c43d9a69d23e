"""Persistent state: the checkpoint policy, a write-back key-value store, and its SQLite file."""
