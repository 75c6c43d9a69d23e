"""The collector's SQL store: schema, ingestion, roll-ups and queries."""

from collector.store.database import Store, open_store

__all__ = ["Store", "open_store"]
