"""ACP over a WebSocket: one JSON-RPC message in each text message."""

import secrets
from contextlib import suppress
from typing import Final

import anyio
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from acp_host.guard import Guard, Visitor
from acp_host.host.client.connection import Connection
from acp_host.protocol import jsonrpc, reconnecting
from acp_host.tasks import first_of
from acp_host.transports.metrics import Metrics

# An ASGI extension of `acp-host serve`, and its message: many lines, in one write to the socket.
SEND_LINES: Final = "acp_host.send_lines"
_SUBPROTOCOL: Final = "acp"
_CLOSING: Final = 2.0  # seconds; a client that has stopped reading never takes the close frame

_Close = tuple[int, str]


async def serve_websocket(
    guard: Guard, metrics: Metrics, visitor: Visitor, scope: Scope, receive: Receive, send: Send
) -> None:
    host, limit = guard.host, guard.limits.max_message_bytes
    batches = SEND_LINES in (scope.get("extensions") or ())
    returns = reconnecting.HEADER in Headers(scope=scope)

    async def send_lines(lines: bytes, session_id: str | None) -> None:
        if batches:
            await send({"type": SEND_LINES, "lines": lines})
        else:
            for line in lines[:-1].decode().split("\n"):
                await send({"type": "websocket.send", "text": line})
        metrics.sent(lines)

    async def read(connection: Connection) -> _Close:
        while (event := await receive())["type"] == "websocket.receive":
            frame = event.get("bytes") or (event.get("text") or "").encode()
            if len(frame) > limit:
                return 1009, f"The message is over the {limit}-byte limit"
            if event.get("bytes") == b"":
                # The relay's input has ended, and a WebSocket cannot be half closed.
                await first_of(finish(connection), receive())
                break
            if event.get("bytes"):
                continue  # the protocol has only text frames
            metrics.received.inc()
            await connection.receive(jsonrpc.parse(frame))
        return 1000, ""

    async def finish(connection: Connection) -> None:
        await connection.finish()
        connection.peer.outbox.close()
        await connection.wait_ended()

    async def ended(connection: Connection) -> _Close:
        await connection.wait_ended()
        if host.stopping or host.draining:
            return 1001, "The host is stopping"
        return (1008, "The client stopped reading") if connection.peer.listening else (1000, "")

    async def revoked() -> _Close:
        await visitor.revoked.wait()
        return 1008, "The token has been revoked"

    await receive()  # websocket.connect
    with guard.admitted(visitor), suppress(OSError):  # which ASGI raises once the client is gone
        async with host.connect(send_lines, visitor.caller, returns=returns) as connection:
            chosen = _SUBPROTOCOL if _SUBPROTOCOL in scope.get("subprotocols", ()) else None
            headers = [(b"acp-connection-id", secrets.token_hex(16).encode())]
            headers += [(reconnecting.HEADER.encode(), b"1")] * returns
            await send({"type": "websocket.accept", "subprotocol": chosen, "headers": headers})
            metrics.opened.labels("websocket").inc()
            code, reason = await first_of(read(connection), ended(connection), revoked())
        patience = host.stall_timeout if code == 1000 else _CLOSING
        # RuntimeError: the server has closed it already, as for an oversized message.
        with anyio.move_on_after(patience), suppress(RuntimeError):
            await send({"type": "websocket.close", "code": code, "reason": reason})
