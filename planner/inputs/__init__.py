"""Reads the user's arguments into a `Problem`."""
