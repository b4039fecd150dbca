"""One turn as the agent runs it: when it is over, and which user messages only echo its prompt."""

import asyncio

from acp_host.codec import Json
from acp_host.conversation.events import objects, text_of
from acp_host.protocol.errors import RpcError
from acp_host.protocol.jsonrpc import Response


class Work:
    def __init__(self, version: int, prompt: list[Json] | None = None) -> None:
        """`prompt` is None for work that the agent began by itself."""
        self.over = asyncio.Event()
        self.outcome: Json = {}  # a v1 response, or a v2 idle state
        self.error: RpcError | None = None
        self.cancelled = False
        self.echo_id: str | None = None
        self.unprompted = prompt is None
        self.turn: int | None = None  # its number in the log
        self.streams = not (self.unprompted and version == 1)  # its text needs no looking at
        self._version = version
        self._prompt = prompt or []
        self._text = text_of(self._prompt)
        self._inserted = prompt is None
        self._running = prompt is None
        self._early_idle: Json | None = None

    def end(self, outcome: Json | None = None, error: RpcError | None = None) -> None:
        if not self.over.is_set():
            self.outcome, self.error = outcome or {}, error
            self.streams = False
            self.over.set()

    async def responded(self, response: Response) -> None:
        result = response.result if isinstance(response.result, dict) else {}
        if response.error or self._version == 1:
            self.end(result, response.error)
            return
        self.echo_id, self._inserted = result.get("messageId"), True
        if self._early_idle:
            self.end(self._early_idle)

    def state_changed(self, update: Json) -> None:
        if update.get("state") != "idle":
            self._running, self._early_idle = True, None
        elif self._inserted:
            self.end(update)
        elif self._running or update.get("stopReason"):
            # The end of this turn, or of work that our prompt waits behind. The echo tells which.
            self._early_idle = update

    def is_echo(self, update: Json) -> bool:
        if self.unprompted:
            return False
        if self._version == 1:
            if self.over.is_set():
                return False
            blocks = objects([update.get("content")])
            text = text_of(blocks)
            return text in self._text if text else all(block in self._prompt for block in blocks)
        if not self._inserted and update.get("messageId") != self.echo_id:
            self.echo_id, self._early_idle = update.get("messageId"), None
        return update.get("messageId") == self.echo_id
