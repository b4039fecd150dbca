"""JSON-RPC with a child process, as its client."""

import asyncio
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from acp_host.codec import Json
from acp_host.protocol import jsonrpc
from acp_host.protocol.errors import INVALID_REQUEST, RpcError

_READ_SIZE: Final = 64 * 1024
_EXIT_TIMEOUT: Final = 5.0

OnResponse = Callable[[jsonrpc.Response], None]


class Link:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._waiting: jsonrpc.Unanswered[OnResponse] = jsonrpc.Unanswered()

    @classmethod
    async def spawn(cls, command: list[str], directory: str | None) -> Link:
        """The child is put out of reach of the terminal's Ctrl-C."""
        apart: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        pipe = subprocess.PIPE
        return cls(
            await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=directory, **apart
            )
        )

    def send(self, frame: bytes) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(frame)

    def start(self, method: str, params: Json, on_response: OnResponse) -> int:
        """Returns the request's ID. `on_response` runs before any later message is handled."""
        request_id, frame = self._waiting.add(method, params, on_response)
        if len(frame) > jsonrpc.MAX_FRAME_BYTES:
            why = f"The message is over the {jsonrpc.MAX_FRAME_BYTES:,}-byte limit"
            del self._waiting[request_id]
            on_response(jsonrpc.Response(request_id, None, RpcError(INVALID_REQUEST, why)))
        else:
            self.send(frame)
        return request_id

    async def request(self, method: str, params: Json) -> Any:
        responses: asyncio.Queue[jsonrpc.Response] = asyncio.Queue()
        self.start(method, params, responses.put_nowait)
        return (await responses.get()).outcome()

    async def listen(
        self, receive: Callable[[jsonrpc.Message], None], after_batch: Callable[[], None]
    ) -> None:
        """Handle what the child sends, until it closes its output."""
        assert self._process.stdout
        # A replay sends a message whole, however many frames it first took.
        decoder = jsonrpc.LineDecoder(limit=sys.maxsize)
        while data := await self._process.stdout.read(_READ_SIZE):
            for message in decoder.feed(data):
                if not isinstance(message, jsonrpc.Response):
                    receive(message)
                elif on_response := self._waiting.pop(message.id, None):
                    on_response(message)
            after_batch()
            await asyncio.sleep(0)  # a flood of output must leave room for Ctrl-C

    async def relay_errors(self, report: Callable[[str], None]) -> None:
        assert self._process.stderr
        while data := await self._process.stderr.read(_READ_SIZE):
            report(data.decode(errors="replace"))

    async def close(self) -> int | None:
        """End the child, as gently as will do, and return its exit status."""
        process = self._process
        assert process.stdin and process.stdout
        for stop in (process.stdin.close, process.terminate, process.kill):
            with suppress(ProcessLookupError, TimeoutError):
                stop()
                async with asyncio.timeout(_EXIT_TIMEOUT):
                    while await process.stdout.read(_READ_SIZE):
                        pass
                    return await process.wait()
        return process.returncode
