"""This process among the others that use the same database."""
