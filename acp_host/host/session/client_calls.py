"""Calls from a backend to one client: v1's files and terminals, and `_`-prefixed methods."""

from base64 import b64encode
from contextlib import suppress
from shlex import join
from typing import TYPE_CHECKING, Any

from acp_host.codec import Json
from acp_host.conversation.fold import checked_id
from acp_host.protocol.capabilities import Client
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.protocol.errors import METHOD_NOT_FOUND, RpcError

if TYPE_CHECKING:
    from acp_host.host.client.attachment import Attachment
    from acp_host.host.session.hosted import LiveSession
    from acp_host.host.session.runner import Runner


def lends(attachment: "Attachment", actor: str | None = None) -> bool:
    """An admin who looks in on a user's session does not lend it their files or shell."""
    caller, usable = attachment.peer.caller, attachment.present and not attachment.detached
    return usable and (caller.owner == attachment.live.state.owner or caller.name == actor)


def client_offering(
    live: "LiveSession", method: str, starter: "Attachment | None" = None, actor: str | None = None
) -> "Attachment | None":
    candidates = (each for each in (starter, *live.attachments) if each and lends(each, actor))
    return next((each for each in candidates if each.peer.client.offers(method)), None)


def provider(runner: "Runner", method: str) -> "Attachment | str | None":
    """The client whose prompt started the turn if it serves the method, else another that does.

    A client of another process is given as the ID of its host.
    """
    live, turn = runner.live, runner.turn
    starter, actor = (live.origins.get(turn.message_id), turn.actor) if turn else (None, None)
    elsewhere = (
        host_id
        for host_id, there in live.others.items()
        if there.offers is not None and Client(features=there.offers).offers(method)
    )
    return client_offering(live, method, starter, actor) or next(elsewhere, None)


def terminal_of(method: str, params: Json) -> str | None:
    """The existing terminal that a call is about, if any."""
    of_terminal = method.startswith("terminal/") and method != "terminal/create"
    return str(params.get("terminalId")) if of_terminal else None


async def request(runner: "Runner", method: str, params: Json) -> Any:
    terminal_id = terminal_of(method, params)
    # The client is about to act, so what led to it is saved and sent first.
    await runner.journal.flush()
    target = provider(runner, method) if terminal_id is None else runner.terminals.get(terminal_id)
    params = {"sessionId": runner.live.id} | params
    if method == "terminal/release":
        with suppress(RpcError):
            await request(runner, "terminal/output", params)
        runner.terminals.pop(terminal_id or "", None)
    if isinstance(target, str):
        errand = {"to": target, "method": method, "params": params}
        result = (await runner.live.posts.send(errand))["result"]
    else:
        result = await call_client(target, method, params)
    if target and method.startswith("terminal/") and isinstance(result, dict):
        _record_terminal(runner, target, method, params, result)
    return result


async def call_client(attachment: "Attachment | None", method: str, params: Json) -> Any:
    if attachment is None or attachment.detached:
        terminal_id = terminal_of(method, params)
        what = f"offers {method}" if terminal_id is None else f"runs terminal {terminal_id}"
        raise RpcError(METHOD_NOT_FOUND, f"No attached client {what}")
    session_id, dialect = attachment.live.id, attachment.dialect
    route = session_id if session_id in attachment.connection.attachments else None
    result = await attachment.peer.request(method, params, route)
    if method == "terminal/create" and isinstance(result, dict) and isinstance(dialect, V1Dialect):
        dialect.own_terminals.add(str(result.get("terminalId")))
    return result


def _record_terminal(
    runner: "Runner", target: "Attachment | str", method: str, params: Json, result: Json
) -> None:
    """Log what one client's terminal shows, for the other clients and for replays."""
    terminal_id = checked_id((params | result).get("terminalId"), "terminalId")
    fields: Json = {}
    if method == "terminal/create":
        runner.terminals[terminal_id] = target
        command, args = str(params.get("command")), list(map(str, params.get("args") or ()))
        fields = {
            "command": f"{command} {join(args)}".strip(),
            "cwd": params.get("cwd") or runner.state.cwd,
        }
    elif method == "terminal/output":
        fields = {"output": {"data": b64encode(str(result.get("output")).encode()).decode()}}
        if result.get("exitStatus"):
            fields["exitStatus"] = result["exitStatus"]
    elif method == "terminal/wait_for_exit":
        fields = {"exitStatus": result}
    if fields:
        runner.journal.add(
            {"sessionUpdate": "terminal_update", "terminalId": terminal_id, **fields}
        )
