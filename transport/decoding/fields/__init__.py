"""Single fields: numbers, timestamps and column roles."""
