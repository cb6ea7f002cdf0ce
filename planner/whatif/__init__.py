"""Questions about a job under other settings: sweeps, the fewest devices, and checks."""
