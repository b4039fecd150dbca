"""Deciding permission requests by rule, before any person is asked."""
