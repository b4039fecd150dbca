"""Writing a whole session in one transaction, for forks and imports."""

from collections.abc import Iterable, Iterator
from itertools import chain
from time import time

from sqlalchemy import Connection

from acp_host.codec import Json, dumps
from acp_host.conversation import facts
from acp_host.conversation.events import Entry, Event, Run
from acp_host.store import history
from acp_host.store.append import Batch, Tip, append, settle
from acp_host.store.database import Database
from acp_host.store.errors import ConflictError, UnknownSessionError
from acp_host.store.log import PAGE_BYTES, PAGE_ROWS, LogReader
from acp_host.store.sessions import load_tip
from acp_host.store.tables import turns


def write_entries(database: Database, conn: Connection, tip: Tip, entries: Iterable[Entry]) -> None:
    """Append entries that are already numbered, in bounded batches."""
    for batch in batches(entries):
        if append(database, conn, [Batch(tip, batch)]):
            raise ConflictError(f"Session {tip.session_id} exists already, or has changed")


def batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += sum(map(len, entry.texts)) if isinstance(entry, Run) else len(entry.raw)
        many = len(batch) >= PAGE_ROWS // 4 or entry.last_seq - batch[0].seq > 4 * PAGE_ROWS
        if many or size > PAGE_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def fork(
    database: Database,
    conn: Connection,
    source_id: str,
    new_id: str,
    *,
    cursor_id: str | None,
    cwd: str | None,
    owner: str | None,
    actor: str | None,
) -> None:
    """Copy a session's finished turns, or those before a cursor, into a new session.

    A copy, so that the fork outlives a purge of its source. Raises ValueError for a bad cursor.
    """
    source = load_tip(conn, source_id)
    if source.state.deleted_at is not None:
        raise UnknownSessionError(source_id)
    state, until = source.state, source.state.head
    first_left_out = state.turns if state.in_turn else None
    if cursor_id is not None:
        cursor = history.find(conn, source.key, ("", "cursor", cursor_id.replace("\0", "")))
        if cursor is None or cursor.turn is None:
            raise ValueError(f"The session has no cursor {cursor_id[:100]!r}")
        anchor = cursor.update.get("anchor")
        after = isinstance(anchor, dict) and anchor.get("position") == "after"
        if not after:
            first_left_out = cursor.turn
        elif cursor.turn < state.turns:
            first_left_out = cursor.turn + 1
    if first_left_out is not None:
        of_turn = turns.select().where(
            turns.c.session == source.key, turns.c.turn == first_left_out
        )
        until = conn.execute(of_turn).one().first_seq - 1

    tip = Tip(new_id)
    write_entries(database, conn, tip, LogReader(source.key).entries(conn, until))
    # What was waiting or running in the source stays there.
    closing: Iterable[Json] = chain(
        (facts.dropped(promptId=p, reason="forked") for p in tip.state.held),
        (facts.answered(askId=a, result=None) for a in tip.state.asked),
        [{"sessionUpdate": "state_update", "state": "idle"}]
        * bool(tip.state.status.get("background")),
        [facts.created(cwd=cwd or state.cwd, owner=owner, forkedFrom=source_id)],
    )
    at = max(int(time() * 1000), tip.state.at)
    events = [
        Event(seq, at, None, update.get("promptId"), actor, update, dumps(update))
        for seq, update in enumerate(closing, until + 1)
    ]
    write_entries(database, conn, tip, events)
    settle(database, conn, tip)
