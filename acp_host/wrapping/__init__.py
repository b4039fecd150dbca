"""The public API for wrapping an agent that speaks ACP. See docs/toolkit.md."""

from acp_host.wrapping.backend import START_TIMEOUT, AgentBackend
from acp_host.wrapping.link import Channel, log_agent_output

__all__ = ["START_TIMEOUT", "AgentBackend", "Channel", "log_agent_output"]
