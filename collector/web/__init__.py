"""The HTTP interface: HTML pages, the JSON API, CSV exports and Prometheus metrics."""
