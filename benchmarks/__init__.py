"""Benchmarks against other trainers. docs/performance.md has the method and the results."""
