"""The optimizer that `Plan.make_optimizer()` builds for a sharded model."""
