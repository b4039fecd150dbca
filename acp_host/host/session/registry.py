"""The sessions in this process's memory, and the loop that keeps them up with the database."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Final

from acp_host.conversation.state import State
from acp_host.host.api.caller import Caller
from acp_host.host.cluster.liveness import Liveness
from acp_host.host.cluster.node import Node
from acp_host.host.session.hosted import HostedSession
from acp_host.host.session.orphans import Orphans
from acp_host.store import coordination
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.journal import new_session_id
from acp_host.store.sessions import load_tip
from acp_host.store.watcher import TICK
from acp_host.tasks import logger

_IDLE_TICK: Final = 2.0
_SURVEY_SIZE: Final = 500
_FEW: Final = 50  # sessions, which it is cheaper to look at than to choose among


class Registry(dict[str, HostedSession]):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._orphans = Orphans(node)
        self._position: int | None = None  # in the feed, up to which every session was looked at

    @asynccontextmanager
    async def open(self, session_id: str, caller: Caller) -> AsyncIterator[HostedSession]:
        """A session, up to date and kept in memory. One that the caller may not see is unknown."""
        if session_id not in self:
            tip = await self._node.store.reading(lambda conn: load_tip(conn, session_id))
            if session_id not in self:
                self[session_id] = HostedSession(self._node, self, session_id, tip.key, tip.state)
        hosted = self[session_id]
        with hosted.in_use():
            if hosted.creating or not caller.sees(hosted.state.owner):
                raise UnknownSessionError(session_id)
            await hosted.look()
            if hosted.purged or hosted.state.deleted_at is not None:
                raise UnknownSessionError(session_id)
            yield hosted

    @asynccontextmanager
    async def new(self, session_id: str | None = None) -> AsyncIterator[HostedSession]:
        """A session that is not yet in the log."""
        hosted = HostedSession(self._node, self, session_id or new_session_id(), 0, State())
        self[hosted.id] = hosted
        with hosted.in_use():
            yield hosted

    def release(self, session: HostedSession) -> None:
        is_needed = session.attachments or session.users or session.has_work
        if is_needed or self.get(session.id) is not session:
            return
        if session.runner:
            session.start_retiring()
        else:
            del self[session.id]
            self._node.changed.notify()

    def move(self, old_id: str, new_id: str) -> None:
        self[new_id] = self.pop(old_id)

    async def follow(self) -> None:
        """Follow other processes' writes, and take over from those that die."""
        cluster = self._node.cluster
        cluster.start_beating(self._has_work, self._announce_again)
        with self._node.store.watcher.subscribe(own_writes=False) as cluster.changes:
            last_full = last_search = monotonic()
            while True:
                interval = TICK if self._has_work() else _IDLE_TICK
                keys = await cluster.changes.wait(max(0, last_full + interval - monotonic()))
                if keys is None or monotonic() - last_full >= interval:
                    keys, last_full = None, monotonic()
                try:
                    await self._keep_up(await self._worth_a_look() if keys is None else keys)
                    if (
                        not (self._node.store.database.is_resting or self._node.draining)
                        and monotonic() - last_search >= _IDLE_TICK
                    ):
                        last_search = monotonic()
                        await self._take_up_awaited()
                        await self._orphans.sweep(self, self._resume)
                except Exception as error:
                    self._position = None
                    report = logger.debug if isinstance(error, StoreError) else logger.exception
                    report("Could not follow the database: %s", error)

    async def _worth_a_look(self) -> Collection[int]:
        """Of many sessions, those in which time or another process may have changed something."""
        node, everyone = self._node, {each.key for each in self.values()}
        keys = {each.key for each in self.values() if each.is_active}
        position, self._position, changed = self._position, None, None
        if len(everyone) - len(keys) > _FEW:
            self._position, changed = await node.store.changed_since(position)
        keys |= everyone if changed is None else changed
        if len(keys) > _FEW:
            alone = await node.store.reading(lambda conn: coordination.undisturbed(conn, node.id))
            keys -= {s.key for s in self.values() if s.key in alone and s.runs_by_itself}
        return keys

    async def _keep_up(self, keys: Collection[int]) -> None:
        changed = [s for s in self.values() if s.key and s.key in keys]
        for start in range(0, len(changed), _SURVEY_SIZE):
            await self._look(changed[start : start + _SURVEY_SIZE])
        for hosted in changed:
            if not hosted.runner and self.get(hosted.id) is hosted:
                with hosted.in_use():
                    await hosted.take_over()
        await self._node.cluster.save_presence()

    async def _look(self, some: list[HostedSession]) -> None:
        survey, waiting = await self._node.cluster.survey([hosted.key for hosted in some]), []
        for hosted in some:
            seen = survey.seen.get(hosted.key)
            if hosted.runner and seen and not seen.replies:  # nothing to wait for, so no task
                await hosted.observe(survey)
            else:
                waiting.append(hosted)
        await asyncio.gather(*(hosted.observe(survey) for hosted in waiting))

    async def _take_up_awaited(self) -> None:
        """Take up work that has fallen to this host, in sessions that are not in its memory."""
        node = self._node
        awaited = await node.store.reading(lambda conn: coordination.awaited_from(conn, node.id))
        for session_id in set(awaited) - self.keys():
            with suppress(UnknownSessionError):
                async with self.open(session_id, Caller.this_user()) as hosted:
                    await hosted.take_over()

    async def _resume(self, session_id: str, liveness: Liveness) -> None:
        async with self.open(session_id, Caller.this_user()) as hosted:
            hosted.liveness = liveness  # which has already waited for the last owner
            await hosted.take_over()

    def _has_work(self) -> bool:
        working = (hosted.state.busy or hosted.users for hosted in [*self.values()])
        return bool(self._orphans.watched) or any(working)

    def _announce_again(self) -> None:
        for hosted in self.values():
            hosted.clients_changed()
            hosted.inbox.fail_all()
