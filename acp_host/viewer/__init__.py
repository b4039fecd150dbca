"""Read-only pages that show what agents did, and who allowed it."""
