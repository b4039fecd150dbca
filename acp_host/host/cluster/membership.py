"""This process among the others on the database: its lock, its heartbeat, and theirs."""

import asyncio
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from time import time
from typing import Final, NamedTuple

from cachetools import FIFOCache

from acp_host._version import __version__
from acp_host.codec import Json
from acp_host.conversation.fold import Key
from acp_host.host.cluster.liveness import Heartbeat
from acp_host.store import coordination, history
from acp_host.store.append import Tip
from acp_host.store.coordination import Observation, Presence
from acp_host.store.database import Connection
from acp_host.store.errors import StoreError
from acp_host.store.store import Store
from acp_host.store.watcher import Subscription

_REMEMBERED_HOSTS: Final = 256


class Survey(NamedTuple):
    keys: frozenset[int]
    seen: dict[int, Observation]  # by session key; a purged session is missing
    serial: int  # in the order in which surveys began
    clock: float  # the heartbeat's, as it began


class Cluster:
    def __init__(self, host_id: str, store: Store, lease: float, info: Callable[[], Json]) -> None:
        self.host_id = host_id
        self.heartbeat = Heartbeat(store.database, host_id, lease)
        self.changes: Subscription | None = None  # while the host follows the database
        self._store = store
        self._database = store.database
        self._info = info
        self._facts: Json = {"pid": os.getpid(), "machine": platform.node(), "version": __version__}
        self._facts["startedAt"] = int(time() * 1000)
        self._joined = False
        self._unsaved: dict[int, Callable[[], Presence]] = {}
        self._saved: dict[int, Presence] = {}
        self._saving = asyncio.Lock()
        self._retracted: list[int] = []
        self._surveys = count()
        # The hosts that lost work, and their last beat then.
        self._silent: FIFOCache[str, int | None] = FIFOCache(_REMEMBERED_HOSTS)

    async def join(self) -> None:
        if not self._joined:
            await self._store.writing(self._register)

    async def rejoin(self) -> None:
        """After a rest, in which a backup that knows nothing of this host may have come back."""
        await self._store.wake()
        self._joined = False
        with suppress(StoreError):  # a database that cannot be written can still be replayed
            await self.join()

    async def describe(self, **news: object) -> None:
        """Add to what other processes know of this one."""
        if not news.items() <= self._facts.items():
            self._facts |= news
            info = self._facts | self._info()
            with suppress(StoreError):
                await self._store.writing(lambda c: coordination.describe(c, self.host_id, info))

    async def leave(self) -> None:
        if self.changes:
            self._store.watcher.on_tick = lambda: None
        if self._joined:
            with suppress(StoreError):
                await self._store.writing(lambda conn: coordination.leave(conn, self.host_id))

    async def claim(
        self, session_id: str, key: int, earlier: Observation | None
    ) -> tuple[Tip | None, list[Key]]:
        """Take a session if it is free. Also returns what an earlier owner left unfinished.

        `earlier` is the observation by which its holder seemed dead, if there is one.
        """

        def claim(conn: Connection) -> tuple[Tip | None, list[Key]]:
            dead = []
            # The holder may have stirred while this waited for its turn to write.
            now = earlier and self._survey([key], conn).get(key)
            if earlier and now and now.holder and now.signs_of_life == earlier.signs_of_life:
                self._database.evict_writer(conn, key, now.epoch)
                dead = [now.holder]
                self._silent[now.holder] = now.beat
            tip = coordination.claim(self._database, conn, session_id, self.host_id, dead)
            return tip, history.running(conn, tip.key) if tip and tip.state.busy else []

        await self.join()
        return await self._store.writing(claim)

    async def hand_over(self, tip: Tip, successor: str | None) -> None:
        await self._store.writing(
            lambda c: coordination.hand_over(self._database, c, tip, successor)
        )

    async def is_running(self, host_id: str) -> bool:
        if host_id == self.host_id:
            return True
        beat = await self._store.reading(
            lambda conn: coordination.last_beat(self._database, conn, host_id)
        )
        return beat not in (None, self._silent.get(host_id))

    def wake(self, session: int) -> None:
        """Have the host look at a session in the database soon."""
        if self.changes and session:
            self.changes.wake({session})

    def announce(self, session: int, presence: Callable[[], Presence]) -> None:
        """Have other processes told, soon, who is attached here."""
        if session and presence() != self._saved.get(session, Presence()):
            self._unsaved[session] = presence
            self.wake(session)

    async def survey(self, keys: list[int]) -> Survey:
        serial, clock = next(self._surveys), self.heartbeat.clock
        seen = await self._store.reading(partial(self._survey, keys))
        return Survey(frozenset(keys), seen, serial, clock)

    def retract(self, command_id: int) -> None:
        self._retracted.append(command_id)

    async def save_presence(self) -> None:
        async with self._saving:
            unsaved, self._unsaved = self._unsaved, {}
            retracted, self._retracted = self._retracted, []
            changes = {key: presence() for key, presence in unsaved.items()}
            if not changes and not retracted:
                return

            def save(conn: Connection) -> None:
                coordination.set_presence(self._database, conn, self.host_id, changes)
                coordination.retract(conn, retracted)

            self._saved.update(changes)
            try:
                await self.join()
                await self._store.writing(save)
            except BaseException:
                self._unsaved = unsaved | self._unsaved
                self._retracted += retracted
                raise
            for key, presence in changes.items():
                if not presence.clients:
                    self._saved.pop(key, None)

    def _survey(self, keys: list[int], conn: Connection) -> dict[int, Observation]:
        return coordination.survey(self._database, conn, self.host_id, keys)

    def _register(self, conn: Connection) -> None:
        self._database.hold_lock(self.host_id)
        coordination.join(self._database, conn, self.host_id, self._facts | self._info())
        self._joined = True

    def start_beating(self, has_work: Callable[[], bool], on_return: Callable[[], None]) -> None:
        """`on_return` is called if another host took this one for dead, and cleared its rows."""
        loop = asyncio.get_running_loop()

        def returned() -> None:
            self._saved.clear()
            on_return()

        def register_again(conn: Connection) -> None:
            self._register(conn)
            loop.call_soon_threadsafe(returned)

        def tick() -> None:
            if self._joined:
                self.heartbeat.tick(has_work(), register_again)

        self._store.watcher.on_tick = tick
