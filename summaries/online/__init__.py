"""The fixed-memory structures that a sketch updates with each batch of readings."""
