"""What the benchmarks share: environments, running the contenders, and printing results."""
