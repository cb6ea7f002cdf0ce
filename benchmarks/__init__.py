"""Benchmarks against torchrec's planner. docs/benchmarks.md has the method and the results."""
