"""A made-up calibration, of about the sizes that two CPU ranks give."""

from hardware_profiles.calibration import COLLECTIVES, Calibration, Link, Links, Steps, Terms
from planner import load_profile

LINKS = Links(world_size=2, **dict.fromkeys(COLLECTIVES, Link(latency_us=200, efficiency=0.2)))
TERMS = Terms(
    step=1e6,
    table=4e4,
    batch_output=1,
    exchanged_type=3e6,
    replicated_type=1e6,
    column_type=5e5,
    row_type=8e5,
    shard=3e4,
    bag=60,
    id=20,
    read=0.2,
    weighted_read=1.5,
    cold_row=150,
    element_state=5,
    sent_id=12,
    output=2,
    column_output=5,
    replica=4,
)


def calibrated(name="cpu", terms=TERMS, links=LINKS):
    return load_profile(name).replace(
        calibration=Calibration(links=(links,), steps=Steps(ns=terms))
    )
