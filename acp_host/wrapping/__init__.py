"""The host as the client of an agent that speaks ACP. See docs/toolkit.md."""
