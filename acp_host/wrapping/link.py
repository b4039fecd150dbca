"""JSON-RPC with one run of an agent, from its start to the error that says how it ended."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, Protocol

from acp_host.codec import Json, loads_as_javascript
from acp_host.host.api.peer import serving
from acp_host.protocol import jsonrpc
from acp_host.protocol.errors import CANCELLED, INTERNAL_ERROR, INVALID_PARAMS, RpcError
from acp_host.protocol.jsonrpc import Malformed, Notification, Request, RequestId, Response
from acp_host.protocol.to_v1 import without_controls
from acp_host.tasks import Tasks, logger
from acp_host.toolkit import EndedError, Redactor, StoreError

_EXCERPT_LENGTH: Final = 200
_REPORTED_JUNK: Final = 20  # lines
# What handling a message of the wrong shape raises.
MISSHAPEN: Final = (AttributeError, KeyError, TypeError, ValueError, RecursionError)


def log_agent_output(text: str) -> None:
    # An editor collects an agent's stderr, but on a terminal it would spoil the display.
    logger.log(logging.INFO if os.isatty(2) else logging.WARNING, "agent: %s", text)


class Channel(Protocol):
    """The bytes to and from an agent."""

    async def read(self) -> bytes:
        """Some of its output, or nothing at the end."""

    def write(self, frame: bytes) -> None: ...

    async def close(self) -> tuple[int | None, str]:
        """End the agent. Returns its exit status and the end of its stderr."""


class Receiver(Protocol):
    def notified(self, method: str, params: Json) -> Awaitable[None] | None:
        """Nothing more is read until what this returns is done."""

    def requested(self, method: str, params: Json) -> Callable[[], Awaitable[Any]]:
        """Returns the work that gives the result, which runs while reading goes on."""

    async def lost(self, error: RpcError) -> None: ...


OpenChannel = Callable[[Redactor], Awaitable[Channel]]
OnResponse = Callable[[Response], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Pending:
    """A request that the agent has yet to answer."""

    on_response: OnResponse
    session_id: str | None
    client_request: RequestId


class Link:
    def __init__(self, name: str, open_channel: OpenChannel, receiver: Receiver) -> None:
        self.name = name
        self.redactor = Redactor()
        self.pending: jsonrpc.Unanswered[Pending] = jsonrpc.Unanswered()
        self.failure: RpcError | None = None
        self._open_channel = open_channel
        self._receiver = receiver
        self._channel: Channel | None = None
        self._unsent: list[bytes] = []
        self._tasks = Tasks()
        self._serving: dict[RequestId, asyncio.Task[None]] = {}
        self._stopping = asyncio.Event()
        self._why = ""
        self._junk: list[str] = []
        self._ended = asyncio.Event()

    @property
    def alive(self) -> bool:
        return not self._stopping.is_set()

    def stop(self, why: str = "was stopped") -> None:
        if self.alive:
            self._why = why
            self._stopping.set()

    async def ended(self) -> RpcError:
        await self._ended.wait()
        assert self.failure
        return self.failure

    def notify(self, method: str, params: Json) -> None:
        self._write(jsonrpc.notification_frame(method, params))

    def start_request(self, method: str, params: Json, on_response: OnResponse) -> int:
        """`on_response` runs in the response's place among the agent's messages."""
        if self.failure:
            raise self.failure
        waiter = Pending(on_response, params.get("sessionId"), serving.get())
        request_id, frame = self.pending.add(method, params, waiter)
        self._write(frame)
        return request_id

    async def request(
        self,
        method: str,
        params: Json,
        *,
        timeout: float | None = None,
        on_result: Callable[[Any], Awaitable[None]] | None = None,
    ) -> Any:
        """Call the agent. Raises TimeoutError after `timeout`, and withdraws the request."""
        outcome: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

        async def on_response(response: Response) -> None:
            try:
                if on_result and not response.error:
                    await on_result(response.result)
            except Exception as error:
                response.error = RpcError.describing(error)
            outcome.set_result(response)

        request_id = self.start_request(method, params, on_response)
        try:
            if not (await asyncio.wait([outcome], timeout=timeout))[0]:
                raise TimeoutError(f"did not answer {method} within {timeout:g} seconds")
        finally:
            if self.pending.pop(request_id, None):
                self.notify("$/cancel_request", {"requestId": request_id})
        return outcome.result().outcome()

    def cleaned(self, error: RpcError) -> RpcError:
        """An agent's error may quote the request, and so an MCP server's secrets."""
        return RpcError(error.code, *self.redactor.clean([error.message, error.data]))

    async def run(self) -> None:
        status, stderr = None, ""
        try:
            self._tasks.spawn(self._talk()).add_done_callback(lambda _: self.stop(""))
            await self._stopping.wait()
        finally:
            await self._tasks.close()
            try:
                if self._channel:
                    status, stderr = await self._channel.close()
            except Exception as error:
                stderr = f"Closing its channel failed: {error!r}"
        why = self._why or ("stopped" if status is None else f"exited with status {status}")
        message = f"The agent {self.name} {why}"
        if self._junk:
            message += f". It printed something that is not ACP: {self._junk[-1]}"
        if stderr:
            message += f". The end of its stderr:\n{stderr}"
        self.failure = RpcError(INTERNAL_ERROR, self.redactor.clean(message))
        try:
            await self._receiver.lost(self.failure)
            while self.pending:
                request_id, pending = self.pending.popitem()
                await pending.on_response(Response(request_id, None, self.failure))
        finally:
            self._ended.set()

    def _write(self, frame: bytes) -> None:
        if self._channel is None:
            self._unsent.append(frame)
        elif self.alive:
            try:
                self._channel.write(frame)
            except Exception as error:
                self.stop(f"could not be written to: {error!r}")

    async def _talk(self) -> None:
        try:
            self._channel = await self._open_channel(self.redactor)
            self._write(b"".join(self._unsent))
            await self._read(self._channel)
        except Exception as error:
            self.stop(f"was lost: {error!r}" if self._channel else f"could not be started: {error}")

    async def _read(self, channel: Channel) -> None:
        decoder = jsonrpc.LineDecoder(loads=loads_as_javascript)
        notified, data = self._receiver.notified, b"\n"
        while data:
            data = await channel.read()
            for message in decoder.feed(data) if data else decoder.finish():
                try:
                    if type(message) is Notification:
                        if message.method == "$/cancel_request":
                            self._withdraw(message.params["requestId"])
                        elif work := notified(message.method, message.params or {}):
                            await work
                    elif isinstance(message, Response):
                        await self._resolve(message)
                    elif isinstance(message, Request):
                        self._serve(message)
                    elif isinstance(message, Malformed) and data:  # else a crash cut it short
                        self._skip(message)
                except EndedError, StoreError:
                    pass  # the host has ended that session, and has said why
                except MISSHAPEN as error:
                    why = self.redactor.clean(repr(error))
                    logger.warning("Skipped an invalid message from %s: %s", self.name, why)

    def _skip(self, message: Malformed) -> None:
        """Editors pass over banners and stray prints. The first few may explain a failure."""
        if len(self._junk) < _REPORTED_JUNK:
            text = without_controls(message.frame.decode(errors="replace"))
            self._junk.append(self.redactor.clean(text)[:_EXCERPT_LENGTH] or message.error.message)
            log_agent_output(self._junk[-1])

    async def _resolve(self, response: Response) -> None:
        if pending := self.pending.pop(response.id, None):
            if response.error:
                response.error = self.cleaned(response.error)
            # Shielded, so that the caller hears of it even if the link is stopped just now.
            await asyncio.shield(pending.on_response(response))

    def _withdraw(self, request_id: RequestId) -> None:
        if task := self._serving.get(request_id):
            asyncio.get_running_loop().call_soon(task.cancel)  # once it has begun, to answer

    def _serve(self, request: Request) -> None:
        def refuse(error: BaseException) -> None:
            self._write(jsonrpc.error_frame(request.id, RpcError.describing(error)))

        async def answer(work: Callable[[], Awaitable[Any]]) -> None:
            try:
                self._write(jsonrpc.result_frame(request.id, await work()))
            except asyncio.CancelledError, EndedError:
                refuse(RpcError(CANCELLED, "The request was cancelled"))
            except Exception as error:
                refuse(error)
            finally:
                self._serving.pop(request.id, None)

        try:
            work = self._receiver.requested(request.method, request.params or {})
        except RpcError as error:
            refuse(error)
        except MISSHAPEN as error:
            refuse(RpcError(INVALID_PARAMS, f"Invalid params for {request.method}: {error!r}"))
        else:
            self._serving[request.id] = self._tasks.spawn(answer(work))
