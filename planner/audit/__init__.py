"""Imports torchrec's plans, and compares its planner's plan with ours."""
