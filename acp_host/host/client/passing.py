"""The methods that go to the backend, and the changes that a wrapped agent is told of."""

from acp_host.conversation import commands
from acp_host.host.client import adoption, trust
from acp_host.host.client.attachment import Attachment
from acp_host.host.client.call import Call
from acp_host.host.client.state import ClientState
from acp_host.host.session import belonging
from acp_host.protocol import errors, held_back
from acp_host.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, RpcError
from acp_host.protocol.jsonrpc import Notification
from acp_host.store import agents
from acp_host.tasks import logger


async def pass_on(connection: ClientState, call: Call) -> None:
    """It may take long, so later messages do not wait for it."""
    params, backend = {} if call.params is None else call.params, connection.backend
    if not isinstance(params, dict):
        raise RpcError(INVALID_PARAMS, "The params must be an object")
    if backend.relays and call.method in held_back.METHODS:
        raise errors.method_not_found(call.method)
    trust.check_extension(connection.peer.caller, connection.capabilities, call)
    notification = isinstance(call.message, Notification)
    parents = (a for a in connection.attachments.values() if call.session_id in a.children)
    attachment = connection.attachments.get(call.session_id or "") or next(parents, None)
    if attachment:
        await _check_belongs(attachment)
    elif call.session_id is not None and not connection.lenient:
        raise errors.not_opened(call.session_id)

    async def in_session(attachment: Attachment) -> None:
        command = commands.Forward(call.method, params, notification)
        call.respond((await attachment.submit(command))["result"])

    async def outside() -> None:
        known = await _agent_ids(connection, call.session_id) if call.session_id else []
        hook = backend.notified if notification else backend.call
        named = {"sessionId": known[0]} if known else {}
        call.respond(await hook(connection.peer, call.method, params | named))

    task = connection.apart(call, in_session(attachment) if attachment else outside())
    call.cancellable = task if backend.relays else None


async def _check_belongs(attachment: Attachment) -> None:
    """Editors send some of these unasked, which must not take a session from its backend."""
    hosted = attachment.hosted
    if not await belonging.belongs(hosted, attachment.peer.backend_names):
        why = (
            f"This session is held with {hosted.state.settings['backend']} until you send a prompt"
        )
        raise RpcError(INVALID_PARAMS, why)


async def tell_agent(connection: ClientState, call: Call, action: str) -> None:
    """Have the agent do to its own copies of a session what the log has just recorded."""
    agent, session_id = connection.backend_agent, call.session_id or ""
    if agent is None or not agent.can(action):
        return
    for agent_id in await _agent_ids(connection, session_id):
        params = call.params | {"sessionId": agent_id}
        try:
            await connection.backend.call(connection.peer, call.method, params)
        except RpcError as error:
            if action == "delete" and error.code != errors.NOT_FOUND:
                why = f"The log has deleted this session, but the agent has not: {error.message}"
                raise RpcError(INTERNAL_ERROR, why) from None
            logger.info("The agent refused %s: %s", call.method, error.message)


async def delete_unlogged(connection: ClientState, call: Call) -> None:
    """Delete a session that only the agent has. If it cannot, the host stops listing it."""
    agent, store, session_id = connection.capabilities.agent, connection.store, call.session_id
    if not (connection.lenient and agent and session_id):
        return
    if await connection.is_taken(session_id):
        return
    if row := await adoption.listed_as(connection, session_id):
        if agent.can("delete"):
            params = call.params | {"sessionId": row["sessionId"]}
            await connection.backend.call(connection.peer, call.method, params)
        gone = {"session_id": session_id, "agent_session_id": row["sessionId"], "seq": 0}
        await store.writing(lambda conn: agents.RECORD.run(conn, agent=agent.names[0], **gone))


async def _agent_ids(connection: ClientState, session_id: str) -> list[str]:
    names = connection.peer.backend_names
    return await connection.store.reading(lambda c: agents.agent_ids(c, names, session_id))
