"""`Store`: the log on its own, for an agent that wants only persistence."""

import asyncio
import builtins
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Final, Self

import anyio.to_thread
from sqlalchemy import Connection, select

from acp_host.codec import Json
from acp_host.conversation import rewinds
from acp_host.conversation.config import options_after
from acp_host.conversation.events import MAX_SEQ, Entry, Event, Fact, expand
from acp_host.conversation.fold import Entity, checked_id
from acp_host.conversation.state import State
from acp_host.locations import default_database
from acp_host.store import coordination, history, sessions, tables
from acp_host.store.activity import abandoned_keys
from acp_host.store.append import Tip, settle
from acp_host.store.database import Database, Location
from acp_host.store.errors import ConflictError, StoreError, UnknownSessionError
from acp_host.store.feed import FeedItem, FeedReader, changed_since
from acp_host.store.journal import Journal, checked, created, new_session_id
from acp_host.store.log import LogReader
from acp_host.store.migrate import ensure_schema
from acp_host.store.opening import open_database
from acp_host.store.sessions import PAGE_SIZE, SessionPage, load_tip
from acp_host.store.watcher import TICK, Watcher
from acp_host.store.writer import Writer

_RETIRED_AT_ONCE: Final = 32
_READERS: Final = 8
_JOBS: Final = 2
_FOLLOW_TIMEOUT: Final = 1.0


class Store:
    """Sessions as append-only logs. Use it as `async with Store("sessions.db") as store`.

    `db` is a SQLite path or a `postgresql://` URL; the default is the user's own database.
    """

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

    async def create(
        self, cwd: Location, *, session_id: str | None = None, owner: str | None = None
    ) -> str:
        """Start a session, and return its ID. Raises ConflictError if that ID is taken."""
        session_id = (
            new_session_id() if session_id is None else checked_id(session_id, "session ID")
        )
        journal = self.journal(Tip(session_id))
        journal.add(created(os.path.abspath(cwd), owner), owner)
        try:
            await journal.flush()
        except ConflictError:
            raise ConflictError(f"There is already a session {session_id!r}") from None
        await self._keep(journal)
        return session_id

    async def append(
        self,
        session_id: str,
        *updates: Any,
        expected_seq: int | None = None,
        actor: str | None = None,
    ) -> int:
        """Add updates, all or none, and return the last one's sequence number once it is on disk.

        Updates are dictionaries or SDK models, in either version's shape. With `expected_seq`,
        raises ConflictError unless that is the number of the session's last event.
        """

        def each_checked(state: State) -> list[Json]:
            options, result = state.config_options, []
            for update in updates:
                result.append(checked(update, options))
                options = options_after(options, result[-1])  # a later mode change needs them
            return result

        return await self._append(session_id, each_checked, expected_seq, actor)

    async def delete(self, session_id: str, *, actor: str | None = None) -> None:
        """Hide a session from lists and clients. Its log stays."""
        await self._append(session_id, lambda _: [{"sessionUpdate": Fact.DELETED}], None, actor)

    async def restore(self, session_id: str, *, actor: str | None = None) -> None:
        """Undo `delete`."""

        def restored(state: State) -> list[Json]:
            return [] if state.deleted_at is None else [{"sessionUpdate": Fact.RESTORED}]

        await self._append(session_id, restored, None, actor, even_deleted=True)

    async def read(
        self, session_id: str, *, after: int = 0, limit: int | None = None
    ) -> list[Event]:
        """The events that follow sequence number `after`, the host's own facts among them."""

        def read(conn: Connection) -> list[Event]:
            reader = LogReader(sessions.key_of(conn, session_id), _bounded(after))
            until = MAX_SEQ if limit is None else _bounded(reader.after + limit)
            return list(islice(expand(reader.entries(conn, until)), limit))

        return await self.reading(read)

    async def is_reachable(self) -> bool:
        try:
            return bool(await self.reading(lambda conn: conn.scalar(select(1))))
        except StoreError:
            return False

    async def lookup(self, message_id: str) -> dict[str, list[Event]]:
        """The events that carry a message ID, by session ID. A prompt's ID brings its turn's."""

        def lookup(conn: Connection) -> dict[str, list[Event]]:
            found = history.message_events(conn, message_id)
            names = select(*tables.sessions.c["key", "session_id"])
            rows = conn.execute(names.where(tables.sessions.c.key.in_(found)))
            return {session_id: found[key] for key, session_id in rows}

        return await self.reading(lookup)

    async def transcript(self, session_id: str, *, at_seq: int | None = None) -> list[Entity]:
        """The conversation: each message, thought, tool call and plan as it stands, or stood."""

        def transcript(conn: Connection) -> list[Entity]:
            tip = load_tip(conn, session_id)
            seq = tip.state.head if at_seq is None else _bounded(at_seq)
            by_then = [each for each in tip.state.rewinds if each[1] <= seq]
            found = rewinds.kept(history.transcript(conn, tip.key, seq), by_then)
            return [entity for entity in found if entity.type not in ("note", "cursor")]

        return await self.reading(transcript)

    async def follow(self, session_id: str, *, after: int = 0) -> AsyncIterator[Event]:
        """Like `read`, and then each new event as any process commits it.

        Raises UnknownSessionError once the session is purged.
        """

        reader: LogReader

        def next_page(conn: Connection) -> builtins.list[Entry]:
            nonlocal reader
            # A redaction or a large import gives a session a new key.
            if (key := sessions.key_of(conn, session_id)) != reader.session:
                reader = LogReader(key, reader.after)
            return reader.page(conn)

        with self.watcher.subscribe(own_writes=True) as changes:
            tip = await self.reading(lambda conn: load_tip(conn, session_id))
            reader = LogReader(tip.key, _bounded(after))
            while True:
                entries = await self.reading(next_page)
                for event in expand(entries):
                    yield event
                while not entries and reader.session not in (
                    await changes.wait(_FOLLOW_TIMEOUT) or [reader.session]
                ):
                    pass

    async def feed(
        self, *, after: str | None = None, follow: bool = False
    ) -> AsyncIterator[FeedItem]:
        """Every session's events in the order of their commits, from the start or from a cursor.

        It ends with the last one, unless it is to `follow`. Raises ValueError for a bad cursor.
        """
        reader = await self._in_thread(lambda: FeedReader(self.database, after))
        with self.watcher.subscribe(own_writes=True) as changes:
            while (items := await self._in_thread(reader.page)) or follow:
                for item in items:
                    yield item
                if not items:
                    await changes.wait(TICK)

    async def list(
        self,
        *,
        cwd: Location | None = None,
        owner: str | None = None,
        cursor: str | None = None,
        limit: int = PAGE_SIZE,
    ) -> SessionPage:
        """One page of sessions, most recently active first."""
        directory = None if cwd is None else os.path.abspath(cwd)
        if limit < 1:
            raise ValueError("The limit must be at least 1")
        return await self.reading(
            lambda conn: sessions.list_page(
                conn,
                cwd=directory,
                owner=owner,
                cursor=cursor,
                limit=limit,
                abandoned=abandoned_keys(self.database, conn),
            )
        )

    # For the layers above.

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

    def journal(
        self, tip: Tip, on_commit: Callable[[builtins.list[Entry]], None] | None = None
    ) -> Journal:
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

    def _settle(self, journals: builtins.list[Journal]) -> None:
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
        prepare: Callable[[State], builtins.list[Json]],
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
            for update in updates:
                journal.add(update, actor)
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


def _bounded(seq: int) -> int:
    return min(max(seq, 0), MAX_SEQ - 1)
