"""A client's connection, and what each of its requests does."""
