"""Chooses one candidate and its ranks for each table. `search.solve` is the way in."""
