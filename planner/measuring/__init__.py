"""Runs plans on real ranks, to measure or rehearse one, or to calibrate the cost model."""
