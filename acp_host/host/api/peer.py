"""A connected client: requests to it, and the bounded outbox that all its frames pass through."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Final

from acp_host.codec import Json
from acp_host.host.api.caller import Caller
from acp_host.protocol.capabilities import Client
from acp_host.protocol.errors import INTERNAL_ERROR, RpcError
from acp_host.protocol.jsonrpc import (
    RequestId,
    Response,
    Unanswered,
    notification_frame,
)
from acp_host.tasks import Signal

# Writes whole lines. A routed connection is also told their session, which picks an HTTP stream.
Send = Callable[[bytes, str | None], Awaitable[None]]

# The client's request that the running hook serves, for an elicitation that must name it.
serving: Final[ContextVar[RequestId]] = ContextVar("serving", default=None)

OUTBOX_BYTES: Final = 4 * 1024 * 1024
MAX_UNSENT: Final = 65_536
MAX_UNSENT_BYTES: Final = 64 * 1024 * 1024
_MAX_EARLY: Final = 100
_WRITE_BYTES: Final = 128 * 1024
_SLOWEST_RATE: Final = 64 * 1024  # bytes a second; a large frame gets that much longer


class Outbox:
    """Putting never waits. Whoever has much to send checks `full`, and reads the log later."""

    def __init__(self, routed: bool, limit: int) -> None:
        self._limit = limit  # in bytes
        self._routed = routed
        self._items: deque[tuple[bytes, str | None]] = deque()
        self._size = 0
        self._closed = False
        self._changed = Signal()
        self._turn = asyncio.Lock()

    @property
    def overflowing(self) -> bool:
        """Whether the client's requests must wait until it has read some answers."""
        return len(self._items) > MAX_UNSENT or self._size > MAX_UNSENT_BYTES

    @property
    def full(self) -> bool:
        return self._size > self._limit

    def put(self, frames: bytes, session_id: str | None = None) -> None:
        if frames and not self._closed:
            self._items.append((frames, session_id if self._routed else None))
            self._size += len(frames)
            self._changed.notify()

    async def room(self) -> None:
        await self._changed.until(lambda: self._size <= self._limit // 2)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """For work that makes a page to send: one at a time, and only while there is room."""
        async with self._turn:
            await self.room()
            yield

    def close(self) -> None:
        """Take no more, and let `drain` return once the rest is sent."""
        self._closed = True
        self._changed.notify()

    async def drain(self, send: Send, stall_timeout: float) -> None:
        items = self._items
        try:
            while True:
                await self._changed.until(lambda: items or self._closed)
                if not items:
                    return
                data, session_id = items.popleft()
                parts, size = [data], len(data)
                while items and items[0][1] == session_id:
                    if size + len(items[0][0]) > _WRITE_BYTES:
                        break
                    parts.append(items.popleft()[0])
                    size += len(parts[-1])
                async with asyncio.timeout(stall_timeout + size / _SLOWEST_RATE):
                    await send(b"".join(parts), session_id)
                self._size -= size
                self._changed.notify()
        finally:
            items.clear()
            self._size = 0
            self.close()


class Peer:
    """The client on one connection."""

    def __init__(self, caller: Caller, outbox: Outbox) -> None:
        self.caller = caller
        self.client = Client()
        self.backend_names: tuple[str, ...] = ()  # by which the log knows the backend that it has
        # Its requests whose effect a wrapped agent holds in memory alone, by what each one sets.
        self.standing: dict[str, tuple[str, Json]] = {}
        self.outbox = outbox
        self.initialized = False  # until then, nothing may be sent to it
        self.returns = False  # whether it is our relay, which goes on over a new connection
        self.listening = True  # until its input ends
        self.closed = asyncio.Event()  # set once its last request is done with
        self._early: list[bytes] = []
        self._waiting: Unanswered[Callable[[Response], None]] = Unanswered()

    async def request(self, method: str, params: Json, session_id: str | None = None) -> Any:
        """Call the client, and return its result or raise its error."""
        future: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

        def answered(response: Response) -> None:
            if not future.done():
                future.set_result(response)

        request_id = self.start_request(method, params, session_id, answered)
        try:
            return (await future).outcome()
        finally:
            self.cancel_request(request_id, session_id)

    def notify(self, method: str, params: Json, session_id: str | None = None) -> None:
        if self.initialized:
            self.outbox.put(notification_frame(method, params), session_id)
        elif len(self._early) < _MAX_EARLY:
            self._early.append(notification_frame(method, params))

    def greeted(self) -> None:
        """Its `initialize` has been answered."""
        self.initialized, early, self._early = True, self._early, []
        self.outbox.put(b"".join(early))

    def start_request(
        self,
        method: str,
        params: Json,
        session_id: str | None,
        on_response: Callable[[Response], None],
    ) -> int:
        request_id, frame = self._waiting.add(method, params, on_response)
        self.outbox.put(frame, session_id)
        if not self.listening:
            self.hang_up()
        return request_id

    def cancel_request(self, request_id: int, session_id: str | None) -> None:
        if self._waiting.pop(request_id, None):
            self.notify("$/cancel_request", {"requestId": request_id}, session_id)

    def resolve(self, response: Response) -> None:
        if on_response := self._waiting.pop(response.id, None):
            on_response(response)

    def hang_up(self) -> None:
        self.listening = False
        for request_id in list(self._waiting):
            error = RpcError(INTERNAL_ERROR, "The client disconnected before it answered")
            self.resolve(Response(request_id, None, error))
