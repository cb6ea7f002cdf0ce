"""Gives sharded tables the weights that the unsharded ones would start with."""
