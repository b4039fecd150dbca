"""What each ACP method does. Returning None leaves the answer to a later event."""

import os.path
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

from acp_host.codec import Json, dumps_within
from acp_host.conversation.config import mode_option
from acp_host.conversation.events import ID_PREFIX_META
from acp_host.host import opening, trust
from acp_host.host.attachment import Attachment
from acp_host.host.call import Call
from acp_host.protocol import errors, requests
from acp_host.protocol.errors import INVALID_PARAMS, RpcError
from acp_host.protocol.jsonrpc import Notification
from acp_host.store import sessions
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.journal import new_id

if TYPE_CHECKING:
    from acp_host.host.connection import Connection

Handler = Callable[["Connection", Call], Awaitable[Any]]


async def dispatch(connection: "Connection", call: Call) -> Any:
    handlers = _V1 if connection.version == 1 else _V2
    handler = _extension if call.method.startswith("_") else handlers.get(call.method)
    if handler is None:
        raise errors.method_not_found(call.method)
    if call.session_id in connection.attachments and call.method not in _ABOUT_ANY_SESSION:
        call.route = call.session_id
    with errors.as_invalid_params():
        dumps_within(call.params)
    if connection.peer.caller.read_only and call.method not in _READING:
        raise RpcError(errors.INVALID_REQUEST, f"An auditor only reads, so cannot {call.method}")
    return await handler(connection, call)


def _attachment(connection: "Connection", session_id: str) -> Attachment:
    attachment = connection.attachments.get(session_id)
    if attachment is None:
        raise errors.session_not_found(session_id, "This connection has not opened the session")
    return attachment


async def _list(connection: "Connection", call: Call) -> Json:
    request, caller = requests.ListSessions.read(call.params), connection.peer.caller
    prefix = (request.meta or {}).get(ID_PREFIX_META)
    named = [sessions.id_begins_with(prefix)] if isinstance(prefix, str) else []
    with errors.as_invalid_params():
        page = await connection.host.store.reading(
            lambda conn: sessions.list_page(
                conn,
                *named,
                cwd=request.cwd and os.path.normpath(request.cwd),
                owner=caller.name if caller.role == "user" else None,
                archived=request.archived or "exclude",
                cursor=request.cursor,
            )
        )
    rows = []
    for info in page.sessions:
        updated_at = info.updated_at.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        row: Json = {"sessionId": info.session_id, "cwd": info.cwd, "updatedAt": updated_at}
        optional = {"title": info.title, "additionalDirectories": info.additional_directories}
        rows.append(row | _given(optional) | {"archived": info.archived_at is not None})
    return {"sessions": rows} | _given({"nextCursor": page.next_cursor})


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


async def _prompt(connection: "Connection", call: Call) -> Json | None:
    request = requests.Prompt.read(call.params)
    attachment = _attachment(connection, request.session_id)
    for block in request.prompt:
        if not connection.capabilities.takes(block):
            raise RpcError(INVALID_PARAMS, f"This agent does not take {block['type']} content")
    live, prompt_id = attachment.live, new_id("msg")
    key = request.idempotency_key if connection.version > 1 else None
    prompt = {"promptId": prompt_id, "prompt": request.prompt, "host": connection.host.id}
    call.prompt_id, attachment.prompts[prompt_id] = prompt_id, call
    live.origins[prompt_id] = attachment
    accepted = None
    try:
        accepted = await attachment.submit(
            "prompt", **prompt, **_given({"key": key, "meta": request.meta}), wait=False
        )
    finally:
        if accepted is None or accepted["promptId"] != prompt_id:
            attachment.prompts.pop(prompt_id, None)
            live.origins.pop(prompt_id, None)
    if accepted["promptId"] != prompt_id:
        assert key
        call.prompt_id = accepted["promptId"]
        attachment.retries.append(accepted["promptId"])
        connection.apart(call, _share_outcome(attachment, accepted["promptId"], key))
    return None


async def _share_outcome(attachment: Attachment, prompt_id: str, key: str) -> Json:
    """Answer a retry as the first attempt is answered."""
    live = attachment.live
    await live.changed.until(lambda: prompt_id not in live.state.held or attachment.detached)
    attachment.retries.remove(prompt_id)
    if prompt_id in live.state.held and not live.purged:
        raise _left_held()
    inserted = await live.host.store.reading(lambda c: sessions.prompt_with_key(c, live.key, key))
    if inserted != prompt_id:
        raise RpcError(errors.CANCELLED, "The prompt was cancelled before it ran")
    return {"messageId": prompt_id}


def _left_held() -> RpcError:
    return RpcError(errors.INTERNAL_ERROR, "The prompt could not be withdrawn, and may still run")


async def withdraw(connection: "Connection", call: Call) -> None:
    attachment = connection.attachments.get(call.session_id or "")
    if attachment and call.prompt_id and not call.done:
        with suppress(StoreError):  # the prompt stays held, and so its request stays open
            await attachment.submit("withdraw", prompts=[call.prompt_id], wait=False)


async def _cancel(connection: "Connection", call: Call) -> Json | None:
    session_id = requests.SessionParams.read(call.params).session_id
    if session_id not in connection.attachments:
        await _extension(connection, call)
        return None
    return await connection.attachments[session_id].submit("cancel", wait=False)


async def _set_config_option(connection: "Connection", call: Call) -> Json:
    request = requests.SetConfigOption.read(call.params)
    attachment = _attachment(connection, request.session_id)
    await attachment.submit("configure", values=opening.config_values(connection, [request]))
    return {
        "configOptions": attachment.dialect.setup(attachment.live.state).get("configOptions", [])
    }


async def _set_mode(connection: "Connection", call: Call) -> Json:
    request = requests.SetMode.read(call.params)
    attachment = _attachment(connection, request.session_id)
    mode = mode_option(attachment.live.state.config_options)
    if mode is None:
        raise RpcError(INVALID_PARAMS, "This session has no modes")
    return await attachment.submit("configure", values={mode["configId"]: request.mode_id})


async def _change(connection: "Connection", session_id: str, verb: str, **fields: Any) -> Json:
    """Run a command on a session that this connection need not have opened."""
    if attachment := connection.attachments.get(session_id):
        return await attachment.submit(verb, **fields)
    async with connection.host.session(session_id, connection.peer.caller) as live:
        return await live.submit(verb, connection.peer.caller.name, fields)


async def _set_title(connection: "Connection", call: Call) -> Json:
    request = requests.SetTitle.read(call.params)
    return await _change(connection, request.session_id, "retitle", title=request.title)


async def _archive(connection: "Connection", call: Call) -> Json:
    session_id = requests.SessionParams.read(call.params).session_id
    return await _change(connection, session_id, call.method.removeprefix("session/"))


async def _delete(connection: "Connection", call: Call) -> Json:
    with suppress(UnknownSessionError):
        await _change(connection, requests.SessionParams.read(call.params).session_id, "delete")
    return {}


async def _close(connection: "Connection", call: Call) -> Json:
    attachment = connection.attachments.get(requests.SessionParams.read(call.params).session_id)
    if attachment is not None:
        try:
            if not connection.peer.caller.read_only:
                if await attachment.leave():
                    await attachment.submit("close")
                elif waiting := [*attachment.prompts, *attachment.retries]:
                    await attachment.submit("withdraw", prompts=waiting)
        except Exception:
            for prompt in attachment.prompts.values():
                prompt.fail(_left_held())
            raise
        finally:
            attachment.detach()
    return {}


async def _status(connection: "Connection", call: Call) -> Json:
    session_id = requests.SessionParams.read(call.params).session_id
    async with connection.host.session(session_id, connection.peer.caller) as live:
        if not live.is_open:
            return {"status": "saved"}
        state = {name: v for name, v in live.state.status.items() if name != "sessionUpdate"}
        return {"status": "open"} | ({"state": state} if connection.version > 1 else {})


async def _login(connection: "Connection", call: Call) -> Json:
    offered = [method.get("methodId") for method in connection.capabilities.auth_methods]
    if not offered:
        raise errors.method_not_found(call.method)
    method_id = requests.Login.read(call.params).method_id
    if method_id not in offered:
        raise RpcError(INVALID_PARAMS, f"There is no authentication method {method_id!r}")
    return await connection.host.backend.login(connection.peer, method_id) or {}


async def _logout(connection: "Connection", call: Call) -> Json:
    if not connection.capabilities.logout:
        raise errors.method_not_found(call.method)
    return await connection.host.backend.logout(connection.peer) or {}


async def _auth_status(connection: "Connection", call: Call) -> Json:
    if not connection.capabilities.auth_status:
        raise errors.method_not_found(call.method)
    return await connection.host.backend.auth_status(connection.peer)


async def _extension(connection: "Connection", call: Call) -> None:
    """Pass a method to the backend. It may take long, so later messages do not wait for it."""
    params = {} if call.params is None else call.params
    if not isinstance(params, dict):
        raise RpcError(INVALID_PARAMS, "The params must be an object")
    trust.check_extension(connection.peer.caller, connection.capabilities, call)
    attachment = None
    if call.session_id is not None:
        parents = (a for a in connection.attachments.values() if call.session_id in a.children)
        attachment = next(parents, None) or _attachment(connection, call.session_id)

    async def pass_on() -> None:
        backend, notification = connection.host.backend, isinstance(call.message, Notification)
        if attachment is None:
            hook = backend.notified if notification else backend.call
            call.respond(await hook(connection.peer, call.method, params))
        else:
            reply = await attachment.submit(
                "call", method=call.method, params=params, notification=notification
            )
            call.respond(reply["result"])

    connection.apart(call, pass_on())


async def _cancel_item(connection: "Connection", call: Call) -> None:
    requests.SessionParams.read(call.params)
    await _extension(connection, call)


_SHARED: Final[dict[str, Handler]] = {
    "session/new": opening.new,
    "session/resume": opening.resume,
    "session/fork": opening.fork,
    "session/list": _list,
    "session/prompt": _prompt,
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
    {"session/list", "session/load", "session/resume", "session/close", "session/status"}
)
# Their responses travel on the connection's stream, even when the session is open.
_ABOUT_ANY_SESSION: Final = frozenset({"session/load", "session/fork"})
