"""Stream summaries, clustering and novelty scoring, on numpy alone. No I/O, clock or threads."""
