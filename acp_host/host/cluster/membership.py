"""This process among the others on the database: its lock, its heartbeat, and theirs."""

import asyncio
import os
import platform
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import count
from time import monotonic, time
from typing import TYPE_CHECKING, Final

from acp_host._version import __version__
from acp_host.conversation.fold import Entity
from acp_host.host.api.caller import Caller
from acp_host.host.cluster.liveness import Heartbeat
from acp_host.store import coordination, history
from acp_host.store.append import Tip
from acp_host.store.coordination import Presence, Sighting
from acp_host.store.database import Connection
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.watcher import TICK, Subscription
from acp_host.tasks import logger

if TYPE_CHECKING:
    from acp_host.host.host import Host
    from acp_host.host.session.hosted import LiveSession

_IDLE_TICK: Final = 2.0
_SURVEY_SIZE: Final = 5000
_REMEMBERED_HOSTS: Final = 256


class Cluster:
    def __init__(self, host: "Host") -> None:
        self._host = host
        self._store = host.store
        self._database = host.store.database
        self._joined = False
        self._changes: Subscription | None = None
        self._unsaved: dict[LiveSession, None] = {}
        self._saved: dict[int, Presence] = {}
        self._saving = asyncio.Lock()
        self._retracted: list[int] = []
        self._heartbeat = Heartbeat(self._database, host.id, host.lease)
        self._surveys = count()
        self._silent: dict[str, int | None] = {}  # hosts that lost work, and their last beat then

    async def join(self) -> None:
        if not self._joined:
            await self._store.writing(self._register)

    async def leave(self) -> None:
        self._store.watcher.on_tick = lambda: None
        if self._joined:
            with suppress(StoreError):
                await self._store.writing(lambda conn: coordination.leave(conn, self._host.id))

    async def claim(self, live: "LiveSession") -> tuple[Tip | None, list[Entity]]:
        """Take a session if it is free. Also returns what an earlier owner left unfinished."""
        earlier = live.vigil.abandoned

        def claim(conn: Connection) -> tuple[Tip | None, list[Entity]]:
            dead = []
            # The holder may have stirred while this waited for its turn to write.
            now = earlier and self._survey([live.key], conn).get(live.key)
            if earlier and now and now.holder and now.signs_of_life == earlier.signs_of_life:
                self._database.evict_writer(conn, live.key, now.epoch)
                dead = [now.holder]
                self._silent[now.holder] = now.beat
                if len(self._silent) > _REMEMBERED_HOSTS:
                    del self._silent[next(iter(self._silent))]
            tip = coordination.claim(self._database, conn, live.id, self._host.id, dead)
            return tip, history.unfinished(conn, tip.key) if tip and tip.state.busy else []

        await self.join()
        return await self._store.writing(claim)

    async def hand_over(self, tip: Tip, successor: str | None) -> None:
        await self._store.writing(
            lambda c: coordination.hand_over(self._database, c, tip, successor)
        )

    async def is_running(self, host_id: str) -> bool:
        if host_id == self._host.id:
            return True
        beat = await self._store.reading(
            lambda conn: coordination.last_beat(self._database, conn, host_id)
        )
        return beat not in (None, self._silent.get(host_id))

    def wake(self, live: "LiveSession") -> None:
        if self._changes and live.key:
            self._changes.wake({live.key})

    def announce(self, live: "LiveSession") -> None:
        """Have other processes told, soon, who is attached here."""
        if live.key and live.presence != self._saved.get(live.key, Presence()):
            self._unsaved[live] = None
            self.wake(live)

    def retract(self, command_id: int) -> None:
        self._retracted.append(command_id)

    async def save_presence(self) -> None:
        async with self._saving:
            unsaved, self._unsaved = self._unsaved, {}
            retracted, self._retracted = self._retracted, []
            changes = {live.key: live.presence for live in unsaved}
            if not changes and not retracted:
                return

            def save(conn: Connection) -> None:
                coordination.set_presence(self._database, conn, self._host.id, changes)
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

    async def look(self, *sessions: "LiveSession") -> None:
        """Bring these sessions up to date with the database."""
        for start in range(0, len(sessions), _SURVEY_SIZE):
            some = sessions[start : start + _SURVEY_SIZE]
            serial, clock = next(self._surveys), self._heartbeat.clock
            survey = await self._store.reading(partial(self._survey, [live.key for live in some]))
            observations = []
            for live in some:
                seen = survey.get(live.key)
                is_latest = seen and live.vigil.note(seen, serial, clock, self._heartbeat)
                if live.runner and seen and not seen.replies:  # nothing to wait for, so no task
                    await live.observe(seen, bool(is_latest))
                else:
                    observations.append(partial(live.observe, seen, bool(is_latest)))
            await asyncio.gather(*(observe() for observe in observations))

    async def run(self) -> None:
        """Follow other processes' writes, and take over from those that die."""
        self._store.watcher.on_tick = partial(self._tick, asyncio.get_running_loop())
        with self._store.watcher.subscribe(own_writes=False) as self._changes:
            last_full = last_adoption = monotonic()
            while True:
                interval = TICK if self._has_work() else _IDLE_TICK
                keys = await self._changes.wait(max(0, last_full + interval - monotonic()))
                if keys is None or monotonic() - last_full >= interval:
                    keys, last_full = None, monotonic()
                try:
                    await self._keep_up(keys)
                    if monotonic() - last_adoption >= _IDLE_TICK:
                        last_adoption = monotonic()
                        await self._adopt()
                except StoreError as error:
                    logger.debug("Could not follow the database: %s", error)
                except Exception:
                    logger.exception("Could not follow the database")

    async def _keep_up(self, keys: Collection[int] | None) -> None:
        known = self._host.sessions.values()
        sessions = [live for live in known if live.key and (keys is None or live.key in keys)]
        await self.look(*sessions)
        for live in sessions:
            if not live.runner and self._host.sessions.get(live.id) is live:
                async with self._host.using(live):
                    await live.take_over()
        await self.save_presence()

    async def _adopt(self) -> None:
        """Take up work that fell to this host just as it let the session leave its memory."""
        host = self._host
        awaited = await self._store.reading(lambda conn: coordination.awaited_from(conn, host.id))
        for session_id in set(awaited) - host.sessions.keys():
            with suppress(UnknownSessionError):
                async with host.session(session_id, Caller.this_user()) as live:
                    await live.take_over()

    def _has_work(self) -> bool:
        return any(live.state.busy or live.users for live in [*self._host.sessions.values()])

    def _survey(self, keys: list[int], conn: Connection) -> dict[int, Sighting]:
        return coordination.survey(self._database, conn, self._host.id, keys)

    def _register(self, conn: Connection) -> None:
        self._database.hold_lock(self._host.id)
        info = {
            "pid": os.getpid(),
            "machine": platform.node(),
            "version": __version__,
            "backend": self._host.backend.name,
            "startedAt": int(time() * 1000),
        }
        coordination.join(self._database, conn, self._host.id, info | self._host.info)
        self._joined = True

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        def return_from_the_dead(conn: Connection) -> None:
            self._register(conn)
            loop.call_soon_threadsafe(self._rejoined)

        if self._joined:
            self._heartbeat.tick(self._has_work(), return_from_the_dead)

    def _rejoined(self) -> None:
        """Another host took this one for dead, and cleared its rows away."""
        self._saved.clear()
        for live in self._host.sessions.values():
            self.announce(live)
            live.posts.fail_all()
