"""What each ACP method does. Returning None leaves the answer to a later event."""

from collections.abc import Awaitable, Callable
from typing import Any, Final

from acp_host.codec import Json, dumps_within
from acp_host.conversation import commands
from acp_host.conversation.config import mode_option
from acp_host.host.api.backend import Backend
from acp_host.host.api.peer import Peer
from acp_host.host.client import (
    adoption,
    listing,
    opening,
    options,
    passing,
    prompting,
    reattaching,
    rewinding,
)
from acp_host.host.client.call import Call
from acp_host.host.client.state import ClientState
from acp_host.protocol import errors, requests
from acp_host.protocol.errors import INVALID_PARAMS, RpcError
from acp_host.protocol.reconnecting import REATTACH
from acp_host.store.errors import UnknownSessionError

Handler = Callable[[ClientState, Call], Awaitable[Any]]


async def dispatch(connection: ClientState, call: Call) -> Any:
    handlers = _V1 if connection.version == 1 else _V2
    handler = handlers.get(call.method)
    if handler is None:
        served = call.method in _V1 or call.method == "initialize"
        if not (call.method.startswith("_") or (connection.lenient and not served)):
            raise errors.method_not_found(call.method)
        handler = passing.pass_on
    if call.session_id in connection.attachments and call.method not in _ABOUT_ANY_SESSION:
        call.route = call.session_id
    with errors.as_invalid_params():
        dumps_within(call.params)
    if connection.peer.caller.read_only and call.method not in _READING:
        raise RpcError(errors.INVALID_REQUEST, f"An auditor only reads, so cannot {call.method}")
    return await handler(connection, call)


async def _cancel(connection: ClientState, call: Call) -> Json | None:
    request = requests.SessionParams.read(call.params)
    if attachment := connection.attachments.get(request.session_id):
        return await attachment.submit(commands.Cancel(request.extra), wait=False)
    await passing.pass_on(connection, call)
    return None


async def _set_config_option(connection: ClientState, call: Call) -> Json:
    request = requests.SetConfigOption.read(call.params)
    attachment = connection.attached(request.session_id)
    values = opening.config_values(connection, [request])
    rest = await attachment.submit(commands.Configure(values, request.extra))
    shown = attachment.dialect.setup(attachment.hosted.state).get("configOptions", [])
    return rest | {"configOptions": shown}


async def _set_mode(connection: ClientState, call: Call) -> Json | None:
    request = requests.SetMode.read(call.params)
    attachment = connection.attached(request.session_id)
    if mode := mode_option(attachment.hosted.state.config_options):
        values = {mode["configId"]: request.mode_id}
        return await attachment.submit(commands.Configure(values, request.extra))
    if not connection.lenient:
        raise RpcError(INVALID_PARAMS, "This session has no modes")
    if connection.policy:
        connection.policy.check_mode(request.mode_id)
    await passing.pass_on(connection, call)
    return None


async def _set_model(connection: ClientState, call: Call) -> None:
    if not connection.backend.relays:
        raise errors.method_not_found(call.method)
    requests.SessionParams.read(call.params)
    await passing.pass_on(connection, call)


async def _change(connection: ClientState, session_id: str, command: commands.Command) -> Json:
    """Run a command on a session that this connection need not have opened."""
    if attachment := connection.attachments.get(session_id):
        return await attachment.submit(command)
    async with adoption.session(connection, session_id) as hosted:
        return await hosted.submit(command, connection.peer.caller.name)


async def _set_title(connection: ClientState, call: Call) -> Json:
    request = requests.SetTitle.read(call.params)
    result = await _change(connection, request.session_id, commands.Retitle(request.title))
    await passing.tell_agent(connection, call, "title")
    return result


async def _archive(connection: ClientState, call: Call) -> Json:
    session_id = requests.SessionParams.read(call.params).session_id
    command = commands.Archive() if call.method == "session/archive" else commands.Unarchive()
    result = await _change(connection, session_id, command)
    await passing.tell_agent(connection, call, "archive")
    return result


async def _delete(connection: ClientState, call: Call) -> Json:
    session_id, caller = requests.SessionParams.read(call.params).session_id, connection.peer.caller
    try:
        async with connection.sessions.open(session_id, caller) as hosted:
            await hosted.submit(
                commands.Delete(), caller.name, connection.attachments.get(session_id)
            )
    except UnknownSessionError:
        await passing.delete_unlogged(connection, call)
        return {}
    try:
        await passing.tell_agent(connection, call, "delete")
    except RpcError:
        if hosted.state.turns:  # agents do not keep a session that is empty
            raise
    return {}


async def _close(connection: ClientState, call: Call) -> Json:
    attachment = connection.attachments.get(requests.SessionParams.read(call.params).session_id)
    if attachment is not None:
        try:
            if not connection.peer.caller.read_only:
                if await attachment.leave() and attachment.deferred is None:
                    await attachment.submit(commands.Close())
                elif waiting := attachment.unfinished_prompts:
                    await attachment.submit(commands.Withdraw(waiting))
        except Exception:
            for prompt in attachment.prompts.values():
                prompt.fail(prompting.left_held())
            raise
        finally:
            attachment.detach()
    return {}


async def _status(connection: ClientState, call: Call) -> Json:
    session_id = requests.SessionParams.read(call.params).session_id
    async with adoption.session(connection, session_id) as hosted:
        if not hosted.is_open:
            return {"status": "saved"}
        state = {name: v for name, v in hosted.state.status.items() if name != "sessionUpdate"}
        return {"status": "open"} | ({"state": state} if connection.version > 1 else {})


async def _login(connection: ClientState, call: Call) -> Json | None:
    offered = [method.get("methodId") for method in connection.capabilities.auth_methods]
    if not offered and not connection.lenient:
        raise errors.method_not_found(call.method)
    method_id = requests.Login.read(call.params).method_id
    if method_id not in offered and not connection.lenient:
        raise RpcError(INVALID_PARAMS, f"There is no authentication method {method_id!r}")
    return await _account(connection, call, True, lambda b, peer: b.login(peer, method_id))


async def _logout(connection: ClientState, call: Call) -> Json | None:
    offered = connection.capabilities.logout
    return await _account(connection, call, offered, lambda b, peer: b.logout(peer))


async def _auth_status(connection: ClientState, call: Call) -> Json | None:
    offered = connection.capabilities.auth_status
    return await _account(connection, call, offered, lambda b, peer: b.auth_status(peer))


async def _account(
    connection: ClientState,
    call: Call,
    offered: bool,
    hook: Callable[[Backend, Peer], Awaitable[Json | None]],
) -> Json | None:
    """A wrapped agent gets the whole request, which may carry a key. It is never logged."""
    backend = connection.backend
    if not offered and not connection.lenient:
        raise errors.method_not_found(call.method)

    async def ask_backend() -> Json:
        return await hook(backend, connection.peer) or {}

    call.session_id = None
    if backend.relays:
        await passing.pass_on(connection, call)
    else:
        call.cancellable = connection.apart(call, ask_backend())
    return None


async def _cancel_item(connection: ClientState, call: Call) -> None:
    requests.SessionParams.read(call.params)
    await passing.pass_on(connection, call)


_SHARED: Final[dict[str, Handler]] = {
    "session/new": opening.new,
    "session/resume": opening.resume,
    "session/fork": opening.fork,
    "session/list": listing.list_sessions,
    "session/options": options.options,
    "session/prompt": prompting.prompt,
    requests.STEER: prompting.steer,
    requests.WITHDRAW: prompting.withdraw,
    "session/rewind": rewinding.rewind,
    requests.ADAPTERS_REWIND: rewinding.rewind_as_adapters_do,
    requests.PROMPTS: rewinding.prompts,
    REATTACH: reattaching.reattach,
    "session/cancel": _cancel,
    "session/set_config_option": _set_config_option,
    "session/set_title": _set_title,
    "session/close": _close,
    "session/delete": _delete,
    "session/archive": _archive,
    "session/unarchive": _archive,
    "session/status": _status,
    "auth/status": _auth_status,
}
_V1: Final[dict[str, Handler]] = _SHARED | {
    "session/load": opening.resume,
    "session/set_mode": _set_mode,
    "session/set_model": _set_model,
    "authenticate": _login,
    "logout": _logout,
}
_V2: Final[dict[str, Handler]] = _SHARED | {
    "tool_call/cancel": _cancel_item,
    "terminal/cancel": _cancel_item,
    "auth/login": _login,
    "auth/logout": _logout,
}
_READING: Final = frozenset(
    {
        "session/list",
        "session/load",
        "session/resume",
        "session/close",
        "session/status",
        "session/options",
        requests.PROMPTS,
        REATTACH,
    }
)
# Their responses travel on the connection's stream, even when the session is open.
_ABOUT_ANY_SESSION: Final = frozenset({"session/load", "session/fork", "session/options"})
