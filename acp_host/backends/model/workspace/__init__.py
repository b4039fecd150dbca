"""The model backend's own tools: reading, searching, editing and running, in a session."""
