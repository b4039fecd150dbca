"""A session in memory: its queue and turns, and which process runs them."""
