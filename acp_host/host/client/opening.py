"""The methods that attach a client to a session: new, load, resume and fork."""

import asyncio
import os.path
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial

from acp_host.codec import Json
from acp_host.conversation import commands
from acp_host.conversation.state import State
from acp_host.host.api.turn import Purpose
from acp_host.host.client import adoption, trust
from acp_host.host.client.attachment import Attachment
from acp_host.host.client.call import Call
from acp_host.host.client.setup import set_up
from acp_host.host.client.state import ClientState
from acp_host.host.session import belonging, creation
from acp_host.host.session.hosted import HostedSession
from acp_host.protocol import errors, requests
from acp_host.protocol.capabilities import REPLAY_AFTER
from acp_host.protocol.errors import INVALID_PARAMS, RpcError
from acp_host.store.errors import StoreError
from acp_host.store.journal import new_session_id


async def new(connection: ClientState, call: Call) -> None:
    request = requests.NewSession.read(call.params, connection.lenient)
    settings, values = await _checked_settings(connection, request)
    async with connection.sessions.new() as hosted:
        attachment = connection.attach(hosted)
        try:
            set_up(attachment, request, connection.lenient)
            result = await creation.create(hosted, attachment, settings, values)
            await attachment.start_new(call, result)
        except BaseException:
            attachment.detach()
            raise


async def resume(connection: ClientState, call: Call) -> None:
    request = requests.ResumeSession.read(call.params, connection.lenient)
    settings, values = await _checked_settings(connection, request)
    async with adoption.session(connection, request.session_id, request) as hosted:
        after = _replay_after(connection, call, request, hosted.state.head)
        if not moves(connection, hosted.state, request.cwd):
            del settings["cwd"]
        if call.method == "session/resume":
            call.route = hosted.id
        async with _attaching(connection, hosted, request, settings) as attachment:
            if attachment.deferred is None:
                await creation.configure(hosted, attachment, values)
            await attachment.start(call, after, {})
        # Only now, so that the replay waits for no agent.
        if connection.lenient and attachment.deferred is None:
            with suppress(StoreError):
                if not await hosted.is_open_elsewhere():
                    await attachment.submit(commands.Prepare(), wait=False)


async def fork(connection: ClientState, call: Call) -> None:
    from acp_host.store.maintenance import fork as forking

    request = requests.ForkSession.read(call.params, connection.lenient)
    settings, values = await _checked_settings(connection, request)
    caller, fork_id = connection.peer.caller, new_session_id()
    copy = partial(
        forking.fork,
        source_id=request.session_id,
        new_id=fork_id,
        cursor_id=request.cursor_id,
        cwd=settings["cwd"],
        owner=caller.owner,
        actor=caller.name,
    )
    async with adoption.session(connection, request.session_id) as source, connection.forking:
        with errors.as_invalid_params():
            await connection.store.working(copy)
    async with connection.sessions.open(fork_id, caller) as hosted:
        hosted.creating = True
        try:
            async with _attaching(connection, hosted, request, settings) as attachment:
                purpose: Purpose | None = None
                if attachment.deferred is not None:
                    values = {}
                elif connection.backend.relays:
                    purpose = "fork" if hosted.state.turns == source.state.turns else "cut"
                result = await creation.introduce(hosted, attachment, purpose, values)
                await attachment.start(call, None, result | {"sessionId": hosted.id})
        except RpcError:
            await creation.discard(hosted)
            raise
        finally:
            hosted.creating = False


@asynccontextmanager
async def _attaching(
    connection: ClientState, hosted: HostedSession, request: requests.NewSession, settings: Json
) -> AsyncIterator[Attachment]:
    earlier, peer = connection.attachments.get(hosted.id), connection.peer
    attachment = earlier or connection.attach(hosted)
    try:
        # Opening another backend's session changes nothing in it.
        own = not peer.caller.read_only and await belonging.belongs(hosted, peer.backend_names)
        set_up(attachment, request, connection.lenient)
        attachment.deferred = None if own else settings
        if not peer.caller.read_only:
            await hosted.reopen(peer.caller.name, settings if own else None)
        yield attachment
    except BaseException:
        if earlier is None:
            attachment.detach()
        raise


def moves(connection: ClientState, state: State, cwd: str) -> bool:
    """Whether opening a session in this directory takes it there. Raises if it may not."""
    caller = connection.peer.caller
    if caller.read_only or os.path.realpath(cwd) == os.path.realpath(state.cwd):
        return False
    if caller.local and not state.busy and (connection.lenient or not os.path.isdir(state.cwd)):
        return True
    why = f"This session belongs to {state.cwd}. Open it there, or fork it into {cwd}"
    raise RpcError(INVALID_PARAMS, why)


def _replay_after(
    connection: ClientState, call: Call, request: requests.ResumeSession, head: int
) -> int | None:
    """The sequence number after which to replay: 0 for everything, None for nothing."""
    if call.method == "session/load":
        return 0
    cursor = request.replay_from if connection.version > 1 else None
    if cursor is None:
        return None
    if cursor.get("type") == "start":
        return 0
    if cursor.get("type") != REPLAY_AFTER:
        raise RpcError(INVALID_PARAMS, f"replayFrom.type must be 'start' or {REPLAY_AFTER!r}")
    seq = cursor.get("seq")
    if type(seq) is not int or not 0 <= seq <= head:
        raise RpcError(INVALID_PARAMS, f"replayFrom.seq must be an integer from 0 to {head}")
    return seq


def config_values(connection: ClientState, given: Iterable[requests.ConfigValue]) -> Json:
    values = {}
    for option in given:
        is_boolean = isinstance(option.value, bool)
        declared = option.type or ("id" if connection.version == 1 else None)
        if declared != ("boolean" if is_boolean else "id") and not connection.lenient:
            raise RpcError(
                INVALID_PARAMS, "A config value's type must be 'id' or 'boolean', to match"
            )
        values[option.config_id] = option.value
    return values


async def _checked_settings(
    connection: ClientState, request: requests.NewSession
) -> tuple[Json, Json]:
    """What to record about the session, and the config values to set."""
    directories, given = request.additional_directories or [], request.config_options or []
    if len({option.config_id for option in given}) < len(given) and not connection.lenient:
        raise RpcError(INVALID_PARAMS, "configOptions names an option twice")
    if not connection.lenient:
        _check_offered(connection, request)
    await check_directories(connection, [request.cwd, *directories])
    settings: Json = {"cwd": os.path.normpath(request.cwd), "additionalDirectories": directories}
    if prompt := request.system_prompt:
        settings["systemPrompt"] = {"mode": prompt.mode, "content": prompt.content}
    return settings, config_values(connection, given)


async def check_directories(connection: ClientState, directories: list[str]) -> None:
    caller = connection.peer.caller
    if caller.roots is not None and not caller.read_only:
        async with connection.peer.outbox.turn():
            await asyncio.to_thread(trust.check_directories, caller, directories)


def _check_offered(connection: ClientState, request: requests.NewSession) -> None:
    offered = connection.capabilities
    if request.additional_directories and not offered.additional_directories:
        raise RpcError(INVALID_PARAMS, "This agent does not take additional directories")
    servers = (request.mcp_servers or []) if connection.peer.caller.local else []
    if connection.version > 1 and len({server["name"] for server in servers}) < len(servers):
        raise RpcError(INVALID_PARAMS, "Two MCP servers have the same name")
    for server in servers:
        transport = server.get("type", "stdio" if connection.version == 1 else None)
        if transport not in offered.mcp or (transport == "sse" and connection.version > 1):
            raise RpcError(INVALID_PARAMS, f"This agent has no MCP transport {transport!r}")
        if transport == "stdio" and connection.version > 1 and not os.path.isabs(server["command"]):
            raise RpcError(INVALID_PARAMS, "An MCP server's command must be an absolute path")
    if (prompt := request.system_prompt) and prompt.mode not in offered.system_prompt:
        raise RpcError(INVALID_PARAMS, f"This agent cannot {prompt.mode} its system prompt")
