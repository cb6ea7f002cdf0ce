"""The public `plan()`, `Plan`, `Statistics` and `CpSatPlanner`. This file imports nothing."""
