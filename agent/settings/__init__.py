"""Settings from flags and a TOML file, validated before the agent starts."""
