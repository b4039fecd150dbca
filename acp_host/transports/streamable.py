"""ACP over Streamable HTTP: messages go up in POSTs, and come down event streams.

A connection has one stream of its own and one for each session. Events have no IDs, so a broken
stream cannot be continued without a gap. It ends the connection, and the client resumes.
"""

import asyncio
import secrets
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Final

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from acp_host.guard import Guard, Refusal, Visitor
from acp_host.host.client.connection import Connection
from acp_host.protocol import jsonrpc
from acp_host.protocol.jsonrpc import Malformed, Message
from acp_host.tasks import Signal, first_of
from acp_host.transports.metrics import Metrics

CONNECTION_HEADER: Final = "Acp-Connection-Id"
SESSION_HEADER: Final = "Acp-Session-Id"
MAX_STREAMS: Final = 1024

_JSON: Final = "application/json"
_EVENTS: Final = "text/event-stream"
_STREAM_HEADERS: Final = [
    (b"content-type", _EVENTS.encode()),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
]
_KEEP_ALIVE: Final = 15.0
_CLOSING: Final = 2.0
_BUFFER_BYTES: Final = 1024 * 1024  # for all of a connection's streams, open yet or not


@dataclass(slots=True)
class _Stream:
    waiting: list[bytes] = field(default_factory=list)
    changed: Signal = field(default_factory=Signal)


class _Link:
    """One connection, which outlives the requests that use it."""

    connection: Connection

    def __init__(self, visitor: Visitor) -> None:
        self.id = secrets.token_hex(16)
        self.visitor = visitor
        self.reading: set[str | None] = set()  # the streams that a client has open
        self.leaving = asyncio.Event()
        self.closed = asyncio.Event()
        self.changed = Signal()
        self._streams: defaultdict[str | None, _Stream] = defaultdict(_Stream)
        self._buffered = 0

    async def put(self, lines: bytes, session_id: str | None) -> None:
        self.keep(lines, session_id)
        await self.changed.until(lambda: self._buffered <= _BUFFER_BYTES)

    def keep(self, lines: bytes, session_id: str | None) -> None:
        if lines:
            stream = self._streams[session_id]
            stream.waiting.append(lines)
            self._buffered += len(lines)
            stream.changed.notify()

    async def take(self, session_id: str | None) -> bytes:
        """Wait for a stream's lines. Empty once the connection has closed and all are taken."""
        stream = self._streams[session_id]
        await stream.changed.until(lambda: stream.waiting or self.closed.is_set())
        lines = b"".join(stream.waiting)
        stream.waiting.clear()
        self._buffered -= len(lines)
        self.changed.notify()
        return lines

    def stream_ended(self, session_id: str | None) -> None:
        self.reading.discard(session_id)
        if session_id is None or session_id in self.connection.attachments:
            self.leaving.set()
        elif session_id in self._streams and not self._streams[session_id].waiting:
            del self._streams[session_id]

    def close(self) -> None:
        self.closed.set()
        for stream in self._streams.values():
            stream.changed.notify()


class Streamable:
    def __init__(self, guard: Guard, metrics: Metrics) -> None:
        self._guard = guard
        self._host = guard.host
        self._metrics = metrics
        self._links: dict[str, _Link] = {}

    async def serve(self, request: Request, visitor: Visitor, send: Send) -> None:
        if request.method == "GET":
            await self._stream(request, self._link(request, visitor), send)
            return
        if request.method == "POST":
            response = await self._post(request, visitor)
        elif request.method == "DELETE":
            link = self._link(request, visitor)
            link.leaving.set()
            await link.closed.wait()
            response = Response(status_code=202)
        else:
            response = Response(status_code=405, headers={"Allow": "GET, POST, DELETE"})
        await response(request.scope, request.receive, send)

    def _link(self, request: Request, visitor: Visitor) -> _Link:
        if CONNECTION_HEADER not in request.headers:
            raise Refusal(400, f"Send initialize first, and then its {CONNECTION_HEADER} header")
        link = self._links.get(request.headers[CONNECTION_HEADER])
        if link is None or link.visitor.token != visitor.token or link.leaving.is_set():
            raise Refusal(404, "There is no such connection on this server. Initialize a new one")
        return link

    async def _post(self, request: Request, visitor: Visitor) -> Response:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
            raise Refusal(415, f"The Content-Type must be {_JSON}")
        message = jsonrpc.parse(await self._body(request))
        if isinstance(message, Malformed):
            return Response(jsonrpc.error_frame(message.id, message.error), 400, media_type=_JSON)
        self._metrics.received.inc()
        if isinstance(message, jsonrpc.Request) and message.method == "initialize":
            if CONNECTION_HEADER in request.headers:
                raise Refusal(400, f"initialize makes a connection, so has no {CONNECTION_HEADER}")
            return await self._initialize(visitor, message)
        link = self._link(request, visitor)
        params = getattr(message, "params", None)
        named = params.get("sessionId") if isinstance(params, dict) else None
        is_routed = isinstance(named, str) and getattr(message, "method", "") != "session/options"
        if is_routed and named != request.headers.get(SESSION_HEADER):
            raise Refusal(400, f"The {SESSION_HEADER} header must match the message's sessionId")
        await link.connection.receive(message)
        return Response(status_code=202)

    async def _body(self, request: Request) -> bytes:
        limit, body = self._guard.limits.max_message_bytes, bytearray()
        too_large = Refusal(413, f"The message is over the {limit}-byte limit")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def _initialize(self, visitor: Visitor, message: Message) -> Response:
        link, opened = _Link(visitor), asyncio.Event()
        admission = ExitStack()
        admission.enter_context(self._guard.admitted(visitor))
        self._host.tasks.spawn(self._run(link, message, admission, opened))
        await first_of(opened.wait(), link.closed.wait())
        answer, _, later = (await link.take(None)).partition(b"\n")
        link.keep(later, None)
        if not answer:
            raise Refusal(503, "The connection ended before the agent was ready")
        self._metrics.sent(answer + b"\n")
        # Both SDKs read a JSON-RPC error only from a response that names a connection.
        return Response(answer, headers={CONNECTION_HEADER: link.id}, media_type=_JSON)

    async def _run(
        self, link: _Link, initialize: Message, admission: ExitStack, opened: asyncio.Event
    ) -> None:
        async def run(connection: Connection) -> None:
            await connection.receive(initialize)
            opened.set()
            with anyio.move_on_after(self._host.stall_timeout) as unread:
                await link.changed.until(lambda: None in link.reading)
            if not unread.cancelled_caught:
                await link.leaving.wait()

        with admission:
            admission.callback(link.close)
            connecting = self._host.connect(link.put, link.visitor.caller, routed=True)
            async with connecting as link.connection:
                self._links[link.id] = link
                self._metrics.opened.labels("http").inc()
                try:
                    await first_of(
                        run(link.connection),
                        link.leaving.wait(),
                        link.connection.wait_ended(),
                        link.visitor.revoked.wait(),
                    )
                finally:
                    del self._links[link.id]

    async def _stream(self, request: Request, link: _Link, send: Send) -> None:
        session_id = request.headers.get(SESSION_HEADER)
        if _EVENTS not in request.headers.get("accept", "").lower():
            raise Refusal(406, f"The Accept header must include {_EVENTS}")
        if session_id is not None and not await link.connection.can_see(session_id):
            raise Refusal(404, "There is no such session")
        if session_id in link.reading:
            raise Refusal(409, "This stream already has a reader")
        if len(link.reading) >= MAX_STREAMS:
            raise Refusal(429, f"One connection may have {MAX_STREAMS} streams")

        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def pump() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await write(b":\n\n")  # a proxy may hold back headers that come alone
            while True:
                try:
                    async with asyncio.timeout(_KEEP_ALIVE):
                        lines = await link.take(session_id)
                except TimeoutError:
                    await write(b":\n\n")
                    continue
                if not lines:
                    await write(b"", more=False)
                    return
                await write(b"data: %b\n\n" % lines[:-1].replace(b"\n", b"\n\ndata: "))
                self._metrics.sent(lines)

        async def client_left() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        async def given_up() -> None:
            await link.closed.wait()
            await asyncio.sleep(_CLOSING)

        link.reading.add(session_id)
        link.changed.notify()
        try:
            await first_of(pump(), client_left(), given_up())
        finally:
            link.stream_ended(session_id)
