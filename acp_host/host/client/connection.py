"""One client's connection: the handshake, and the order in which its messages take effect."""

import asyncio
from collections.abc import Coroutine
from itertools import takewhile
from typing import Any, Final

import anyio

from acp_host.codec import dumps_within
from acp_host.host.api.containment import contained
from acp_host.host.api.peer import Peer, Send, serving
from acp_host.host.api.secrets import described
from acp_host.host.client import methods, prompting, trust
from acp_host.host.client.call import Call
from acp_host.host.client.state import ClientState
from acp_host.host.cluster.node import Node
from acp_host.host.session.registry import Registry
from acp_host.protocol import errors
from acp_host.protocol.capabilities import Client, negotiate
from acp_host.protocol.errors import RpcError
from acp_host.protocol.jsonrpc import (
    Malformed,
    Message,
    Notification,
    Request,
    Response,
    error_frame,
)
from acp_host.protocol.requests import STEER, introduction
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.tasks import Signal, Tasks, logger

MAX_IN_FLIGHT: Final = 2048
MAX_IN_FLIGHT_BYTES: Final = 256 * 1024 * 1024
_READ_AHEAD: Final = 256
_PAUSE: Final = 0.1
_LARGE: Final = 2 * 1024 * 1024
_BREATH: Final = 0.03
_QUICK: Final = (
    "session/prompt",
    STEER,
    "session/cancel",
)  # they are logged, and wait for no backend
_CANCELS: Final = ("session/cancel", "$/cancel_request")

Line = dict[asyncio.Task[None], Call]


class Connection(ClientState):
    """Made by `Host.connect`. A transport passes it messages, and it passes back frames."""

    def __init__(self, node: Node, sessions: Registry, peer: Peer, send: Send) -> None:
        super().__init__(node, sessions, peer)
        self._node = node
        self.ended = False  # nothing more can be sent
        self._changed = Signal()
        self._settled = False  # whether `initialize` can no longer be repeated
        self._calls: set[Call] = set()
        self._call_bytes = 0
        self._tasks = Tasks()
        self._lines: dict[str, Line] = {}  # by session
        self._sender = asyncio.create_task(self._send_all(send))

    @property
    def is_busy(self) -> bool:
        """Whether any message from the client has yet to take effect or be answered."""
        return bool(self._calls)

    @property
    def can_leave(self) -> bool:
        """Whether another host could serve it as well from here on."""
        settled = (a.is_up_to_date and not a.hosted.runner for a in self.attachments.values())
        return not self._tasks and all(settled)

    async def receive(self, message: Message) -> None:
        """Take one message. Waits only during the handshake, or if the client is far ahead."""
        if isinstance(message, Response):
            self.peer.resolve(message)
        elif isinstance(message, Malformed):
            self.peer.outbox.put(error_frame(message.id, message.error))
        elif message.method == "initialize" and isinstance(message, Request):
            call = self.open(message)
            await self._guarded(call, self._initialize(call))
        elif not self.version:
            self.open(message).fail(RpcError(errors.INVALID_REQUEST, "Send initialize first"))
        elif excess := self._excess(message):
            why = f"This connection already has {excess} in progress"
            self.open(message).fail(RpcError(errors.OVERLOADED, why))
        elif message.method == "$/cancel_request":
            self._cancel_request(message.params)
            self.open(message).respond({})
        else:
            self._settled |= isinstance(message, Request)
            if message.size > _LARGE:  # parsing it held up other sessions, and so will logging it
                await asyncio.sleep(_BREATH)
            call = self.open(message)
            self._in_line(call, methods.dispatch(self, call))
            await self._slow_down()
        if self.peer.outbox.overflowing:
            await self.peer.outbox.room()

    def _excess(self, message: Request | Notification) -> str | None:
        allowance = 2 if message.method in _CANCELS else 1
        if len(self._tasks) >= MAX_IN_FLIGHT * allowance:
            return f"{MAX_IN_FLIGHT} requests"
        if self._call_bytes >= MAX_IN_FLIGHT_BYTES * allowance:
            return f"{MAX_IN_FLIGHT_BYTES} bytes of requests"
        return None

    async def _slow_down(self) -> None:
        """Read no faster than requests end. If none does, read on: a cancel may be next."""
        if (ahead := len(self._tasks)) % _READ_AHEAD == 0:
            with anyio.move_on_after(_PAUSE):
                await self._changed.until(lambda: len(self._tasks) < ahead)

    async def finish(self) -> None:
        """The client's input has ended. Wait until what it asked for has been answered."""
        self.peer.hang_up()
        for attachment in list(self.attachments.values()):
            attachment.hosted.clients_changed()
        await self._changed.until(lambda: not self.is_busy or self.ended)
        for attachment in list(self.attachments.values()):
            await attachment.see_turns_out()

    async def wait_ended(self) -> None:
        await self._changed.until(lambda: self.ended)

    async def close(self, patience: float) -> None:
        """Detach, and give what is left in the outbox this long to go. Work goes on."""
        self.peer.hang_up()
        self.peer.outbox.close()
        # What was received must still take effect: it may be a cancel.
        await self._tasks.join(timeout=patience)
        await self._tasks.close()
        await self.agent_sessions.close()
        self.peer.closed.set()
        for attachment in list(self.attachments.values()):
            attachment.detach()
        await asyncio.wait([self._sender], timeout=patience)
        self._sender.cancel()
        await asyncio.wait([self._sender])

    def apart(self, call: Call, work: Coroutine[Any, Any, Any]) -> asyncio.Task[None]:
        task = self._spawn(self._guarded(call, work))
        task.add_done_callback(lambda _: work.close())
        return task

    async def _send_all(self, send: Send) -> None:
        try:
            await self.peer.outbox.drain(send, self._node.stall_timeout)
        except TimeoutError:
            logger.warning("Disconnected %s, which stopped reading", self.peer.caller.name)
        except Exception as error:
            logger.debug("A connection was lost: %r", error)
        finally:
            self.ended = True
            self._changed.notify()

    def open(self, message: Request | Notification) -> Call:
        def done(call: Call) -> None:
            self._calls.discard(call)
            self._call_bytes -= message.size
            self._changed.notify()

        call = Call(message, self.peer.outbox, done)
        self._calls.add(call)
        self._call_bytes += message.size
        return call

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks.spawn(work)
        task.add_done_callback(lambda _: self._changed.notify())
        return task

    def _in_line(self, call: Call, work: Coroutine[Any, Any, Any], cancels: bool = False) -> None:
        """Messages about one session take effect in the order that they were sent.

        Work that `cancels` a call waits for that call alone.
        """
        session_id = call.session_id
        line = {} if session_id is None else self._lines.setdefault(session_id, {})
        if cancels:
            ahead = [task for task in line if line[task] is call]
        elif call.method == "session/cancel" and session_id in self.attachments:
            ahead = _overtake(line)
        else:
            ahead = [*line]

        async def run() -> None:
            if waiting := [task for task in ahead if not task.done()]:
                await asyncio.wait(waiting)
            await self._guarded(call, work)

        def leave(task: asyncio.Task[None]) -> None:
            work.close()
            del line[task]
            if not line and session_id is not None:
                del self._lines[session_id]

        task = self._spawn(run())
        line[task] = call
        task.add_done_callback(leave)

    async def _guarded(self, call: Call, work: Coroutine[Any, Any, Any]) -> None:
        """Answer with the work's result or error. With None, something else will answer."""
        serving.set(getattr(call.message, "id", None))
        try:
            with contained():
                result = await work
            if result is not None:
                call.respond(result)
        except UnknownSessionError as error:
            call.fail(errors.session_not_found(error.session_id))
        except StoreError as error:
            call.fail(RpcError(errors.INTERNAL_ERROR, f"The database failed: {error}"))
        except Exception as error:
            if not isinstance(error, RpcError):
                logger.exception("%s failed", call.method[:100])
            call.fail(described(error))

    async def _initialize(self, call: Call) -> None:
        if self._settled:
            raise RpcError(errors.INVALID_REQUEST, "This connection is already initialized")
        version = negotiate(call.params, self._node.max_protocol)
        with errors.as_invalid_params():
            dumps_within(call.params)
        info, offered = introduction(call.params, version)
        earlier, self.peer.client = (
            self.peer.client,
            Client.read(version, info, offered, call.params),
        )
        try:
            capabilities = await self.backend.initialize(self.peer)
        except BaseException:
            self.peer.client = earlier
            raise
        self.version = version
        names = capabilities.agent.names if capabilities.agent else (self.backend.name,)
        self.peer.backend_names, self.backend_agent = names, capabilities.agent
        if names and self.peer.caller.local:
            self._node.on_named(names[0])
        if capabilities.agent:
            self._node.tasks.spawn(self._node.cluster.describe(names=names))
        self.capabilities = trust.offered_to(self.peer.caller, capabilities)
        call.respond(self.capabilities.as_result(version, self.peer.client))
        self.peer.greeted()

    def _cancel_request(self, params: Any) -> None:
        """Withdraw a held prompt, a login, or what a wrapped agent was passed. Others run on."""

        async def take_back(call: Call) -> None:
            if call.cancellable and call.cancellable.cancel():
                call.fail(RpcError(errors.CANCELLED, "The request was cancelled"))
            await prompting.withdraw_request(self, call)

        request_id = params.get("requestId") if isinstance(params, dict) else None
        for call in list(self._calls):
            if isinstance(call.message, Request) and call.message.id == request_id:
                self._in_line(call, take_back(call), cancels=True)


def _overtake(line: Line) -> list[asyncio.Task[None]]:
    """What a cancel must wait for. Prompts behind anything slower are dropped in their turn."""
    quick = [*takewhile(lambda task: line[task].method in _QUICK, line)]
    for call in [*line.values()][len(quick) :]:
        call.overtaken = True
    return quick
