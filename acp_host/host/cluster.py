"""This process among the others on the database: its lock, its heartbeat, and theirs."""

import asyncio
import os
import platform
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import TYPE_CHECKING, Final

from sqlalchemy import Connection

from acp_host._version import __version__
from acp_host.conversation.fold import Entity
from acp_host.store import coordination, history
from acp_host.store.append import Tip
from acp_host.store.coordination import Presence, Survey
from acp_host.store.errors import StoreError
from acp_host.store.watcher import TICK, Subscription
from acp_host.tasks import logger

if TYPE_CHECKING:
    from acp_host.host.host import Host
    from acp_host.host.live import LiveSession

_IDLE_TICK: Final = 2.0
_SURVEY_SIZE: Final = 5000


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
        self._last_beat = 0.0
        self._last_survey = monotonic()
        self._elapsed = 0.0
        # For each host that holds work: its last beat (None without its lock), and since when.
        self._watched: dict[str, tuple[int | None, float]] = {}

    def is_dead(self, host_id: str | None) -> bool:
        """Whether a host has lost its lock, or been silent for a whole lease."""
        if host_id not in self._watched:
            return False
        beat, since = self._watched[host_id]
        patience = self._database.death_grace if beat is None else self._host.lease
        return self._elapsed - since >= patience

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
        dead = [host_id for host_id in self._watched if self.is_dead(host_id)]

        def claim(conn: Connection) -> tuple[Tip | None, list[Entity]]:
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
        alive = await self._store.reading(lambda conn: self._database.is_alive(conn, host_id))
        return alive and not self.is_dead(host_id)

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
            survey = await self._store.reading(partial(self._survey, [live.key for live in some]))
            self._watch(survey)
            await asyncio.gather(*(live.observe(survey.sessions.get(live.key)) for live in some))

    async def run(self) -> None:
        """Follow other processes' writes, and take over from those that die."""
        self._store.watcher.on_tick = partial(self._tick, asyncio.get_running_loop())
        with self._store.watcher.subscribe(own_writes=False) as self._changes:
            last_full = monotonic()
            while True:
                busy = any(live.state.busy or live.users for live in self._host.sessions.values())
                interval = TICK if busy else _IDLE_TICK
                keys = await self._changes.wait(max(0, last_full + interval - monotonic()))
                if keys is None or monotonic() - last_full >= interval:
                    keys, last_full = None, monotonic()
                try:
                    await self._keep_up(keys)
                except StoreError as error:
                    logger.debug("Could not follow the database: %s", error)
                    # Nobody could show a sign of life meanwhile, so silence starts afresh.
                    self._watched.clear()
                except Exception:
                    logger.exception("Could not follow the database")

    async def _keep_up(self, keys: Collection[int] | None) -> None:
        known = self._host.sessions.values()
        sessions = [live for live in known if live.key and (keys is None or live.key in keys)]
        await self.look(*sessions)
        for live in sessions:
            await live.take_over()
        await self.save_presence()

    def _survey(self, keys: list[int], conn: Connection) -> Survey:
        return coordination.survey(self._database, conn, self._host.id, keys)

    def _watch(self, survey: Survey) -> None:
        # Count only time that this process was running too: after a laptop's sleep, or a pause
        # of our own, others have had no chance to beat.
        now = monotonic()
        self._elapsed += min(now - self._last_survey, 2 * TICK)
        self._last_survey = now
        holders = {seen.holder for seen in survey.sessions.values() if seen.holder and seen.busy}
        for host_id in (holders | (survey.beats.keys() & self._watched)) - {self._host.id}:
            beat = survey.beats.get(host_id)
            if host_id not in self._watched or self._watched[host_id][0] != beat:
                self._watched.pop(host_id, None)
                self._watched[host_id] = beat, self._elapsed
        while len(self._watched) > _SURVEY_SIZE:
            del self._watched[next(iter(self._watched))]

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
        """In the watcher's thread: keep the lock, and beat while there is work to lose."""
        if not self._joined or monotonic() - self._last_beat < min(2 * TICK, self._host.lease / 4):
            return
        self._last_beat = monotonic()
        relocked = self._database.hold_lock(self._host.id)
        if relocked or any(
            live.runner and live.state.busy for live in [*self._host.sessions.values()]
        ):
            with self._database.write() as conn:
                if not coordination.beat(conn, self._host.id):
                    # Another host took this one for dead, and cleared its rows away.
                    self._register(conn)
                    loop.call_soon_threadsafe(self._announce_all)

    def _announce_all(self) -> None:
        self._saved.clear()
        for live in self._host.sessions.values():
            self.announce(live)
