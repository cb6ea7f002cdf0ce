"""Speaks to torchrec's own planner: its arguments, its errors, its search and its plans."""
