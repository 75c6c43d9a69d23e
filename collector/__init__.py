"""The collector: deduplicates and stores reports, analyzes the fleet, and serves the results over HTTP."""
