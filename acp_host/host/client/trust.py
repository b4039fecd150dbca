"""What a remote caller gets less of than the user of this machine."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

from acp_host.codec import Json, dumps
from acp_host.conversation.events import host_notice
from acp_host.host.api.caller import Caller
from acp_host.host.client.call import Call
from acp_host.protocol.capabilities import Capabilities
from acp_host.protocol.dialect import Dialect
from acp_host.protocol.errors import INVALID_PARAMS, METHOD_NOT_FOUND, RpcError
from acp_host.protocol.to_v1 import omit

_MAX_NAMES: Final = 200


def offered_to(caller: Caller, capabilities: Capabilities) -> Capabilities:
    if caller.local:
        return capabilities
    if caller.role != "admin":  # the agent's account is the operator's, and serves everyone
        capabilities = replace(capabilities, auth_methods=(), logout=False, auth_status=False)
    # The other kinds would log in on the client's machine, not on this one.
    methods = [m for m in capabilities.auth_methods if m.get("type", "agent") == "agent"]
    agent = capabilities.agent and replace(capabilities.agent, capabilities={})
    return replace(capabilities, mcp=frozenset(), auth_methods=methods, agent=agent)


def check_directories(caller: Caller, directories: Iterable[str]) -> None:
    """It asks the disk about every part of each path."""
    for directory in dict.fromkeys(directories):
        if not caller.may_work_in(directory):
            allowed = ", ".join(map(str, caller.roots or ())) or "there are none"
            raise RpcError(INVALID_PARAMS, f"{directory} is outside this host's roots: {allowed}")


def check_extension(caller: Caller, offered: Capabilities, call: Call) -> None:
    """The host cannot know what an agent's own methods do, so a user's stay in their sessions."""
    if caller.local:
        return
    if b'"mcpServers":' in dumps(call.params):
        raise RpcError(INVALID_PARAMS, "A remote client cannot give this host MCP servers")
    allowed = caller.role == "admin" or call.method in offered.public_methods
    if call.session_id is None and not allowed:
        raise RpcError(METHOD_NOT_FOUND, "Outside a session, only an admin may call this method")


def unused_servers_notice(dialect: Dialect, servers: list[Json], is_new: bool) -> bytes:
    """Editors send their MCP servers with every session, so refusing would lock their users out."""
    if not servers:
        return b""
    names = ", ".join(server["name"] for server in servers)[:_MAX_NAMES]
    text = f"This remote host does not use your MCP servers: {names}"
    # A client with no notices is told in a message, once, before there is any to confuse it with.
    notice = host_notice(text) if is_new else omit(host_notice(text), "_meta")
    return dialect.frames(notice | {"severity": "warning"})
