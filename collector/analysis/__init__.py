"""Cached analysis of a time range: group modes, peer outlier scores and event scopes."""
