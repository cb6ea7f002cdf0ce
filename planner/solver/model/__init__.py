"""The CP-SAT model with named ranks. `model.py` lists its constraints."""
