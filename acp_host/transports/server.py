"""Running the ASGI app under uvicorn, as `acp-host serve` does."""

import asyncio
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Final

import uvicorn
from uvicorn.protocols.utils import ClientDisconnected
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from acp_host.host.host import Host
from acp_host.store import tokens
from acp_host.store.database import Connection
from acp_host.transports.asgi import App
from acp_host.transports.stdio import stop_on_signals
from acp_host.transports.websocket import SEND_LINES

_CLOSING: Final = 3  # seconds for sockets to close, once the host has stopped
_STOPPING: Final = 5.0  # the part of a drain that is kept for ending turns and connections
_OPEN_FILES: Final = 65_536
_TEXT: Final = 0x81  # the first byte of a whole, uncompressed text message (RFC 6455, 5.2)
_SHORT_HEADS: Final = [bytes([_TEXT, size]) for size in range(126)]
_medium_head = struct.Struct("!BBH").pack
_long_head = struct.Struct("!BBQ").pack


def text_messages(lines: bytes) -> bytes:
    """Each line as a WebSocket message from a server."""
    parts: list[bytes] = []
    for line in lines[:-1].split(b"\n"):
        size = len(line)
        if size < 126:
            parts += _SHORT_HEADS[size], line
        elif size < 65_536:
            parts += _medium_head(_TEXT, 126, size), line
        else:
            parts += _long_head(_TEXT, 127, size), line
    return b"".join(parts)


class _BatchingWebSocket(WebSocketsSansIOProtocol):
    """Plain ASGI costs a system call for each message. This takes a batch in one."""

    async def run_asgi(self) -> None:
        self.scope["extensions"][SEND_LINES] = {}
        await super().run_asgi()

    async def send(self, message: Any) -> None:
        if message["type"] != SEND_LINES:
            await super().send(message)
            return
        await self.writable.wait()
        if self.close_sent or self.transport.is_closing():
            raise ClientDisconnected
        self.transport.write(text_messages(message["lines"]))


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """The host takes them: it must end its turns while its clients can still be told."""
        return nullcontext()


def listen(address: str, port: int, stall_timeout: float) -> socket.socket:
    found = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)
    family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.create_server(where, family=family, dualstack_ipv6=address == "::")
    # Accepted sockets inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a closed socket waits for its reader for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(stall_timeout * 1000))
    return listener


def configure(app: App, certificate: str | None, key: str | None) -> uvicorn.Config:
    """Raises OSError if the certificate or key is unusable."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws=_BatchingWebSocket,
        ws_max_size=app.limits.max_message_bytes,
        ws_per_message_deflate=False,
        ws_ping_timeout=app.host.stall_timeout,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        log_config=None,
        log_level="warning",  # below this, it logs URLs and headers
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients and proxies keep an idle socket
        timeout_graceful_shutdown=_CLOSING,
    )
    config.load()
    return config


async def serve(
    app: App,
    config: uvicorn.Config,
    listener: socket.socket,
    drain: float,
    keep_token: Callable[[str], None],
    ready: Callable[[], None],
) -> None:
    """Serve until the host stops. `keep_token` is given the first, if this start makes it."""

    def make_token(conn: Connection) -> None:
        # Inside the transaction, so that there is never a token which nobody has.
        if token := tokens.create_first(app.host.store.database, conn):
            keep_token(token)

    _allow_many_sockets()
    server = _Server(config)
    async with app.host as host:
        stop_on_signals(host, partial(_drain, host, drain))
        listener.listen(config.backlog)
        await host.store.writing(make_token)
        ready()
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: host.changed.notify())
        await host.changed.until(lambda: host.stopping or serving.done())
        await host.stop()
        server.should_exit = True
        await serving


async def _drain(host: Host, seconds: float) -> None:
    """A second signal stops it at once."""
    if host.draining:
        await host.stop()
        return
    # Whatever a backend does. The log is safe, as it is in a crash.
    deadline = threading.Timer(seconds, os._exit, [1])
    deadline.daemon = True
    deadline.start()
    await host.drain(seconds - min(_STOPPING, seconds / 2))


def _allow_many_sockets() -> None:
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
