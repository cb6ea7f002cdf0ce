"""Pooling factors and access skew, collected from real batches."""
