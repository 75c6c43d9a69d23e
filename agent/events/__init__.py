"""Rule-based event detectors (limits, silence, stuck values), and the tracker of open events."""
