"""Uses the order of the readings as evidence for modes, beside their density."""
