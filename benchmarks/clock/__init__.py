"""Times plans on two CPU ranks. Run it with `python -m benchmarks.clock`."""
