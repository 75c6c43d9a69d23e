"""The release's version. `importlib.metadata` would cost the agent memory, so a test compares the two."""

VERSION = "0.1.0"
