"""Existing ACP agents as backends: a program, or a class written on the official Python SDK."""

from acp_host.backends.agent.sdk import SdkAgent
from acp_host.backends.agent.wrapped import WrappedAgent

__all__ = ["SdkAgent", "WrappedAgent"]
