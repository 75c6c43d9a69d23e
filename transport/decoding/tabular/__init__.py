"""Delimited tables: detection, header, schema and row parsing."""
