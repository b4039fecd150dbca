"""What an agent is told when it opens a session: the client's settings, as far as it takes them."""

from acp_host.backends.agent.instance import Handshake
from acp_host.backends.agent.process import locate
from acp_host.codec import Json
from acp_host.host.turn import Session
from acp_host.protocol import to_v1


def params(session: Session, handshake: Handshake) -> Json:
    offered = handshake.capabilities
    servers = [server for server in session.mcp_servers if server["type"] in offered.mcp]
    if handshake.version == 1:
        servers = list(map(to_v1.mcp_server, servers))
    else:
        servers = [_with_absolute_command(server, session) for server in servers]
    result: Json = {"cwd": session.cwd, "mcpServers": servers}
    if session.additional_directories and offered.additional_directories:
        result["additionalDirectories"] = session.additional_directories
    if session.system_prompt and session.system_prompt["mode"] in offered.system_prompt:
        result["systemPrompt"] = session.system_prompt
    if session.meta:
        result["_meta"] = session.meta
    return result


async def report_omissions(session: Session, handshake: Handshake) -> None:
    """A session begun with another agent, or an older one, may ask for more than this one has."""
    sent = params(session, handshake)
    names = [server["name"] for server in sent["mcpServers"]]
    left_out = [
        f"the MCP server {s['name']}" for s in session.mcp_servers if s["name"] not in names
    ]
    if session.additional_directories and "additionalDirectories" not in sent:
        left_out.append("the additional directories")
    if session.system_prompt and "systemPrompt" not in sent:
        left_out.append("the system prompt")
    if left_out:
        await session.tell(f"The agent cannot take {', '.join(left_out)}, and goes on without.")


def _with_absolute_command(server: Json, session: Session) -> Json:
    found = server["type"] == "stdio" and locate(server["command"], session.env)
    return server | {"command": found} if found else server
