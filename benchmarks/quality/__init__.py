"""Accuracy benchmarks of the default settings, compared with peer implementations."""
