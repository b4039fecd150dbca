"""`Store`: the log on its own, for an agent that wants only persistence."""

import builtins
import os
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any, Final

from sqlalchemy import Connection, select

from acp_host.codec import Json, dumps_within, loads
from acp_host.conversation import asks, chat, facts, rewinds, turns
from acp_host.conversation.config import options_after
from acp_host.conversation.events import MAX_SEQ, Draft, Entry, Event, Fact, expand
from acp_host.conversation.fold import Entity, checked_id
from acp_host.conversation.state import State
from acp_host.protocol import from_v1
from acp_host.protocol.capabilities import Client
from acp_host.protocol.dialect import Dialect
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.store import history, notes, replay, sessions, tables
from acp_host.store.activity import abandoned_keys
from acp_host.store.append import Tip
from acp_host.store.database import Location
from acp_host.store.engine import Engine
from acp_host.store.errors import ConflictError, StoreError, UnknownSessionError
from acp_host.store.feed import FeedItem, FeedReader
from acp_host.store.journal import checked, created, new_id, new_session_id
from acp_host.store.log import LogReader
from acp_host.store.queries.search import Hit, search
from acp_host.store.sessions import PAGE_SIZE, SessionPage, load_tip
from acp_host.store.watcher import TICK

_FOLLOW_TIMEOUT: Final = 1.0


class Store(Engine):
    """Sessions as append-only logs. Use it as `async with Store("sessions.db") as store`.

    `db` is a SQLite path or a `postgresql://` URL; the default is the user's own database.
    """

    @classmethod
    def blocking(
        cls, db: Location | None = None, *, create: bool = True
    ) -> AbstractContextManager[Any]:
        """For synchronous code: `with Store.blocking(db) as store`, and no `await` or `async`."""
        from acp_host.store.blocking import opened

        return opened(cls(db, create=create))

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

        def each_checked(state: State) -> list[Draft]:
            options, result = state.config_options, []
            for update in updates:
                result.append(checked(update, options))
                options = options_after(options, result[-1])  # a later mode change needs them
            return turns.recorded(state, result, actor)

        return await self._append(session_id, each_checked, expected_seq, actor)

    async def record_question(self, session_id: str, request: Any) -> str:
        """Log a permission request, in either version, before you send it. Returns its ID."""
        params = loads(dumps_within(from_v1.as_json(request)))
        params.pop("sessionId", None)
        params = from_v1.permission(params) if isinstance(params.get("toolCall"), dict) else params
        if not params.get("options"):
            raise ValueError("A permission request needs options")
        asked = facts.asked(askId=new_id("ask"), method=asks.PERMISSION, params=params)
        call = asks.subject_tool_call(params) or {}
        # Clients apply the subject as a patch.
        patch = [checked(call | {"sessionUpdate": "tool_call_update"}, [])] if len(call) > 1 else []
        await self._append(session_id, lambda _: [*map(Draft, [*patch, asked])], None, None)
        return str(asked["askId"])

    async def record_answer(
        self, session_id: str, question_id: str, response: Any, *, actor: str | None = None
    ) -> bool:
        """Log the client's response before you act on it. Returns whether it allows the call."""
        result, outcomes = loads(dumps_within(from_v1.as_json(response))), []

        def answered(state: State) -> list[Draft]:
            if (ask := state.asked.get(question_id)) is None:
                return []
            outcomes.append(asks.outcome_of(ask["params"], result))
            return [Draft(facts.answered(askId=question_id, result=result), actor)]

        await self._append(session_id, answered, None, actor)
        if not outcomes:
            raise ConflictError(f"The question {question_id!r:.100} is not open")
        return outcomes[-1].startswith("allow")

    async def remember(self, session_id: str, name: str, value: Any) -> None:
        """Keep a JSON value in the log, which no client is sent. A later value replaces it."""
        note = Draft(notes.fact(name, value))
        await self._append(session_id, lambda _: [note], None, None)

    async def recall(self, session_id: str, name: str) -> Any:
        """What `remember` last kept under a name, or None."""

        def recall(conn: Connection) -> Any:
            tip = load_tip(conn, session_id)
            return notes.value(conn, tip.key, name, tip.state.rewinds)

        return await self.reading(recall)

    async def fork(
        self, session_id: str, *, cwd: Location | None = None, owner: str | None = None
    ) -> str:
        """Copy the finished turns into a new session, and return its ID."""
        from acp_host.store.maintenance.fork import fork

        state, fork_id = (await self._listed(session_id)).state, new_session_id()
        made = created(state.cwd if cwd is None else os.path.abspath(cwd), owner or state.owner)
        where = {"cwd": made["cwd"], "owner": made["owner"], "actor": owner, "cursor_id": None}
        await self.working(partial(fork, source_id=session_id, new_id=fork_id, **where))
        await (await self._reload(fork_id)).announce()
        return fork_id

    async def purge(self, session_id: str, *, actor: str = "store") -> None:
        """Erase a session for good. Its forks stay. Raises ConflictError if a host is using it."""
        from acp_host.store.maintenance import purge

        checked_id(actor, "actor")
        await self.reading(lambda conn: sessions.key_of(conn, session_id))
        chosen = await self.reading(partial(purge.choose, session_ids=[session_id]))
        self._journals.pop(session_id, None)
        for conflict in await self.working(partial(purge.purge, chosen=chosen, actor=actor)):
            raise conflict

    async def delete(self, session_id: str, *, actor: str | None = None) -> None:
        """Hide a session from lists and clients. Its log stays."""
        deleted = Draft({"sessionUpdate": Fact.DELETED}, actor)
        await self._append(session_id, lambda _: [deleted], None, actor)

    async def restore(self, session_id: str, *, actor: str | None = None) -> None:
        """Undo `delete`."""

        def restored(state: State) -> list[Draft]:
            return (
                [] if state.deleted_at is None else [Draft({"sessionUpdate": Fact.RESTORED}, actor)]
            )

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

    async def chat_messages(self, session_id: str) -> builtins.list[Json]:
        """The conversation as the messages of a chat API, tool calls and their results included."""
        return chat.messages(await self.transcript(session_id))

    async def replay(
        self, session_id: str, *, protocol: int = 1, capabilities: Any = None
    ) -> AsyncIterator[Json]:
        """The updates that loading the session must send to a client with these capabilities."""
        if protocol not in (1, 2):
            raise ValueError("The protocol must be 1 or 2")
        client = Client.read(protocol, {}, from_v1.as_json(capabilities or {}), {})
        dialect = (V1Dialect if protocol == 1 else Dialect)(session_id, client)
        tip, after = await self._listed(session_id), 0

        def updates(frames: bytes) -> builtins.list[Json]:
            sent = (loads(frame)["params"] for frame in frames.splitlines())
            return [each["update"] for each in sent if each["sessionId"] == session_id]

        while after < tip.state.head:
            page = await self.reading(partial(replay.read, tip.key, tip.state, protocol, after))
            for update in updates(page.frames(dialect)):
                yield update
            after = page.last_seq
        for update in updates(dialect.frames(replay.COMPLETE) + dialect.current(tip.state)):
            yield update

    async def _listed(self, session_id: str) -> Tip:
        tip = await self.reading(lambda conn: load_tip(conn, session_id))
        if tip.state.deleted_at is not None:
            raise UnknownSessionError(session_id)
        return tip

    async def search(
        self, text: str, *, session_id: str | None = None, owner: str | None = None, limit: int = 20
    ) -> builtins.list[Hit]:
        """The items that have all of these words, in the newest session first."""
        within = partial(search, session_id=session_id, owner=owner, limit=limit)
        return await self.reading(lambda conn: within(self.database, conn, text))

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


def _bounded(seq: int) -> int:
    return min(max(seq, 0), MAX_SEQ - 1)
