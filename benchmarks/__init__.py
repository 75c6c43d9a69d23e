"""Speed and quality benchmarks, with peer implementations for comparison."""
