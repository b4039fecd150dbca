"""Relaying an editor's standard input and output to a host elsewhere, over a WebSocket."""

import asyncio
import sys
from contextlib import suppress
from typing import Any, Final
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from acp_host.codec import dumps_within
from acp_host.conversation.events import objects
from acp_host.protocol import jsonrpc
from acp_host.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from acp_host.protocol.jsonrpc import Malformed, Message, Request, RequestId, Response
from acp_host.tasks import Signal, first_of
from acp_host.transports.stdio import Sink, read_chunks

_SCHEMES: Final = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
_LOOPBACK: Final = ("localhost", "127.0.0.1", "::1")
_OPENING: Final = ("session/new", "session/load", "session/resume", "session/fork")
_NOTIFICATION: Final = b'{"jsonrpc":"2.0","method"'  # how the host begins one
_BACKLOG: Final = 1024 * 1024


class RemoteError(Exception):
    """The host could not be reached, or the connection ended early."""


class UnreachableError(RemoteError):
    """Nothing has been read from the editor yet."""


def endpoint(text: str) -> str:
    """The WebSocket URL for what a user typed. Raises ValueError, which never repeats it."""
    try:
        url = urlsplit(text.strip())
        usable = url.scheme in _SCHEMES and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("give the host's URL, such as https://agents.example.com/acp")
    if "@" in url.netloc or url.query:
        raise ValueError("the URL takes no password or query; put the token in ACP_HOST_TOKEN")
    return f"{_SCHEMES[url.scheme]}://{url.netloc}{url.path.rstrip('/') or '/acp'}"


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Follow none: the token is for this address alone."""
        return exc


async def relay(url: str, token: str, directory: str | None) -> None:
    """Copy messages both ways until the editor's input has ended and all of it is answered."""
    if not (token and token.isascii() and token.isprintable()):
        raise UnreachableError("Set ACP_HOST_TOKEN to a token from `acp-host token create`")
    nearby = urlsplit(url).hostname in _LOOPBACK
    if url.startswith("ws:") and not nearby:
        print("This URL has no TLS, so the token travels in the clear.", file=sys.stderr)
    try:
        socket = await _Connect(
            url,
            additional_headers={"Authorization": f"Bearer {token}"},
            compression=None,
            max_size=None,
            ping_timeout=120,
            close_timeout=2,
            proxy=None if nearby else True,
        )
    except InvalidStatus as error:
        said = bytes(error.response.body[:200]).decode(errors="replace").strip()
        raise UnreachableError(f"{url} answered {error.response.status_code}: {said}") from None
    except (OSError, ImportError, ValueError, WebSocketException) as error:
        raise UnreachableError(f"Cannot connect to {url}: {error}") from None
    try:
        await _Relay(socket, directory).run()
    finally:
        await socket.close()


class _Relay:
    def __init__(self, socket: ClientConnection, directory: str | None) -> None:
        self._socket = socket
        self._directory = directory
        self._unanswered: set[RequestId] = set()
        self._output = bytearray()
        self._changed = Signal()
        self._input_ended = False
        self._failure: str | None = None
        self._done = False

    async def run(self) -> None:
        await first_of(self._read_editor(), self._read_host(), self._write_editor())
        if self._failure:
            raise RemoteError(self._failure)

    async def _read_editor(self) -> None:
        decoder = jsonrpc.LineDecoder()
        with suppress(ConnectionClosed):
            async for data in read_chunks(0):
                for message in decoder.feed(data):
                    await self._forward(message)
            for message in decoder.finish():
                await self._forward(message)
            self._input_ended = True
            await self._socket.send(b"")  # asks the host to finish what was sent, and then close
        await asyncio.Future()

    async def _forward(self, message: Message) -> None:
        try:
            if isinstance(message, Malformed):
                self._put(jsonrpc.error_frame(message.id, message.error))
            else:
                await self._socket.send(self._frame(message), text=True)
        except ValueError as error:
            refusal = RpcError(INVALID_REQUEST, str(error))
            self._put(jsonrpc.error_frame(getattr(message, "id", None), refusal))

    def _frame(self, message: Request | jsonrpc.Notification | Response) -> bytes:
        members: dict[str, Any]
        if isinstance(message, Response):
            error = message.error
            members = {"error": error.as_json()} if error else {"result": message.result}
        else:
            self._adapt(message.method, message.params)
            members = {"method": message.method, "params": message.params}
        if isinstance(message, Request | Response):
            members["id"] = message.id
        frame = dumps_within({"jsonrpc": "2.0", **members})
        if isinstance(message, Request):
            self._unanswered.add(message.id)
        return frame

    def _adapt(self, method: str, params: Any) -> None:
        if method not in (*_OPENING, "session/list") or not isinstance(params, dict):
            return
        if self._directory and params.get("cwd"):
            params["cwd"] = self._directory
            params.pop("additionalDirectories", None)
        if servers := objects(params.get("mcpServers")):
            # The host only says that it will not use them, so their secrets stay here.
            blank = {"type": "stdio", "command": "", "args": [], "env": []}
            params["mcpServers"] = [{"name": server.get("name"), **blank} for server in servers]

    async def _read_host(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                line = await self._socket.recv(decode=False)
                if not line.startswith(_NOTIFICATION):
                    message = jsonrpc.parse(line)
                    if isinstance(message, Response):
                        self._unanswered.discard(message.id)
                self._put(line + b"\n")
                if len(self._output) > _BACKLOG:
                    await self._changed.until(lambda: not self._output)
        if self._unanswered or not self._input_ended or self._socket.close_code != 1000:
            why = self._socket.close_reason or "The host went away"
            self._failure = f"The connection to the remote host ended: {why}"
            for request_id in self._unanswered:
                self._put(jsonrpc.error_frame(request_id, RpcError(INTERNAL_ERROR, self._failure)))
        self._done = True
        self._changed.notify()
        await asyncio.Future()

    def _put(self, frame: bytes) -> None:
        self._output += frame
        self._changed.notify()

    async def _write_editor(self) -> None:
        """Ends the relay, once everything is written or the editor has gone."""
        sink = Sink(1)
        with suppress(ConnectionError):
            while self._output or not self._done:
                await self._changed.until(lambda: self._output or self._done)
                lines, self._output = bytes(self._output), bytearray()
                self._changed.notify()
                await sink.send(lines)
