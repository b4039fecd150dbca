"""A session as any process with it in memory sees it: its committed state, and its clients."""

import asyncio
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from acp_host.codec import Json
from acp_host.conversation.events import Entry, Fact, Run
from acp_host.conversation.state import State
from acp_host.host.api.owner import Origin
from acp_host.host.cluster.liveness import Liveness
from acp_host.host.cluster.node import Node
from acp_host.protocol.dialect import SharedFrames
from acp_host.protocol.errors import RpcError
from acp_host.store.coordination import Presence, new_key
from acp_host.store.errors import UnknownSessionError
from acp_host.store.log import LogReader
from acp_host.store.sessions import state_at
from acp_host.tasks import Signal


class Subscriber(Origin, Protocol):
    """A client of this process that is attached to the session."""

    passed: set[str]  # the questions that it will not answer
    detached: bool

    @property
    def present(self) -> bool:
        """Whether someone is there to watch the work and answer questions."""

    def lends(self, actor: str | None = None) -> bool:
        """Whether the backend may use its files and terminals, in a turn that `actor` began."""

    def offer(self, entries: list[Entry], shared: SharedFrames) -> None: ...

    def interrupt(self, error: RpcError) -> None: ...

    def address(self, session_id: str) -> None: ...

    async def call(self, method: str, params: Json) -> Any: ...

    def detach(self) -> None: ...


class Directory(Container[object], Protocol):
    """The sessions in this process's memory, by ID."""

    def release(self, session: Any) -> None: ...

    def move(self, old_id: str, new_id: str) -> None: ...


class SharedSession:
    def __init__(
        self, node: Node, directory: Directory, session_id: str, key: int, state: State
    ) -> None:
        self.id = session_id
        self.key = key  # 0 until its first commit
        self.state = state  # as committed
        self.store = node.store
        self.cluster = node.cluster
        self.tasks = node.tasks
        self.directory = directory
        self.changed = Signal()
        self.attachments: list[Subscriber] = []
        self.origins: dict[str, Subscriber] = {}  # who sent each unfinished prompt from here
        self.latest: Subscriber | None = None  # the last client to attach, even if it has left
        self.liveness = Liveness()
        self.users = 0  # counted by `in_use`
        self.creating = not key
        self.purged = False
        self._following = asyncio.Lock()

    @property
    def others(self) -> dict[str, Presence]:
        """The clients of other processes, by host."""
        return self.liveness.others

    @property
    def presence(self) -> Presence:
        present = [attachment.passed for attachment in self.attachments if attachment.present]
        passed = frozenset(set.intersection(*present) if present else ())
        lent = [each.peer.client.features for each in self.attachments if each.lends()]
        return Presence(len(present), passed, frozenset().union(*lent) if lent else None)

    @property
    def is_active(self) -> bool:
        """Whether time alone can change something in it, such as who is still alive."""
        return bool(self.users or self.state.busy or self.liveness.others)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep it in memory. Work on a session that has left could be neither seen nor stopped."""
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.release()

    def release(self) -> None:
        """Let it leave memory, if nothing here needs it."""
        self.directory.release(self)

    def attach(self, attachment: Subscriber) -> None:
        self.attachments.append(attachment)
        if attachment.present:
            self.latest = attachment
        self.clients_changed()

    def detach(self, attachment: Subscriber) -> None:
        self.attachments.remove(attachment)
        self.clients_changed()
        self.changed.notify()
        self.release()

    def clients_changed(self) -> None:
        self.cluster.announce(self.key, lambda: self.presence)

    def wake(self) -> None:
        """Have the host look at it in the database soon."""
        self.cluster.wake(self.key)

    async def follow(self, head: int) -> None:
        """Read and publish what other processes have committed."""
        async with self._following:
            reader = LogReader(self.key)
            while self.state.head < head:
                reader.after = self.state.head
                entries = await self.store.reading(partial(reader.page, until=head))
                if not entries:
                    raise UnknownSessionError(self.id)
                self.publish(entries)

    async def move_to_new_key(self) -> bool:
        """Returns whether it has one. Its state is folded again, as a redaction may change it."""
        old = self.key
        async with self._following:
            if self.key == old:
                key = await self.store.reading(lambda conn: new_key(conn, old))
                if key is None:
                    return False
                self.state = await self.store.reading(lambda c: state_at(c, key, self.state.head))
                self.key = key
                self.clients_changed()
                self.wake()
        return True

    def publish(self, entries: list[Entry]) -> None:
        head = self.state.head
        if entries[0].seq <= head:  # this process both wrote and read them
            later = (entry for entry in entries if entry.last_seq > head)
            entries = [e.after(head) if isinstance(e, Run) else e for e in later]
        if not entries:
            return
        for entry in entries:
            self.state.apply(entry)
            if entry.kind in (Fact.DROPPED, Fact.STEERED) or (
                entry.kind == "state_update" and not self.state.in_turn
            ):
                self.origins.pop(entry.message_id or "", None)
        frames: SharedFrames = {}
        for attachment in list(self.attachments):
            attachment.offer(entries, frames)
        self.changed.notify()
        if not self.state.busy:
            self.release()
