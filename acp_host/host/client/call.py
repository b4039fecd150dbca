"""A client's request, which is answered exactly once."""

import asyncio
from collections.abc import Callable
from typing import Any

from acp_host.host.api.peer import Outbox
from acp_host.protocol.errors import RpcError
from acp_host.protocol.jsonrpc import Notification, Request, error_frame, result_frame


class Call:
    def __init__(
        self, message: Request | Notification, outbox: Outbox, on_done: Callable[[Call], None]
    ) -> None:
        self.message = message
        self.method = message.method
        self.params = message.params
        named = message.params.get("sessionId") if isinstance(message.params, dict) else None
        self.session_id = named if isinstance(named, str) else None
        self.route: str | None = None  # the session on whose stream the response travels
        self.done = False
        self.overtaken = False  # by a later cancel
        self.prompt_id: str | None = None  # of the prompt that it waits for
        self.cancellable: asyncio.Task[None] | None = None  # a login, or what an agent was passed
        self._outbox = outbox
        self._on_done = on_done

    def respond(self, result: Any) -> None:
        if isinstance(self.message, Request) and not self.done:
            self._outbox.put(result_frame(self.message.id, result), self.route)
        self.forget()

    def fail(self, error: RpcError) -> None:
        if isinstance(self.message, Request) and not self.done:
            self._outbox.put(error_frame(self.message.id, error), self.route)
        self.forget()

    def forget(self) -> None:
        """End it, with no answer if it has had none."""
        if not self.done:
            self.done = True
            self._on_done(self)
