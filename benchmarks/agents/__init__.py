"""The programs that are measured. Each takes its orders as JSON in the prompt."""
