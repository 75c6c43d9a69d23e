"""Usage: the time, transitions, dwell times and running totals of each mode."""
