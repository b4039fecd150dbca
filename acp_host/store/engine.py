"""An open database with its writer and threads, which `Store` and the host both work through."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Final, Self

import anyio.to_thread
from sqlalchemy import Connection

from acp_host.conversation.events import Draft, Entry
from acp_host.conversation.fold import checked_id
from acp_host.conversation.state import State
from acp_host.locations import default_database
from acp_host.store import coordination, tables
from acp_host.store.append import Tip, settle
from acp_host.store.database import Database, Location
from acp_host.store.errors import ConflictError, StoreError, UnknownSessionError
from acp_host.store.feed import changed_since
from acp_host.store.journal import Journal
from acp_host.store.migrate import ensure_schema
from acp_host.store.opening import open_database
from acp_host.store.sessions import load_tip
from acp_host.store.watcher import Watcher
from acp_host.store.writer import Writer

_RETIRED_AT_ONCE: Final = 32
_READERS: Final = 8
_JOBS: Final = 2


class Engine:
    database: Database
    writer: Writer
    watcher: Watcher
    open_journals = 1024  # the sessions that it keeps ready to append to

    def __init__(self, db: Location | None = None, *, create: bool = True) -> None:
        self._location = default_database() if db is None else db
        self._create = create
        self._journals: dict[str, Journal] = {}
        self._writing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(
                "acp_host runs on asyncio. Under trio, open the store with `Store.blocking`, and "
                "call it through `trio.to_thread.run_sync`. A host needs a thread of its own"
            ) from None
        self._threads = anyio.CapacityLimiter(_READERS)
        self._job_threads = anyio.CapacityLimiter(_JOBS)
        self._write_thread = anyio.CapacityLimiter(1)
        self.database = await anyio.to_thread.run_sync(
            lambda: open_database(self._location, create=self._create)
        )
        self.writer, self.watcher = Writer(self.database), Watcher(self.database)
        self._writing = asyncio.create_task(self.writer.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        writing, self._writing = self._writing, None
        assert writing
        self.writer.close()
        with anyio.CancelScope(shield=True):
            try:
                await writing
                while self._journals:
                    await self._retire_oldest()
            finally:
                await anyio.to_thread.run_sync(self.watcher.close)
                await anyio.to_thread.run_sync(self.database.close)

    async def reading[T](self, query: Callable[[Connection], T]) -> T:
        """Run a function on a snapshot of the database, off the event loop."""

        def run() -> T:
            with self.database.read() as conn:
                return query(conn)

        return await self._in_thread(run)

    async def _in_thread[T](self, work: Callable[[], T]) -> T:
        self._check_open()
        return await anyio.to_thread.run_sync(work, limiter=self._threads)

    async def changed_since(self, position: int | None) -> tuple[int, set[int] | None]:
        return await self._in_thread(lambda: changed_since(self.database, position))

    async def working[T](self, job: Callable[[Database], T]) -> T:
        """Run a long job, which takes its own transactions, off the event loop."""
        self._check_open()
        return await anyio.to_thread.run_sync(job, self.database, limiter=self._job_threads)

    def rest(self) -> None:
        """Let go of the database, so that its file is whole and can be copied or overwritten."""
        self.database.is_resting = True

    async def wake(self) -> None:
        """Raises StoreError if what is there now cannot be used."""
        if self.database.is_resting:
            await self._in_thread(lambda: ensure_schema(self.database, create=True))
            self.database.is_resting = False

    async def writing[T](self, change: Callable[[Connection], T]) -> T:
        """Run a function in a transaction, off the event loop."""

        def run() -> T:
            with self.database.write() as conn:
                return change(conn)

        self._check_open()
        return await anyio.to_thread.run_sync(run, limiter=self._write_thread)

    def journal(self, tip: Tip, on_commit: Callable[[list[Entry]], None] | None = None) -> Journal:
        def committed(entries: list[Entry]) -> None:
            self.watcher.wrote(tip.key)
            if on_commit:
                on_commit(entries)

        self._check_open()
        journal = Journal(self.writer, tip)
        journal.on_commit = committed
        return journal

    def _check_open(self) -> None:
        if self._writing is None:
            raise StoreError("The store is not open: use it in an `async with` block")

    async def _keep(self, journal: Journal) -> None:
        self._journals[journal.tip.session_id] = journal
        if len(self._journals) > self.open_journals:
            await self._retire_oldest()

    async def _retire_oldest(self) -> None:
        oldest = [self._journals.pop(each) for each in [*islice(self._journals, _RETIRED_AT_ONCE)]]
        if unsettled := [journal for journal in oldest if journal.tip.projector.has_open]:
            with suppress(StoreError):  # an open message is still found, only more slowly
                await anyio.to_thread.run_sync(self._settle, unsettled, limiter=self._write_thread)

    def _settle(self, journals: list[Journal]) -> None:
        """A new epoch makes any writer that remembers these messages as open read them afresh."""
        row = tables.sessions.c
        fence = tables.sessions.update().where(row.holder.is_(None)).values(epoch=row.epoch + 1)
        with self.database.write() as conn:
            for journal in journals:
                as_we_left_it = row.key == journal.tip.key, row.head == journal.committed
                if conn.execute(fence.where(*as_we_left_it)).rowcount:
                    settle(self.database, conn, load_tip(conn, journal.tip.session_id))

    async def _append(
        self,
        session_id: str,
        prepare: Callable[[State], list[Draft]],
        expected_seq: int | None,
        actor: str | None,
        even_deleted: bool = False,
    ) -> int:
        if actor is not None:
            checked_id(actor, "actor")
        journal, fresh = self._journals.get(session_id), False
        while True:
            if journal is None or journal.failure:
                journal, fresh = await self._reload(session_id), True
            state = journal.state
            refusal: StoreError | None = None
            updates = prepare(state)
            if state.deleted_at is not None and not even_deleted:
                refusal = UnknownSessionError(session_id)
            elif expected_seq not in (None, state.head):
                refusal = ConflictError(
                    f"Session {session_id} is at sequence {state.head}, not {expected_seq}"
                )
            if not fresh and (refusal or not updates):
                # Only the database can say no: another process may have moved on.
                journal, fresh = await self._reload(session_id), True
                continue
            if refusal:
                raise refusal
            journal.add_all(updates)
            head = journal.state.head
            try:
                await journal.flush()
            except ConflictError:
                continue
            if session_id not in self._journals:  # retired meanwhile, before these were written
                await self._keep(journal)
            return head

    async def _reload(self, session_id: str) -> Journal:
        tip = await self.reading(lambda conn: load_tip(conn, session_id))
        if tip.holder is not None:
            tip = await self.writing(partial(self._take_from_host, session_id, tip.holder))
        current = self._journals.get(session_id)
        usable = current and not current.failure and current.tip.epoch >= tip.epoch
        if current and usable and current.state.head >= tip.state.head:
            return current
        await self._keep(journal := self.journal(tip))
        return journal

    def _take_from_host(self, session_id: str, holder: str, conn: Connection) -> Tip:
        dead = [] if self.database.is_alive(conn, holder) else [holder]
        tip = coordination.claim(self.database, conn, session_id, None, dead)
        if tip is None:
            raise ConflictError(f"A host is working in session {session_id}")
        return tip
