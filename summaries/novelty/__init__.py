"""Novelty scoring: how far a reading lies from the readings that a sketch has learned."""
