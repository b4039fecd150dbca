"""All that a `Turn` or a `Session` needs of the host. The `session` package provides it."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from acp_host.codec import Json
from acp_host.conversation.facts import Held
from acp_host.host.api.peer import Peer
from acp_host.store.database import Connection
from acp_host.store.journal import Journal


class Origin(Protocol):
    """The client for which a backend opens a session, and what its request carried."""

    peer: Peer
    mcp_servers: list[Json]
    extra: Json  # `_meta`, and fields that the host does not know
    listed: dict[str, Json]  # a wrapped agent's rows for its sessions, if they are at hand


class Owner(Protocol):
    """One session, in the process that may write to its log."""

    journal: Journal
    mcp_servers: list[Json]  # the host's own

    @property
    def session_id(self) -> str: ...

    @property
    def is_announced(self) -> bool:
        """Whether a client has been told that the session exists."""

    async def read[T](self, query: Callable[[Connection, int], T]) -> T:
        """Run a query, which is given the session's key."""

    def sender(self, prompt_id: str) -> Peer | None: ...

    async def ask(self, method: str, params: Json, outlives_turn: bool) -> Json: ...

    def offers(self, method: str) -> bool: ...

    async def request(self, method: str, params: Json) -> Any: ...

    def notify(self, method: str, params: Json) -> None: ...

    def set_background(self, items: list[Json]) -> None: ...

    def end_background(self) -> None: ...

    def start_turn(self, work: Callable[[Any], Awaitable[str | None]]) -> None: ...

    def steer(self, prompt: Held, actor: str | None) -> None:
        """Make a held prompt a message of the running turn."""

    async def checkpoint(self) -> None:
        """Never returns, if the turn is to go on in another host."""

    async def until(self, check: Callable[[], object]) -> None:
        """Wait for a condition, which is checked after each commit."""

    def in_use(self) -> AbstractContextManager[object]:
        """Keeps the session in memory, and its backend open, even if every client leaves."""

    async def rename(self, session_id: str) -> None:
        """Give a session that is not yet announced another ID, if that is unused."""

    async def hand_to(self, names: tuple[str, ...]) -> None:
        """Record that the wrapped agent with these names has the session now."""
