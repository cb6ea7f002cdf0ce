"""Every legal way to place each table, with its price, and why the others are not."""
