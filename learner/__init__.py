"""The training side. It reads token IDs and never text."""
