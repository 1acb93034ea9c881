"""Benchmarks: `python -m benchmarks.<name>`. docs/performance.md describes each."""
