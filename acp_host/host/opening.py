"""The methods that attach a client to a session: new, load, resume and fork."""

import os.path
from collections.abc import Iterable
from typing import TYPE_CHECKING

from acp_host.codec import Json
from acp_host.host import trust
from acp_host.host.attachment import Attachment
from acp_host.host.call import Call
from acp_host.host.live import LiveSession
from acp_host.protocol import errors, requests
from acp_host.protocol.capabilities import REPLAY_AFTER
from acp_host.protocol.errors import INVALID_PARAMS, RpcError
from acp_host.store import copy
from acp_host.store.journal import new_session_id

if TYPE_CHECKING:
    from acp_host.host.connection import Connection


async def new(connection: "Connection", call: Call) -> None:
    request = requests.NewSession.read(call.params)
    settings, values = _checked_settings(connection, request)
    async with connection.host.new_session() as live:
        attachment = Attachment(connection, live)
        try:
            attachment.set_up(request)
            result = await live.create(os.path.normpath(request.cwd), attachment, settings, values)
            await attachment.start_new(call, result)
        except BaseException:
            attachment.detach()
            raise


async def resume(connection: "Connection", call: Call) -> None:
    request = requests.ResumeSession.read(call.params)
    settings, values = _checked_settings(connection, request)
    caller = connection.peer.caller
    async with connection.host.session(request.session_id, caller) as live:
        after = _replay_after(connection, call, request, live.state.head)
        if not caller.read_only and os.path.realpath(request.cwd) != os.path.realpath(
            live.state.cwd
        ):
            raise RpcError(INVALID_PARAMS, f"This session belongs to {live.state.cwd}")
        if call.method == "session/resume":
            call.route = live.id
        await _attach(connection, live, call, request, settings, values, after, {})


async def fork(connection: "Connection", call: Call) -> None:
    request = requests.ForkSession.read(call.params)
    settings, values = _checked_settings(connection, request)
    host, caller, fork_id = connection.host, connection.peer.caller, new_session_id()
    async with host.session(request.session_id, caller):
        with errors.as_invalid_params():
            await host.store.writing(
                lambda conn: copy.fork(
                    host.store.database,
                    conn,
                    request.session_id,
                    fork_id,
                    cursor_id=request.cursor_id,
                    cwd=os.path.normpath(request.cwd),
                    owner=caller.owner,
                    actor=caller.name,
                )
            )
    async with host.session(fork_id, caller) as live:
        try:
            await _attach(
                connection, live, call, request, settings, values, None, {"sessionId": fork_id}
            )
        except RpcError:
            await live.discard()
            raise


async def _attach(
    connection: "Connection",
    live: LiveSession,
    call: Call,
    request: requests.NewSession,
    settings: Json,
    values: Json,
    after: int | None,
    result: Json,
) -> None:
    earlier = connection.attachments.get(live.id)
    attachment = earlier or Attachment(connection, live)
    try:
        attachment.set_up(request)
        if not connection.peer.caller.read_only:
            await live.reopen(attachment, settings, values)
        await attachment.start(call, after, result)
    except BaseException:
        if earlier is None:
            attachment.detach()
        raise


def _replay_after(
    connection: "Connection", call: Call, request: requests.ResumeSession, head: int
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


def config_values(connection: "Connection", given: Iterable[requests.ConfigValue]) -> Json:
    values = {}
    for option in given:
        is_boolean = isinstance(option.value, bool)
        declared = option.type or ("id" if connection.version == 1 else None)
        if declared != ("boolean" if is_boolean else "id"):
            raise RpcError(
                INVALID_PARAMS, "A config value's type must be 'id' or 'boolean', to match"
            )
        values[option.config_id] = option.value
    return values


def _checked_settings(connection: "Connection", request: requests.NewSession) -> tuple[Json, Json]:
    """What to record about the session, and the config values to set."""
    offered, caller = connection.capabilities, connection.peer.caller
    directories = request.additional_directories or []
    if directories and not offered.additional_directories:
        raise RpcError(INVALID_PARAMS, "This agent does not take additional directories")
    for directory in () if caller.read_only else (request.cwd, *directories):
        trust.check_directory(caller, directory)
    for server in (request.mcp_servers or ()) if caller.local else ():
        transport = server.get("type", "stdio" if connection.version == 1 else None)
        if transport not in offered.mcp or (transport == "sse" and connection.version > 1):
            raise RpcError(INVALID_PARAMS, f"This agent has no MCP transport {transport!r}")
    settings: Json = {"additionalDirectories": directories}
    if prompt := request.system_prompt:
        if prompt.mode not in offered.system_prompt:
            raise RpcError(INVALID_PARAMS, f"This agent cannot {prompt.mode} its system prompt")
        settings["systemPrompt"] = {"mode": prompt.mode, "content": prompt.content}
    return settings, config_values(connection, request.config_options or ())
