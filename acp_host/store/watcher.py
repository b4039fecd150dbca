"""Learning that the database has changed. A lost wake-up only delays: every wait times out."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Final

import anyio

from acp_host.store.database import Database
from acp_host.store.errors import StoreError
from acp_host.tasks import Signal, logger

TICK: Final = 0.25
_GATHER: Final = 0.002  # lets a burst of commits cause one wake-up


class Subscription:
    def __init__(self, own_writes: bool) -> None:
        self.own_writes = own_writes
        self._sessions: set[int] | None = set()
        self._signal = Signal()

    def wake(self, sessions: set[int] | None = None) -> None:
        unknown = sessions is None or self._sessions is None
        self._sessions = None if unknown else {*(self._sessions or ()), *(sessions or ())}
        self._signal.notify()

    async def wait(self, timeout: float) -> set[int] | None:
        """The sessions that changed since the last call, or None if any may have."""
        with anyio.move_on_after(timeout):
            await self._signal.until(lambda: self._sessions != set())
        sessions, self._sessions = self._sessions or None, set()
        return sessions


class Watcher:
    """One thread that waits on the database, for as long as the store is open."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._subscriptions: set[Subscription] = set()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        # Runs in the thread, so it goes on while a backend blocks the event loop.
        self.on_tick: Callable[[], None] = lambda: None

    @contextmanager
    def subscribe(self, *, own_writes: bool) -> Iterator[Subscription]:
        if self._thread is None:
            loop = asyncio.get_running_loop()
            self._thread = threading.Thread(target=self._watch, args=[loop], daemon=True)
            self._thread.start()
        subscription = Subscription(own_writes)
        self._subscriptions.add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions.discard(subscription)

    def wrote(self, session: int) -> None:
        """Tell followers in this process, which the database does not."""
        for subscription in self._subscriptions:
            if subscription.own_writes:
                subscription.wake({session})

    def close(self) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._stop.is_set():
            try:
                with suppress(StoreError):  # a database that refuses writes can still be followed
                    self.on_tick()
                sessions = self._database.changes(TICK, self._stop)
            except Exception as error:  # without this thread, the host would be taken for dead
                if not isinstance(error, StoreError):
                    logger.exception("Could not watch the database")
                self._stop.wait(TICK)
                continue
            if sessions != set():
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._wake, sessions)
                self._stop.wait(_GATHER)

    def _wake(self, sessions: set[int] | None) -> None:
        for subscription in self._subscriptions:
            subscription.wake(sessions)
