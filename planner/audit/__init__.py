"""torchrec's plans: importing one, and setting that of its planner beside ours."""
