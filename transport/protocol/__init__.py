"""The wire formats between boards, gateways and collectors. No I/O. docs/formats.md is the specification."""
