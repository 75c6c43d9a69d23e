"""Filters on parsed rows: series, units, sentinels, counters, and the joining of partial updates."""
