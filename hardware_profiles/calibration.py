"""Coefficients that were fitted to a clock."""

from constraints.schema import Frozen


class Calibration(Frozen):
    # What each sharding type that a collection uses costs every rank.
    type_ms: float = 0.0
