"""Device profiles and their catalogue. Import `Profile` and `load_profile` from `planner`."""
