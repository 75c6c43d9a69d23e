"""CPU time and memory benchmarks, compared with peer implementations."""
