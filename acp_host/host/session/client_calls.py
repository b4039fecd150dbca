"""Calls from a backend to one client: v1's files and terminals, and `_`-prefixed methods."""

from contextlib import suppress
from shlex import join
from typing import Any

from acp_host.codec import Json
from acp_host.conversation.fold import checked_id, encode_output
from acp_host.host.api.turn import Turn
from acp_host.host.session.inbox import Inbox
from acp_host.host.session.shared import SharedSession, Subscriber
from acp_host.protocol.capabilities import Client
from acp_host.protocol.errors import METHOD_NOT_FOUND, RpcError
from acp_host.store.journal import Journal


def client_offering(
    shared: SharedSession, method: str, starter: Subscriber | None = None, actor: str | None = None
) -> Subscriber | None:
    candidates = (each for each in (starter, *shared.attachments) if each and each.lends(actor))
    return next((each for each in candidates if each.peer.client.offers(method)), None)


def terminal_of(method: str, params: Json) -> str | None:
    """The existing terminal that a call is about, if any."""
    of_terminal = method.startswith("terminal/") and method != "terminal/create"
    return str(params.get("terminalId")) if of_terminal else None


async def call_client(attachment: Subscriber | None, method: str, params: Json) -> Any:
    if attachment is None or attachment.detached:
        terminal_id = terminal_of(method, params)
        what = f"offers {method}" if terminal_id is None else f"runs terminal {terminal_id}"
        raise RpcError(METHOD_NOT_FOUND, f"No attached client {what}")
    return await attachment.call(method, params)


class ClientCalls:
    """A client of another process is given as the ID of its host."""

    def __init__(self, shared: SharedSession, inbox: Inbox, journal: Journal) -> None:
        self._shared = shared
        self._inbox = inbox
        self._journal = journal
        self._terminals: dict[str, Subscriber | str] = {}  # and the client that runs each

    def provider(self, method: str, turn: Turn | None) -> Subscriber | str | None:
        """The client whose prompt began the turn if it serves the method, else another."""
        shared = self._shared
        starter, actor = (shared.origins.get(turn.message_id), turn.actor) if turn else (None, None)
        elsewhere = (
            host_id
            for host_id, there in shared.others.items()
            if there.offers is not None and Client(features=there.offers).offers(method)
        )
        return client_offering(shared, method, starter, actor) or next(elsewhere, None)

    async def request(self, method: str, params: Json, turn: Turn | None) -> Any:
        terminal_id = terminal_of(method, params)
        # The client is about to act, so what led to it is saved and sent first.
        await self._journal.flush()
        is_new = terminal_id is None
        target = self.provider(method, turn) if is_new else self._terminals.get(terminal_id or "")
        params = {"sessionId": self._shared.id} | params
        if method == "terminal/release":
            with suppress(RpcError):
                await self.request("terminal/output", params, turn)
            self._terminals.pop(terminal_id or "", None)
        if isinstance(target, str):
            call = {"to": target, "method": method, "params": params}
            result = (await self._inbox.send(call))["result"]
        else:
            result = await call_client(target, method, params)
        if target and method.startswith("terminal/") and isinstance(result, dict):
            self._record_terminal(target, method, params, result)
        return result

    def _record_terminal(
        self, target: Subscriber | str, method: str, params: Json, result: Json
    ) -> None:
        """Log what one client's terminal shows, for the other clients and for replays."""
        terminal_id = checked_id((params | result).get("terminalId"), "terminalId")
        fields: Json = {}
        if method == "terminal/create":
            self._terminals[terminal_id] = target
            command, args = str(params.get("command")), list(map(str, params.get("args") or ()))
            fields = {
                "command": f"{command} {join(args)}".strip(),
                "cwd": params.get("cwd") or self._journal.state.cwd,
            }
        elif method == "terminal/output":
            fields = {"output": {"data": encode_output(str(result.get("output")))}}
            if result.get("exitStatus"):
                fields["exitStatus"] = result["exitStatus"]
        elif method == "terminal/wait_for_exit":
            fields = {"exitStatus": result}
        if fields:
            update = {"sessionUpdate": "terminal_update", "terminalId": terminal_id}
            self._journal.add(update | fields)
