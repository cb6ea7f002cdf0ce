"""Explains why one table of a finished plan is sharded as it is. Start at `explanation.py`."""
