"""`Host`: a backend, a database, and the connections between them and clients."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Final, Self

import anyio

from acp_host.codec import Json
from acp_host.host.api.backend import Backend, FunctionBackend
from acp_host.host.api.caller import Caller
from acp_host.host.api.mcp_config import read_servers
from acp_host.host.api.peer import OUTBOX_BYTES, Outbox, Peer, Send
from acp_host.host.api.turn import Reply
from acp_host.host.api.validation import check_declarations
from acp_host.host.client.connection import Connection
from acp_host.host.cluster.membership import Cluster
from acp_host.host.cluster.node import Node
from acp_host.host.cluster.notifier import Notifier, Notify
from acp_host.host.policy.policy import Policy, Source
from acp_host.host.session import resumption
from acp_host.host.session.registry import Registry
from acp_host.protocol.capabilities import LATEST_VERSION
from acp_host.protocol.jsonrpc import LineDecoder
from acp_host.store.database import Location
from acp_host.store.errors import StoreError
from acp_host.store.store import Store
from acp_host.tasks import Signal, Tasks

_DRAIN_INTERVAL: Final = 0.05
_LAST_NOTIFICATIONS: Final = 3.0  # seconds


class Host(Node):
    """Serves a backend to ACP clients, from a durable log.

    `backend` is an async function that takes a `Turn`, or a `Backend`. `db` is a SQLite path, a
    `postgresql://` URL, or a `Store` for the host to open and close. Call `run_stdio`, or enter it
    with `async with` and call `serve`.

    Times are in seconds. With no client, work goes on for `unattended`, and a question stays open
    for `wait`. `cancel_deadline` is how long a cancelled backend has to stop, in place of its own;
    `stall_timeout`, how long a client may read nothing; and `lease`, how long a paused process
    keeps its sessions.

    `policy` decides permission requests. `notify`, a function or a shell command, is told when a
    question has waited for `notify_after`, or a turn ends with no client. `link` is the address
    of the web pages, for it to lead to. `mcp_config` is a file of MCP servers for every session.
    """

    outbox_bytes = OUTBOX_BYTES
    parting = 2.0  # seconds for a closing connection's last frames

    def __init__(
        self,
        backend: Backend | Reply,
        db: Location | Store | None = None,
        *,
        max_protocol: int = LATEST_VERSION,
        unattended: float = 600.0,
        cancel_deadline: float | None = None,
        stall_timeout: float = 120.0,
        lease: float = 15.0,
        wait: float = 86_400.0,
        policy: Policy | Source | None = None,
        notify: Notify | None = None,
        notify_after: float = 15.0,
        link: str | None = None,
        mcp_config: str | os.PathLike[str] | None = None,
    ) -> None:
        if max_protocol not in (1, 2):
            raise ValueError("max_protocol must be 1 or 2")
        if isinstance(backend, type) or not (isinstance(backend, Backend) or callable(backend)):
            raise TypeError("A backend is an async function, or an instance of Backend")
        self.backend = backend if isinstance(backend, Backend) else FunctionBackend(backend)
        check_declarations(self.backend.config_options, self.backend.commands)
        self.store = db if isinstance(db, Store) else Store(db)
        self.max_protocol = max_protocol
        self.unattended = unattended
        self.wait = wait
        self.policy = policy if policy is None or isinstance(policy, Policy) else Policy(policy)
        self.notifier = Notifier(self.store, notify, notify_after, link)
        self.mcp_servers = read_servers(mcp_config) if mcp_config else []
        self.cancel_deadline = (
            self.backend.cancel_deadline if cancel_deadline is None else cancel_deadline
        )
        self.stall_timeout = stall_timeout
        self.lease = lease
        self.info: Json = {}  # shown by `acp-host status`
        self.on_named = lambda name: None
        self.sessions = Registry(self)
        self.connections: set[Connection] = set()
        self.tasks = Tasks()
        self.changed = Signal()
        self.stopping = True  # until it starts
        self.draining = False

    def run_stdio(self) -> None:
        """Serve one client on standard input and output, until it leaves and its work ends."""
        from acp_host.transports.stdio import run_stdio

        run_stdio(self)

    async def __aenter__(self) -> Self:
        self.id, self.resumes = os.urandom(12).hex(), resumption.digest(self.backend)
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.store)
            await stack.enter_async_context(self.backend.lifespan())
            self.cluster = Cluster(self.id, self.store, self.lease, self._about)
            with suppress(StoreError):  # a database that cannot be written can still be replayed
                await self.cluster.join()
            self._exit_stack = stack.pop_all()
        self.stopping = self.draining = False
        self.tasks.spawn(self.sessions.follow())
        return self

    def _about(self) -> Json:
        return {"backend": self.backend.name} | self.info

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.stop()
            await self.tasks.close()
            await self.cluster.leave()
            await self.notifier.tasks.join(_LAST_NOTIFICATIONS)
            await self.notifier.tasks.close()
        await self._exit_stack.aclose()

    async def drain(self, seconds: float) -> None:
        """Begin no more turns, give running ones this long to end or be handed over, and stop."""
        self.draining, leaving = True, set[Connection]()
        with anyio.move_on_after(seconds):
            await self.cluster.describe(draining=True)
            while not self.stopping and (self.connections or self._has_turns):
                for hosted in list(self.sessions.values()):
                    if hosted.runner and hosted.runner.can_leave and not hosted.users:
                        hosted.start_retiring()
                for connection in self.connections - leaving:
                    if connection.can_leave:
                        leaving.add(connection)
                        self.tasks.spawn(connection.close(self.parting))
                await anyio.sleep(_DRAIN_INTERVAL)
        await self.stop()

    @property
    def _has_turns(self) -> bool:
        return any(hosted.runner for hosted in self.sessions.values())

    async def stop(self) -> None:
        """End or hand over running turns, and close every connection. Held prompts are kept."""
        self.stopping = True
        self.changed.notify()
        await asyncio.gather(*(hosted.retire() for hosted in list(self.sessions.values())))
        await asyncio.gather(*(c.close(self.parting) for c in list(self.connections)))

    @property
    def idle(self) -> bool:
        """Whether it has no client and no work."""
        return not self.connections and not self.sessions

    async def serve(
        self,
        incoming: AsyncIterable[bytes],
        send: Callable[[bytes], Awaitable[object]],
        caller: Caller | None = None,
    ) -> None:
        """Serve one client over a byte stream of JSON lines, until either side ends it."""

        async def send_frames(frames: bytes, session_id: str | None) -> None:
            await send(frames)

        async def end_with(connection: Connection) -> None:
            await connection.wait_ended()
            scope.cancel()

        decoder = LineDecoder()
        async with self.connect(send_frames, caller) as connection:
            with anyio.CancelScope() as scope:
                watching = self.tasks.spawn(end_with(connection))
                try:
                    async for data in incoming:
                        for message in decoder.feed(data):
                            await connection.receive(message)
                    for message in decoder.finish():
                        await connection.receive(message)
                    await connection.finish()
                    connection.peer.outbox.close()
                    await connection.wait_ended()
                finally:
                    watching.cancel()

    @asynccontextmanager
    async def connect(
        self,
        send: Send,
        caller: Caller | None = None,
        *,
        routed: bool = False,
        returns: bool = False,
    ) -> AsyncIterator[Connection]:
        """A connection for a transport that does its own framing. See `Peer` for `returns`."""
        if self.stopping:
            raise RuntimeError("The host is not running: use it in an `async with` block")
        peer = Peer(caller or Caller.this_user(), Outbox(routed, self.outbox_bytes))
        peer.returns = returns
        connection = Connection(self, self.sessions, peer, send)
        self.connections.add(connection)
        self.changed.notify()
        try:
            yield connection
        finally:
            with anyio.CancelScope(shield=True):
                await connection.close(self.parting)
            self.connections.discard(connection)
            self.changed.notify()
