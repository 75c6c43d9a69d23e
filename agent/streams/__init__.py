"""Turns batches of readings into modes, events and reports, with no I/O and no system clock.

`registry.StreamRegistry` routes each batch to its device's `processor.StreamProcessor`, which holds it in
a buffer (`buffers`), passes it to an `analyzer.StreamAnalyzer`, and returns `StreamOutput` values.
"""
