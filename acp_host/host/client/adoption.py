"""Taking a session that only a wrapped agent has into the log, when a client first uses it."""

import os.path
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from acp_host.codec import Json
from acp_host.conversation.agent_note import AgentNote
from acp_host.conversation.fold import is_id
from acp_host.host.client.agent_sessions import alias
from acp_host.host.client.attachment import Attachment
from acp_host.host.client.setup import set_up
from acp_host.host.client.state import ClientState
from acp_host.host.session import creation
from acp_host.host.session.hosted import HostedSession
from acp_host.protocol.errors import NOT_FOUND, RpcError
from acp_host.protocol.requests import NewSession
from acp_host.store import agents
from acp_host.store.errors import ConflictError


@asynccontextmanager
async def session(
    connection: ClientState,
    session_id: str,
    request: NewSession | None = None,
    agent_id: str | None = None,
) -> AsyncIterator[HostedSession]:
    """Like `Registry.open`. `request` is how the client wants it opened, if it does."""
    caller, agent = connection.peer.caller, connection.capabilities.agent
    async with AsyncExitStack() as stack:
        adopts = connection.lenient and agent and (agent.can("load") or agent.can("resume"))
        if adopts and await _is_unlogged(connection, session_id):
            may_be_alias = agent_id is None and session_id.startswith("sess_")
            if (may_be_alias or not request) and (row := await listed_as(connection, session_id)):
                agent_id = row["sessionId"]
                request = request or NewSession.read({"cwd": row["cwd"]}, lenient=True)
            if request:
                await _adopt(connection, session_id, agent_id or session_id, request, stack)
        yield await stack.enter_async_context(connection.sessions.open(session_id, caller))


@contextmanager
def stand_in(connection: ClientState, hosted: HostedSession) -> Iterator[Attachment]:
    """An attachment that is sent nothing. It tells the backend which client it serves."""
    attachment = connection.attach(hosted)
    try:
        yield attachment
    finally:
        attachment.detach()


async def listed_as(connection: ClientState, session_id: str) -> Json | None:
    """The agent's row for what the host lists under this ID."""
    agent = connection.capabilities.agent
    if not (agent and agent.can("list")):
        return None
    rows, name = await connection.agent_sessions.promptly({}, first_page=True), agent.names[0]
    aliased = (row for agent_id, row in rows.items() if alias(name, agent_id) == session_id)
    return rows.get(session_id) or next(aliased, None)


async def _is_unlogged(connection: ClientState, session_id: str) -> bool:
    if await _settled(connection, session_id) or not is_id(session_id):
        return False
    if await connection.is_taken(session_id):
        await _settled(connection, session_id)
        return False
    return True


async def _adopt(
    connection: ClientState,
    session_id: str,
    agent_id: str,
    request: NewSession,
    stack: AsyncExitStack,
) -> None:
    """The session stays in memory, and open in the agent, for as long as `stack`."""
    await _refuse_a_second_copy(connection, session_id, agent_id)
    if await _settled(connection, session_id):
        return
    hosted = await stack.enter_async_context(connection.sessions.new(session_id))
    note = AgentNote(session_id, connection.peer.backend_names[0], agent_id, 0)
    settings: Json = {"cwd": os.path.normpath(request.cwd)}
    settings["additionalDirectories"] = request.additional_directories or []
    with stand_in(connection, hosted) as attachment:
        set_up(attachment, request, connection.lenient)
        try:
            await creation.create(hosted, attachment, settings, {}, note)
        except ConflictError:  # another process has just adopted it
            del connection.sessions[session_id]


async def _settled(connection: ClientState, session_id: str) -> bool:
    """Whether the session is in memory, once any adoption that is under way has ended."""
    if hosted := connection.sessions.get(session_id):
        await hosted.changed.until(lambda: not hosted.creating)
    return hosted is not None


async def _refuse_a_second_copy(connection: ClientState, session_id: str, agent_id: str) -> None:
    names = connection.peer.backend_names
    known = await connection.store.reading(lambda conn: agents.session_ids(conn, names, [agent_id]))
    if (logged := known.get(agent_id, session_id)) != session_id:
        why = f"The log has this session as {logged}: open it from the list"
        async with connection.sessions.open(logged, connection.peer.caller):  # unless it is deleted
            raise RpcError(NOT_FOUND, why)
