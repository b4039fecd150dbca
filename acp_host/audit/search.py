"""Search over prompts, answers, thoughts and tool calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from heapq import merge
from itertools import groupby, islice
from typing import Any, Final

from sqlalchemy import ColumnElement, Connection, Row, Select, literal_column, select

from acp_host.audit.query import Query, Span
from acp_host.codec import well_formed
from acp_host.conversation.events import MESSAGE_TYPES, to_datetime
from acp_host.store import history
from acp_host.store.database import Database
from acp_host.store.tables import IS_OPEN, MAX_SEQ, entities, position, sessions, storable
from acp_host.store.terms import searchable

_SEARCHED: Final = entities.c.type.in_([*sorted(MESSAGE_TYPES), "tool_call"])
_FIRST_PAGE: Final = 64
_LARGEST_PAGE: Final = 65536
_ROWS_AT_ONCE: Final = 32


@dataclass(frozen=True, slots=True)
class Hit:
    session_id: str
    title: str | None  # the session's
    cwd: str
    deleted: bool
    turn: int | None
    child: str  # the subagent session that it belongs to, or ""
    type: str  # user_message, agent_message, agent_thought or tool_call
    id: str
    seq: int  # of the entity's first event
    time: datetime
    snippet: str  # one line of stored text, not yet safe for a terminal or a page
    matches: list[Span]  # (start, end) in `snippet`, in order and not overlapping


def search(
    database: Database,
    conn: Connection,
    text: str,
    *,
    owner: str | None = None,
    cwd: str | None = None,
    session_id: str | None = None,
    deleted: bool = False,
    limit: int = 20,
    since: datetime | None = None,
    until: datetime | None = None,
) -> list[Hit]:
    """Matches in the newest session first, and the latest first within a session.

    `deleted` includes deleted sessions. `since` is inclusive and `until` is not.
    """
    query = Query(well_formed(text))
    if not query:
        return []
    wanted = {sessions.c.owner: owner, sessions.c.cwd: cwd, sessions.c.session_id: session_id}
    visible = [c == storable(well_formed(v)) for c, v in wanted.items() if v is not None]
    if not deleted:
        visible.append(sessions.c.deleted_at.is_(None))

    # The index lacks the latest chunks of an open entity, and any symbol.
    indexed = database.matching(query.terms) if query.terms else select(entities.c.key)
    if session_id is not None:
        session = conn.scalar(select(sessions.c.key).where(*visible)) or 0
        whole_session = position(session, 0), position(session, MAX_SEQ)
        indexed = indexed.where(indexed.selected_columns.key.between(*whole_session))
    still_open = select(entities.c.key).where(IS_OPEN, _seen(entities.c.key, visible))
    keys = merge(
        _newest_first(conn, indexed, visible),
        sorted(conn.scalars(still_open), reverse=True),
        reverse=True,
    )
    conditions: list[ColumnElement[bool]] = [_SEARCHED]
    if since is not None:
        conditions.append(entities.c.at >= round(since.timestamp() * 1000))
    if until is not None:
        conditions.append(entities.c.at < round(until.timestamp() * 1000))
    hits = (hit for row in _rows(conn, keys, conditions) if (hit := _hit(conn, query, row)))
    return list(islice(hits, max(limit, 0)))


def _seen(key: ColumnElement[int], visible: list[ColumnElement[bool]]) -> ColumnElement[bool]:
    # Not EXISTS, for which PostgreSQL may read every session.
    its_session = sessions.c.key == key.op(">>")(literal_column("32"))
    return select(sessions.c.key).where(its_session, *visible).scalar_subquery().is_not(None)


def _newest_first(
    conn: Connection, candidates: Select[Any], visible: list[ColumnElement[bool]]
) -> Iterator[int]:
    # Without the fence, PostgreSQL walks the whole table backwards in the hope of an early match.
    found = candidates.cte("found").prefix_with("MATERIALIZED", dialect="postgresql")
    ordered = select(found.c.key).where(_seen(found.c.key, visible)).order_by(found.c.key.desc())
    page, size = ordered, _FIRST_PAGE
    while True:
        keys = conn.scalars(page.limit(size)).all()
        yield from keys
        if len(keys) < size:
            return
        page, size = ordered.where(found.c.key < keys[-1]), min(size * 8, _LARGEST_PAGE)


def _rows(
    conn: Connection, keys: Iterator[int], conditions: list[ColumnElement[bool]]
) -> Iterator[Row[Any]]:
    distinct = (key for key, _ in groupby(keys))
    while some := list(islice(distinct, _ROWS_AT_ONCE)):
        rows = select(entities).where(entities.c.key.in_(some), *conditions)
        yield from conn.execute(rows.order_by(entities.c.key.desc())).all()


def _hit(conn: Connection, query: Query, row: Row[Any]) -> Hit | None:
    (entity,) = history.as_of(conn, row.session, [row], MAX_SEQ)
    found = query.snippet(searchable(entity))
    if found is None:
        return None
    session = conn.execute(select(sessions).where(sessions.c.key == row.session)).one()
    return Hit(
        session.session_id,
        session.title,
        session.cwd,
        session.deleted_at is not None,
        entity.turn,
        *entity.key,
        entity.seq,
        to_datetime(entity.at),
        *found,
    )
