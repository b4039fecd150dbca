"""Calls from a backend to one client: v1's files and terminals, and `_`-prefixed methods."""

from base64 import b64encode
from contextlib import suppress
from shlex import join
from typing import TYPE_CHECKING, Any

from acp_host.codec import Json
from acp_host.conversation.fold import checked_id
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.protocol.errors import METHOD_NOT_FOUND, RpcError

if TYPE_CHECKING:
    from acp_host.host.attachment import Attachment
    from acp_host.host.runner import Runner


def provider(runner: "Runner", method: str) -> "Attachment | None":
    """The client whose prompt started the turn if it serves the method, else another that does."""
    live = runner.live
    starter = live.origins.get(runner.turn.message_id) if runner.turn else None
    actor = runner.turn.actor if runner.turn else None
    for attachment in (starter, *live.attachments):
        usable = attachment and attachment.present and not attachment.detached
        if attachment and usable and attachment.peer.client.offers(method):
            caller = attachment.peer.caller
            # An admin who looks in on a user's session does not lend it their files or shell.
            if caller.owner == runner.state.owner or caller.name == actor:
                return attachment
    return None


async def request(runner: "Runner", method: str, params: Json) -> Any:
    terminal_id = str(params.get("terminalId"))
    of_terminal = method.startswith("terminal/") and method != "terminal/create"
    # The client is about to act, so what led to it is saved and sent first.
    await runner.journal.flush()
    attachment = runner.terminals.get(terminal_id) if of_terminal else provider(runner, method)
    if attachment is None or attachment.detached:
        what = f"runs terminal {terminal_id}" if of_terminal else f"offers {method}"
        raise RpcError(METHOD_NOT_FOUND, f"No attached client {what}")
    session_id = runner.live.id
    params = {"sessionId": session_id} | params
    if method == "terminal/release":
        with suppress(RpcError):
            await request(runner, "terminal/output", params)
        runner.terminals.pop(terminal_id, None)
    route = session_id if runner.live.id in attachment.connection.attachments else None
    result = await attachment.peer.request(method, params, route)
    if method.startswith("terminal/") and isinstance(result, dict):
        _record_terminal(runner, attachment, method, params, result)
    return result


def _record_terminal(
    runner: "Runner", attachment: "Attachment", method: str, params: Json, result: Json
) -> None:
    """Log what one client's terminal shows, for the other clients and for replays."""
    terminal_id = checked_id((params | result).get("terminalId"), "terminalId")
    fields: Json = {}
    if method == "terminal/create":
        runner.terminals[terminal_id] = attachment
        if isinstance(attachment.dialect, V1Dialect):
            attachment.dialect.own_terminals.add(terminal_id)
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
