"""Answers about what was logged: search, export, import, verification and erasure."""
