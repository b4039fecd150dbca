"""Speed and size, measured through real processes. Run `python -m benchmarks`."""
