"""Runs a log file through the agent's stream processor, and summarizes the whole file."""
