"""The vocabulary of sharding, per-table rules and errors. Import them from `planner`."""
