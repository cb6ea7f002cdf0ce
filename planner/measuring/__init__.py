"""Puts plans on a clock: measures one, or calibrates the cost model on many."""
