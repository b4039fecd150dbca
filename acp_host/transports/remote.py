"""Relaying an editor's standard input and output to a host elsewhere, over a WebSocket."""

import asyncio
import sys
from contextlib import suppress
from time import monotonic
from typing import Any, Final

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from acp_host.conversation.events import member, objects
from acp_host.protocol import jsonrpc, reconnecting
from acp_host.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from acp_host.protocol.jsonrpc import Malformed, Message, Response
from acp_host.tasks import Signal, first_of
from acp_host.transports.remote_host import RemoteError, RemoteHost
from acp_host.transports.remote_ledger import Ledger
from acp_host.transports.stdio import Sink, read_chunks

_OPENING: Final = ("session/new", "session/load", "session/resume", "session/fork")
_FINAL_CODES: Final = (1000, 1008, 1009)  # with which a host ends a connection for a reason
_BACKLOG: Final = 1024 * 1024
_PAUSE: Final = 0.1


async def relay(host: RemoteHost, directory: str | None, patience: float) -> None:
    """Copy messages both ways until the editor's input has ended and all of it is answered.

    A lost connection is made again, if that can be done in `patience` seconds.
    """
    socket = await host.connect(monotonic() + patience, is_first=True)
    await _Relay(host, directory, patience).run(socket)


class _Relay:
    def __init__(self, host: RemoteHost, directory: str | None, patience: float) -> None:
        self._host = host
        self._directory = directory
        self._patience = patience
        self._ledger = Ledger(self._put)
        self._output = bytearray()
        self._changed = Signal()
        self._outgoing = Signal()
        self._is_ready = False  # whether a connection has all of the editor's sessions
        self._input_ended = False
        self._failure: str | None = None
        self._done = False

    async def run(self, socket: ClientConnection) -> None:
        await first_of(self._read_editor(), self._stay_connected(socket), self._write_editor())
        if self._failure:
            raise RemoteError(self._failure)

    async def _read_editor(self) -> None:
        decoder = jsonrpc.LineDecoder()
        async for data in read_chunks(0):
            for message in decoder.feed(data):
                await self._forward(message)
        for message in decoder.finish():
            await self._forward(message)
        self._input_ended = True
        self._outgoing.notify()
        await asyncio.Future()

    async def _forward(self, message: Message) -> None:
        await self._outgoing.until(lambda: self._is_ready and not self._ledger.to_host)
        try:
            if isinstance(message, Malformed):
                self._put(jsonrpc.error_frame(message.id, message.error))
                return
            if not isinstance(message, Response):
                self._adapt(message.method, message.params)
            self._ledger.from_editor(message)
            self._outgoing.notify()
        except ValueError as error:
            refusal = RpcError(INVALID_REQUEST, str(error))
            self._put(jsonrpc.error_frame(getattr(message, "id", None), refusal))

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

    async def _stay_connected(self, socket: ClientConnection) -> None:
        ledger, deadline = self._ledger, 0.0
        try:
            while True:
                async with socket:
                    with suppress(ConnectionClosed):
                        await first_of(
                            self._read_host(socket), self._write_host(socket), self._return()
                        )
                if self._input_ended and ledger.is_settled and socket.close_code == 1000:
                    break
                if self._is_ready or not deadline:
                    deadline = monotonic() + self._patience
                is_final = self._is_ready and socket.close_code in _FINAL_CODES
                returns = socket.response and reconnecting.HEADER in socket.response.headers
                if is_final or not returns or monotonic() >= deadline:
                    raise RemoteError(socket.close_reason or "The host went away")
                if self._is_ready:
                    print("Connecting to the remote host again", file=sys.stderr)
                else:
                    await asyncio.sleep(_PAUSE)
                self._is_ready = False
                ledger.lost()
                socket = await self._host.connect(deadline, is_first=False)
        except RemoteError as error:
            self._failure = f"The connection to the remote host ended: {error}"
            ledger.fail(RpcError(INTERNAL_ERROR, self._failure))
        self._done = True
        self._changed.notify()
        await asyncio.Future()

    async def _return(self) -> None:
        """Bring a connection to where the last one was. It ends only if another may do better."""
        ledger = self._ledger
        if ledger.greeting:
            response = await self._response(ledger.request("initialize", ledger.greeting.params))
            if response.error:
                return
            if member(response.result, "protocolVersion") != ledger.version:
                raise RemoteError("It now speaks another version of the protocol")
        for session_id, sent in [(each, ledger.reattach(each)) for each in ledger.sessions]:
            response = await self._response(sent)
            if response.error and response.error.code == INTERNAL_ERROR:
                return
            ledger.reattached(session_id, response)
        ledger.returned()
        self._is_ready = True
        self._outgoing.notify()
        await asyncio.Future()

    async def _response(self, request_id: str) -> Response:
        self._outgoing.notify()
        await self._outgoing.until(lambda: request_id in self._ledger.responses)
        return self._ledger.responses.pop(request_id)

    async def _read_host(self, socket: ClientConnection) -> None:
        ledger = self._ledger
        while True:
            ledger.from_host(await socket.recv(decode=False))
            if ledger.to_host or ledger.responses:
                self._outgoing.notify()
            if len(self._output) > _BACKLOG:
                await self._changed.until(lambda: not self._output)

    async def _write_host(self, socket: ClientConnection) -> None:
        """It never ends, as the host may have sent more before it closed the connection."""
        ledger = self._ledger
        with suppress(ConnectionClosed):
            while True:
                await self._outgoing.until(
                    lambda: ledger.to_host or (self._is_ready and self._input_ended)
                )
                if not ledger.to_host:
                    break
                await socket.send(ledger.to_host.pop(0), text=True)
                self._outgoing.notify()
            await socket.send(b"")  # asks the host to finish what was sent, and then close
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
