"""Timing models: how long each mode lasts, how often it recurs, and its daily and weekly schedule."""
