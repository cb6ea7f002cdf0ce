"""Reads a model, its sharders and its batches."""
