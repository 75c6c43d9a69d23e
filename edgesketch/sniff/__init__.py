"""Samples a source, and reports its devices, its channels and suggested settings."""
