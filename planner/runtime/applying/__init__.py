"""Applies a plan to a model."""
