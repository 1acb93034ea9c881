"""Benchmarks: `python -m benchmarks.<name>`. docs/internals/performance.md describes each."""
