"""A LangGraph graph as a backend, with its checkpoints in the log."""

from acp_host.backends.langgraph.backend import LangGraphBackend

__all__ = ["LangGraphBackend"]
