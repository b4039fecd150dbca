"""Comparing a session's projections with what its log says they should be.

The log is projected again into a scratch database, by the code that hosts use. Entities are
compared by what they mean, because when one settles depends on how its writer was interrupted.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, batched
from typing import Any, Final, NamedTuple

from sqlalchemy import Connection, Row, Table, create_engine, delete, select

from acp_host.codec import Json, loads
from acp_host.conversation.events import GENESIS, MAX_SEQ, extend_chain
from acp_host.conversation.state import State, snapshot_fields
from acp_host.store import history, tables
from acp_host.store.database import Database
from acp_host.store.errors import StoreError
from acp_host.store.log import LogReader
from acp_host.store.maintenance.chain import UNREADABLE
from acp_host.store.projector import Changes, Projector, summary
from acp_host.store.tables import entities, position, sessions
from acp_host.store.terms import searchable, terms

_ROWS_AT_ONCE: Final = 200


class Mismatch(NamedTuple):
    description: str  # empty if it is no fault, and only worth rewriting
    turn: int | None
    table: Table
    identity: Json  # the row's primary key
    row: Json | None  # as it should be, or None if it should not exist
    terms: list[str] | None = None  # under which the full-text index should list it


@contextmanager
def scratch_database() -> Iterator[Connection]:
    """It stays in memory while it is small, and then spills to a file that has no name."""
    engine = create_engine("sqlite://", creator=lambda: sqlite3.connect(""), paramstyle="named")
    try:
        with engine.connect() as conn:
            tables.metadata.create_all(conn)
            yield conn
    finally:
        engine.dispose()


def mismatches(
    database: Database, conn: Connection, scratch: Connection, session: Row[Any]
) -> Iterator[Mismatch]:
    """For a session whose log is sound."""
    expected = summary(_project(database, conn, scratch, session))
    if wrong := [name for name, value in expected.items() if session._mapping[name] != value]:
        what = f"its summary ({', '.join(wrong)}) does not match the log"
        yield Mismatch(what, None, sessions, {"key": session.key}, expected)
    for table, noun in (
        (tables.states, "its state"),
        (tables.turns, "the turn's record"),
        (tables.permissions, "a permission's record"),
    ):
        for identity, stored, due in _pairs(conn, scratch, table, session.key):
            if stored != due:
                found = _mismatch(noun, table, identity, stored, due and due._asdict())
                is_fault = not (table is tables.states and _serves(stored, due))
                yield found if is_fault else found._replace(description="")
    for some in batched(_pairs(conn, scratch, entities, session.key), _ROWS_AT_ONCE, strict=False):
        sound = []
        for identity, stored, due in some:
            if fault := _compare_entity(conn, session, identity, stored, due):
                yield fault
            elif stored:
                sound.append(stored)
        yield from _unlisted(database, conn, sound)


def _serves(stored: Row[Any] | None, due: Row[Any] | None) -> bool:
    """Whether a snapshot has the right state, or is of a version that nothing reads."""
    try:
        found, wanted = (snapshot_fields(loads(row.body)) if row else {} for row in (stored, due))
    except AttributeError, ValueError:
        return False
    return found in (None, wanted)


def _project(database: Database, conn: Connection, scratch: Connection, session: Row[Any]) -> State:
    for table in tables.PROJECTIONS:
        scratch.execute(delete(table))
    projector, reader, chain = Projector(State(), GENESIS, conn), LogReader(session.key), GENESIS
    while page := reader.page(conn, session.head):
        _, *links = accumulate(page, extend_chain, initial=chain)
        changes, chain = Changes(), links[-1]
        projector.project(scratch, session.key, page, links, changes)
        changes.texts.clear()
        changes.write(database, scratch)
    return projector.state


def _pairs(
    conn: Connection, scratch: Connection, table: Table, session: int
) -> Iterator[tuple[Json, Row[Any] | None, Row[Any] | None]]:
    """Each primary key that either database has, with the stored row and the one that is due."""
    names = table.primary_key.columns.keys()

    def by_identity(source: Connection, query: Any) -> dict[tuple[Any, ...], Row[Any]]:
        return {tuple(getattr(row, name) for name in names): row for row in source.execute(query)}

    for query in _slices(scratch, table, session):
        stored, due = by_identity(conn, query), by_identity(scratch, query)
        for identity in due | stored:
            yield dict(zip(names, identity, strict=True)), stored.get(identity), due.get(identity)


def _slices(scratch: Connection, table: Table, session: int) -> Iterator[Any]:
    """Queries that together cover a session's rows. Only entities are large."""
    if table is not entities:
        yield select(table).where(table.c.session == session)
        return
    key, first, end = entities.c.key, position(session, 0), position(session, MAX_SEQ)
    while first <= end:
        ahead = select(key).where(key >= first).order_by(key).offset(_ROWS_AT_ONCE).limit(1)
        last = scratch.scalar(ahead) or end
        yield select(entities).where(key.between(first, last))
        first = last + 1


def _mismatch(
    noun: str, table: Table, identity: Json, stored: Row[Any] | None, due: Json | None
) -> Mismatch:
    fault = "is missing" if stored is None else "does not match the log"
    turn = due.get("turn") if due else getattr(stored, "turn", None)
    return Mismatch(f"{noun} {fault}", turn, table, identity, due)


def _compare_entity(
    conn: Connection,
    session: Row[Any],
    identity: Json,
    stored: Row[Any] | None,
    due: Row[Any] | None,
) -> Mismatch | None:
    if stored == due or (stored and due and _mean_the_same(conn, session, stored, due)):
        return None
    found = _mismatch(_named(due or stored), entities, identity, stored, due and due._asdict())
    return found._replace(terms=due and terms(searchable(history.stored_entity(conn, due))))


def _unlisted(database: Database, conn: Connection, rows: list[Row[Any]]) -> Iterator[Mismatch]:
    """One term stands for each entity."""
    words = [terms(searchable(history.stored_entity(conn, row))) for row in rows]
    asked = {row.key: max(its) for row, its in zip(rows, words, strict=True) if its}
    absent = database.unlisted(conn, asked)
    for row, its in zip(rows, words, strict=True):
        if row.key in absent and not conn.scalar(select(tables.unindexed).filter_by(key=row.key)):
            what = f"{_named(row)} is missing from the search index"
            yield Mismatch(what, row.turn, entities, {"key": row.key}, row._asdict(), its)


def _named(entity: Any) -> str:
    return f"the stored {entity.type} {entity.id}"


def _mean_the_same(conn: Connection, session: Row[Any], stored: Row[Any], due: Row[Any]) -> bool:
    def meaning(row: Row[Any]) -> Json:
        (entity,) = history.as_of(conn, session.key, [row], session.head)
        settled = history.entity_row(session.key, entity, False)
        return settled | {"body": loads(settled["body"])}

    try:
        # The views read columns that a replay does not, so a row must also agree with itself.
        (source,) = history.sources(conn, [stored])
        entity = history.with_source(stored, source)
        rewritten = history.entity_row(session.key, entity, stored.open, source)
        if rewritten != stored._asdict() or stored.last_seq > session.head:
            return False
        return meaning(stored) == meaning(due)
    except (*UNREADABLE, StoreError):
        return False
