"""Search over messages, tool calls, terminals, questions and errors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from heapq import merge
from itertools import groupby, islice, product
from typing import Any, Final, NamedTuple

from sqlalchemy import CTE, ColumnElement, Connection, Row, Select, func, literal_column, select

from acp_host.codec import storable, well_formed
from acp_host.conversation.events import MAX_SEQ, UNKNOWN_TIME, known_time
from acp_host.store import history
from acp_host.store.database import Database
from acp_host.store.queries.search_words import Query, Span
from acp_host.store.tables import IS_OPEN, entities, position, sessions, turns, unindexed
from acp_host.store.terms import SEARCHED_TYPES, searchable

Condition = ColumnElement[bool]

_SEARCHED: Final = entities.c.type.in_(SEARCHED_TYPES)
_FIRST_PAGE: Final = 64
_LARGEST_PAGE: Final = 65536
_ROWS_AT_ONCE: Final = 32


class Probes(NamedTuple):
    """How far PostgreSQL looks for a short way to the newest matches."""

    few_matches: tuple[int, ...] = (50, 5000)  # a term with no more than these is rare
    recent_rows: int = 2000


_PROBES: Final = Probes()


@dataclass(frozen=True, slots=True)
class Hit:
    session_id: str
    title: str | None  # the session's
    cwd: str
    owner: str | None
    deleted: bool
    inherited: bool  # a fork has copied it
    rewound: bool
    turn: int | None
    child: str  # the subagent session that it belongs to, or ""
    type: str  # one of SEARCHED_TYPES
    id: str
    seq: int  # of the entity's first event
    time: datetime | None  # None if it was adopted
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
    of_session: Sequence[Condition] = (),
    of_entity: Sequence[Condition] = (),
    probes: Probes = _PROBES,
) -> list[Hit]:
    """Matches in the newest session first, and the latest first within a session.

    `deleted` includes deleted sessions. `since` is inclusive and `until` is not.
    `of_session` and `of_entity` are further conditions on those two tables.
    """
    query = Query(well_formed(text))
    if not query:
        return []
    wanted = {sessions.c.owner: owner, sessions.c.cwd: cwd, sessions.c.session_id: session_id}
    visible = [c == storable(well_formed(v)) for c, v in wanted.items() if v is not None]
    if not deleted:
        visible.append(sessions.c.deleted_at.is_(None))
    conditions = list(of_entity)
    if since is not None:
        conditions.append(entities.c.at >= milliseconds(since))
    if until is not None:
        conditions.append(entities.c.at.between(UNKNOWN_TIME + 1, milliseconds(until) - 1))

    parts = _candidates(database, conn, query, probes)
    chosen = None
    if session_id is not None or of_session:
        chosen = select(sessions.c.key).where(*visible, *of_session)
        span = _span(conn, chosen)
        parts = [part.where(part.selected_columns.key.between(*span)) for part in parts]

    def kept(key: ColumnElement[int]) -> list[Condition]:
        session = key.op(">>")(literal_column("32"))
        seen = _has_row(sessions.c.key, session, visible) if chosen is None else session.in_(chosen)
        return [seen, _has_row(entities.c.key, key, conditions)] if conditions else [seen]

    indexed = (key for part in parts for key in _newest_first(conn, part, kept))
    # The index lacks the latest chunks of an open entity, and a long text at first.
    opened = select(entities.c.key).where(IS_OPEN).union_all(select(unindexed.c.key)).subquery()
    still_open = sorted(conn.scalars(select(opened).where(*kept(opened.c.key))), reverse=True)
    rows = _rows(conn, merge(indexed, still_open, reverse=True))
    hits = (hit for row in rows if (hit := _hit(conn, query, row)))
    return list(islice(hits, max(limit, 0)))


def matches_in(conn: Connection, session: int, seq: int, text: str) -> list[str]:
    """How the words of a search are spelled in one item."""
    row = conn.execute(select(entities).where(entities.c.key == position(session, seq))).first()
    found = history.as_of(conn, session, [row], MAX_SEQ) if row else []
    line, spans = (found and Query(well_formed(text)).snippet(searchable(found[0]))) or ("", [])
    return list(dict.fromkeys(line[start:end] for start, end in spans))


def milliseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


def _candidates(
    database: Database, conn: Connection, query: Query, probes: Probes
) -> list[Select[Any]]:
    """Queries for the keys that may match. Each one's keys are older than those before it."""
    if not query.terms:  # the index has no symbols
        return [select(entities.c.key)]
    if conn.dialect.name == "sqlite":
        return [database.matching(query.terms, query.prefixes)]
    # PostgreSQL's index has no order, so it reads every match of the first term. Begin with a
    # rare one or, failing that, with the latest rows, which often have matches enough.
    for few, term in product(probes.few_matches, query.terms):
        matches = _gathered(database.matching([term], query.prefixes))
        if conn.scalar(select(matches).offset(few).limit(1)) is None:
            rare_first = sorted(query.terms, key=lambda other: other != term)
            return [database.matching(rare_first, query.prefixes)]
    latest = select(entities.c.key).order_by(entities.c.key.desc())
    edge = conn.scalar(latest.offset(probes.recent_rows).limit(1)) or 0
    every = database.matching(query.terms, query.prefixes)
    key = every.selected_columns.key
    return [every.where(key > edge), every.where(key <= edge)]


def _span(conn: Connection, chosen: Select[Any]) -> tuple[int, int]:
    """The keys from the start of the first chosen session to the end of the last."""
    key = chosen.subquery().c.key
    first, last = conn.execute(select(func.min(key), func.max(key))).one()
    return position(first or 0, 0), position(last or 0, MAX_SEQ)


def _has_row(
    primary_key: ColumnElement[int], value: ColumnElement[int], conditions: list[Condition]
) -> Condition:
    # Not EXISTS, for which PostgreSQL may read the whole table.
    row = select(primary_key).where(primary_key == value, *conditions)
    return row.scalar_subquery().is_not(None)


def _gathered(candidates: Select[Any]) -> CTE:
    # Without the fence, PostgreSQL walks the whole table in the hope of an early match.
    return candidates.cte().prefix_with("MATERIALIZED", dialect="postgresql")


def _newest_first(
    conn: Connection, candidates: Select[Any], kept: Callable[[ColumnElement[int]], list[Condition]]
) -> Iterator[int]:
    found = _gathered(candidates)
    ordered = select(found.c.key).where(*kept(found.c.key)).order_by(found.c.key.desc())
    page, size = ordered, _FIRST_PAGE
    while True:
        keys = conn.scalars(page.limit(size)).all()
        yield from keys
        if len(keys) < size:
            return
        page, size = ordered.where(found.c.key < keys[-1]), min(size * 8, _LARGEST_PAGE)


def _rows(conn: Connection, keys: Iterator[int]) -> Iterator[Row[Any]]:
    distinct = (key for key, _ in groupby(keys))
    while some := list(islice(distinct, _ROWS_AT_ONCE)):
        rows = select(entities).where(entities.c.key.in_(some), _SEARCHED)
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
        session.owner,
        session.deleted_at is not None,
        entity.seq <= session.inherited,
        bool(conn.scalar(select(turns.c.rewound).filter_by(session=row.session, turn=entity.turn))),
        entity.turn,
        *entity.key,
        entity.seq,
        known_time(entity.at),
        *found,
    )
