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
        self.inserted = asyncio.Event()  # whether the agent has taken our latest prompt
        self.unprompted = prompt is None
        self.turn: int | None = None  # its number in the log
        self.streams = not (self.unprompted and version == 1)  # its text needs no looking at
        self._version = version
        self._prompt = prompt or []
        self._text = text_of(self._prompt)
        self._echo_ids: set[object] = set()
        self._is_steering = False
        self._running = prompt is None
        self._early_idle: Json | None = None
        if prompt is None or version == 1:
            self.inserted.set()

    def end(self, outcome: Json | None = None, error: RpcError | None = None) -> None:
        if not self.over.is_set():
            self.outcome, self.error = outcome or {}, error
            self.streams = False
            self.over.set()

    def steering(self) -> None:
        """A v2 agent is being sent another prompt. If that begins new work, it is still this."""
        self._is_steering = True
        self.inserted.clear()

    async def responded(self, response: Response) -> None:
        result = response.result if isinstance(response.result, dict) else {}
        if self._version == 1 or (response.error and not self._is_steering):
            self.end(result, response.error)
            return
        if (
            self._is_steering
            and not response.error
            and result.get("messageId") not in self._echo_ids
        ):
            self._early_idle = None  # which came before the agent took it
        self._echo_ids.add(result.get("messageId"))
        self.inserted.set()
        if self._early_idle:
            self.end(self._early_idle)

    def state_changed(self, update: Json) -> None:
        if update.get("state") != "idle":
            self._running, self._early_idle = True, None
        elif self.inserted.is_set() or (self._is_steering and self.cancelled):
            self.end(update)
        elif self._running or update.get("stopReason"):
            # The end of this turn, or of work that our prompt waits behind. The echo tells which.
            self._early_idle = update

    def is_echo(self, update: Json) -> bool:
        if self._version == 1:
            if self.unprompted or self.over.is_set():
                return False
            blocks = objects([update.get("content")])
            text = text_of(blocks)
            return text in self._text if text else all(block in self._prompt for block in blocks)
        if not self.inserted.is_set() and update.get("messageId") not in self._echo_ids:
            self._echo_ids.add(update.get("messageId"))
            self._early_idle = None
        return update.get("messageId") in self._echo_ids
