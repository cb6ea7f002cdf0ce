"""Finds or starts the ranks that a measurement, a rehearsal or a calibration runs on."""
