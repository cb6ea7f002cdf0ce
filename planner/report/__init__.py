"""Plans as DataFrames and as text."""
