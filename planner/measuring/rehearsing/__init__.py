"""`Plan.rehearse()`: runs a scaled-down copy of a plan beside unsharded tables."""
