"""What an agent is told when it opens a session: the client's request, and the log's settings."""

from typing import Any

from acp_host.codec import Json
from acp_host.host.api.relay_session import RelaySession
from acp_host.protocol import to_v1
from acp_host.toolkit import locate
from acp_host.wrapping.instance import Instance


def params(session: RelaySession, instance: Instance) -> Json:
    offered, servers = instance.offered, session.mcp_servers[len(session.host_servers) :]
    if instance.agent.version != session.client.version:
        servers = [_in_other_version(server, session) for server in servers]
    own = [server for server in session.host_servers if server["type"] in offered.mcp]
    servers = [*(map(to_v1.mcp_server, own) if instance.agent.version == 1 else own), *servers]
    result: Json = session.extra | {"cwd": session.cwd, "mcpServers": servers}
    if session.additional_directories and offered.additional_directories:
        result["additionalDirectories"] = session.additional_directories
    if session.system_prompt and session.system_prompt["mode"] in offered.system_prompt:
        result["systemPrompt"] = session.system_prompt
    return result


async def report_omissions(session: RelaySession, instance: Instance) -> None:
    """A session begun with another agent, or an older one, may ask for more than this one has."""
    sent, left_out = params(session, instance), []
    if session.additional_directories and "additionalDirectories" not in sent:
        left_out.append("the additional directories")
    if session.system_prompt and "systemPrompt" not in sent:
        left_out.append("the system prompt")
    for server in session.host_servers:
        if server["type"] not in instance.offered.mcp:
            left_out.append(f"the MCP server {server['name']}")
    if left_out:
        await session.tell(f"The agent cannot take {' or '.join(left_out)}, and goes on without.")


def _in_other_version(server: Any, session: RelaySession) -> Any:
    if not isinstance(server, dict):
        return server
    if session.client.version > 1:
        return to_v1.mcp_server(server)
    # v2 wants a type, and a command's whole path.
    found = isinstance(server.get("command"), str) and locate(server["command"], session.env)
    return {"type": "stdio", **server} | ({"command": found} if found else {})
