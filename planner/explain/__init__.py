"""Why one table of a finished plan lies as it does. Start at `explanation.py`."""
