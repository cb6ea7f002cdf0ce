"""Every legal way to shard each table, with its costs, and why the other ways are not legal."""
