"""`calibrate()`: times collectives and random plans, and fits the cost model to them."""
