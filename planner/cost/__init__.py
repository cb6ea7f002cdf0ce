"""Estimated time and memory of shards, many at a time."""
