"""The running ranks: their devices, their groups, and keeping them in step."""
