"""What to show of a session, and in which words, for the terminal, the viewer and exports."""
