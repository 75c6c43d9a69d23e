"""Measures usage from each reading: its mode, its time and its running totals."""
