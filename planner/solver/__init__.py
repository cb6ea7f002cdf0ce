"""Chooses one candidate and its ranks for each table. The entry point is `solve.chosen_plan`."""
