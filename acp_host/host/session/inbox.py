"""Commands that this process has left in the inbox, for another to carry out."""

from functools import partial
from typing import Final

import anyio

from acp_host.codec import Json
from acp_host.conversation.commands import Command
from acp_host.host.cluster.node import Node
from acp_host.host.session.shared import SharedSession
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.store import coordination
from acp_host.store.errors import StoreError, UnknownSessionError

_RETRY_DELAY: Final = 0.25
_LOST: Final = RpcError(INTERNAL_ERROR, "This host was cut off, so the outcome is unknown")


class Inbox:
    def __init__(self, node: Node, shared: SharedSession) -> None:
        self._node = node
        self._shared = shared
        self._replies: dict[int, Json | None] = {}

    @property
    def unanswered(self) -> bool:
        return None in self._replies.values()

    async def send(self, command: Json) -> Json:
        shared, host = self._shared, self._node
        posting = partial(
            coordination.post, host.store.database, session=shared.key, sender=host.id
        )
        command_id = await host.store.writing(partial(posting, command=command))
        self._replies[command_id] = None
        shared.wake()

        def is_undeliverable() -> bool:
            return "to" in command and command["to"] not in shared.others

        try:
            await shared.changed.until(
                lambda: self._replies[command_id] or shared.purged or is_undeliverable()
            )
        finally:
            reply = self._replies.pop(command_id)
            host.cluster.retract(command_id)
            shared.wake()
        if reply is None and is_undeliverable():
            raise RpcError(INTERNAL_ERROR, "The client disconnected before it answered")
        return outcome(reply, shared.id)

    async def wait_to_retry(self, command: Command, error: StoreError, turn: int) -> None:
        """Raises the error, unless the command still has to reach the owner of that turn."""
        shared = self._shared
        if not command.must_arrive or isinstance(error, UnknownSessionError):
            raise error
        await anyio.sleep(_RETRY_DELAY)
        if self._node.stopping or not shared.state.busy or shared.state.turns != turn:
            raise error

    def receive(self, replies: dict[int, Json]) -> None:
        if self._replies:
            self._replies.update(item for item in replies.items() if item[0] in self._replies)
            # Also so that a call to a client notices that its host has gone.
            self._shared.changed.notify()

    def fail_all(self) -> None:
        lost = {"error": _LOST.as_json()}
        self.receive({id_: lost for id_, reply in self._replies.items() if reply is None})


def outcome(reply: Json | None, session_id: str) -> Json:
    """Return the result of a command, or raise its error."""
    if reply is None or reply.get("unknown"):
        raise UnknownSessionError(session_id)
    if "error" in reply:
        raise RpcError.from_json(reply["error"])
    result: Json = reply["result"]
    return result
