"""Narrowing sessions, transcripts, events and search by directory, time, actor, turn or message."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Final

from sqlalchemy import Connection, Text, and_, case, exists, func, or_, select, true, union

from acp_host.codec import dumps_text, storable, well_formed
from acp_host.conversation import asks, audit
from acp_host.conversation.events import MAX_SEQ, UNKNOWN_TIME, Entry
from acp_host.conversation.fold import Entity, key_of
from acp_host.store.activity import Standing, abandoned_keys
from acp_host.store.database import Database
from acp_host.store.log import LogReader
from acp_host.store.queries import transcript
from acp_host.store.queries.search import Condition, Hit, milliseconds, search
from acp_host.store.queries.spending import models_of
from acp_host.store.queries.transcript import Ask, Item, TurnEnd, TurnInfo, TurnStart
from acp_host.store.sessions import SessionInfo, SessionPage, in_directories, list_page
from acp_host.store.tables import entities, permissions, sessions, turns

_PAGE: Final = 500


@dataclass(frozen=True, slots=True)
class Filter:
    """Every field that is given must match."""

    cwd: str | None = None  # this directory, or one inside it
    since: datetime | None = None
    until: datetime | None = None  # not included
    actor: str | None = None  # whose prompt began the turn, or who decided or acted
    turns: range | None = None
    message_id: str | None = None  # a message's or tool call's; a prompt's brings its turn
    agent: str | None = None  # a backend's name, with or without what comes before a slash
    model: str | None = None

    def keeps(self, turn: TurnInfo | None, at: int, actor: str | None, *ids: str | None) -> bool:
        """Whether something in a session matches, given the turn that it belongs to."""
        return (
            (self.since is None or at >= milliseconds(self.since))
            and (self.until is None or UNKNOWN_TIME < at < milliseconds(self.until))
            and (self.turns is None or (turn is not None and turn.turn in self.turns))
            and (self.actor is None or self.actor in (actor, turn and turn.actor))
            and (self.message_id is None or self.message_id in (*ids, turn and turn.message_id))
            and (self.agent is None or _is_named(turn.agent if turn else None, self.agent))
            and (self.model is None or (turn is not None and self.model in models_of(turn)))
        )

    def of_turn(self) -> Iterator[Condition]:
        """What the turn in a row of `turns` must meet, apart from its time and its messages."""
        if self.turns is not None:
            yield turns.c.turn.between(self.turns.start, self.turns.stop - 1)
        if self.agent is not None:
            yield _named(turns.c.agent, self.agent)
        if self.model is not None:
            model = _stored(self.model)
            among = turns.c.models.contains(f"{dumps_text(model)}:{{", autoescape=True)
            yield or_(turns.c.model == model, among)

    def covers(self, cwd: str) -> bool:
        """A client may have named either directory by its real path, or through a link."""
        if self.cwd is None or cwd == self.cwd:
            return True
        roots = tuple(_spellings(os.path.expanduser(self.cwd)))
        return os.path.isabs(cwd) and any(path.startswith(roots) for path in _spellings(cwd))


def _is_named(name: str | None, given: str) -> bool:
    return f"/{name}".lower().endswith(f"/{given}".lower())


def _named(column: Any, given: str) -> Condition:
    name = _stored(given).lower()
    lowered = func.lower(column, type_=Text)
    return or_(
        column == _stored(given), lowered == name, lowered.endswith(f"/{name}", autoescape=True)
    )


class _Turns:
    """Looks up one session's turns, cheaply if they are asked for in order."""

    def __init__(self, conn: Connection, session: int) -> None:
        self._conn = conn
        self._session = session
        self._current: TurnInfo | None = None
        self._later: Iterator[TurnInfo] = iter(())

    def get(self, number: int | None) -> TurnInfo | None:
        if number is None:
            return None
        if self._current is None or self._current.turn != number:
            self._current = next(self._later, None)
            if self._current is None or self._current.turn != number:
                self._later = transcript.turn_infos(self._conn, self._session, MAX_SEQ, number)
                self._current = next(self._later, None)
        return self._current


def find_sessions(
    database: Database,
    conn: Connection,
    wanted: Filter,
    *,
    state: str | None = None,
    deleted: bool = False,
) -> Iterator[SessionInfo]:
    """The sessions in which something matches, archived ones too, most recently active first."""
    page = SessionPage([], "")
    while page.next_cursor is not None:
        page = sessions_page(database, conn, wanted, state, deleted, page.next_cursor or None)
        yield from page.sessions


def sessions_page(
    database: Database,
    conn: Connection,
    wanted: Filter,
    state: str | None,
    deleted: bool,
    cursor: str | None,
    owner: str | None = None,
) -> SessionPage:
    dead = abandoned_keys(database, conn)
    return list_page(
        conn,
        *session_conditions(conn, wanted),
        *in_state(state, dead),
        owner=owner,
        deleted=deleted,
        archived="include",
        cursor=cursor,
        limit=_PAGE,
        abandoned=dead,
    )


def in_state(state: str | None, abandoned: Collection[int]) -> list[Condition]:
    found = case((sessions.c.key.in_(abandoned), "interrupted"), else_=sessions.c.activity)
    return [found == state] if state else []


def find_items(conn: Connection, session: Standing, wanted: Filter) -> Iterator[Item]:
    """The matching items, between the start and end of their turns."""
    after, until = _span(conn, session.key, wanted)
    found = transcript.walk(
        conn, session.key, session.state.head, after=after, until=until, died_at=session.died_at
    )
    return found if wanted == Filter(wanted.cwd) else _narrowed(found, wanted)


def find_entries(
    conn: Connection, session: int, after: int, until: int, wanted: Filter
) -> Iterator[Entry]:
    """The matching entries of the log that follow `after`, up to and including `until`."""
    first, last = _span(conn, session, wanted, of_events=True)
    entries = LogReader(session, max(after, first)).entries(conn, min(until, last))
    if wanted == Filter(wanted.cwd):
        return entries
    known = _Turns(conn, session)

    def matches(entry: Entry) -> bool:
        key = key_of(entry)
        ids = entry.message_id, key[2] if key else None
        return wanted.keeps(known.get(entry.turn), entry.at, entry.actor, *ids)

    return filter(matches, entries)


def find_text(
    database: Database,
    conn: Connection,
    text: str,
    wanted: Filter,
    *,
    session_id: str | None = None,
    owner: str | None = None,
    of_session: Iterable[Condition] = (),
    deleted: bool = False,
    limit: int,
) -> list[Hit]:
    """Like `search`, with every filter."""
    return search(
        database,
        conn,
        text,
        session_id=session_id,
        owner=owner,
        deleted=deleted,
        limit=limit,
        since=wanted.since,
        until=wanted.until,
        of_session=[
            *of_session,
            *session_conditions(conn, replace(wanted, since=None, until=None)),
        ],
        of_entity=list(_entity_conditions(wanted)),
    )


def _entity_conditions(wanted: Filter) -> Iterator[Condition]:
    its_turn = exists().where(
        turns.c.session == entities.c.session, turns.c.turn == entities.c.turn
    )
    if of_turn := [*wanted.of_turn()]:
        yield its_turn.where(*of_turn)
    if wanted.actor is not None:
        yield its_turn.where(turns.c.actor == _stored(wanted.actor))
    if wanted.message_id is not None:
        given = _stored(wanted.message_id)
        yield or_(entities.c.id == given, its_turn.where(turns.c.message_id == given))


def _narrowed(items: Iterable[Item], wanted: Filter) -> Iterator[Item]:
    start: TurnStart | None = None
    begun = False
    item_id: str | None
    for item in items:
        if isinstance(item, TurnStart):
            start, begun = item, False
        elif isinstance(item, TurnEnd):
            if begun:
                yield item
            start, begun = None, False
        else:
            if isinstance(item, Entity):
                actor, item_id = (
                    item.audit.get("by") if item.permission != audit.MODE else None,
                    item.id,
                )
            elif isinstance(item, Ask):
                call = asks.call_asked_about(item.params)
                actor, item_id = item.decided_by, call[2] if call else None
            else:
                actor, item_id = item.actor, None
            turn = start.info if start and start.info.turn == item.turn else None
            if wanted.keeps(turn, item.at, actor, item_id):
                if start and turn and not begun:
                    begun = True
                    yield start
                yield item


def _span(
    conn: Connection, session: int, wanted: Filter, of_events: bool = False
) -> tuple[int, int]:
    """Sequence numbers that every match follows, and that none is past. They part no turn."""
    numbers = wanted.turns
    if wanted.message_id is not None and not numbers:
        given = _stored(wanted.message_id)
        homes = union(
            select(entities.c.turn).where(entities.c.session == session, entities.c.id == given),
            select(turns.c.turn).where(turns.c.session == session, turns.c.message_id == given),
        )
        found = conn.scalars(homes).all()
        if found and None not in found:
            # A tool call in the background has events in later turns too.
            numbers = range(min(found), 2**31 - 1 if of_events else max(found) + 1)
    if not numbers:
        return 0, MAX_SEQ
    first, beyond = (
        next(transcript.turn_infos(conn, session, MAX_SEQ, number), None)
        for number in (numbers.start, numbers.stop)
    )
    if first is None:
        return 0, 0
    return first.first_seq - 1, beyond.first_seq - 1 if beyond else MAX_SEQ


def session_conditions(conn: Connection, wanted: Filter) -> Iterator[Condition]:
    if wanted.cwd is not None:
        yield in_directories(conn, wanted.covers)
    if wanted.message_id is not None:
        given = _stored(wanted.message_id)
        of_entity = select(entities.c.session).where(entities.c.id == given)
        of_turn = select(turns.c.session).where(turns.c.message_id == given)
        yield sessions.c.key.in_(union(of_entity, of_turn))
    if wanted.agent is not None or wanted.model is not None:
        used = exists().where(turns.c.session == sessions.c.key, *wanted.of_turn())
        unused = (
            [_named(sessions.c.backend, wanted.agent)] if wanted.agent and not wanted.model else []
        )
        yield or_(used, *unused)
    if (wanted.since, wanted.until, wanted.actor, wanted.turns) == (None, None, None, None):
        return

    def happened(actor: Any, first: Any, last: Any, turn: Any = None) -> Condition:
        conditions: list[Condition] = []
        if wanted.actor is not None:
            conditions.append(actor == _stored(wanted.actor))
        if wanted.since is not None:
            conditions.append(last >= milliseconds(wanted.since))
        if wanted.until is not None:
            conditions.append(first.between(UNKNOWN_TIME + 1, milliseconds(wanted.until) - 1))
        if wanted.turns is not None:
            conditions.append(turn.between(wanted.turns.start, wanted.turns.stop - 1))
        return and_(true(), *conditions)

    ended_at = func.coalesce(turns.c.ended_at, sessions.c.updated_at)
    decided_at = permissions.c.decided_at
    ways: list[Condition] = [
        exists().where(
            turns.c.session == sessions.c.key,
            happened(turns.c.actor, turns.c.started_at, ended_at, turns.c.turn),
        ),
        exists().where(
            permissions.c.session == sessions.c.key,
            happened(permissions.c.decided_by, decided_at, decided_at, permissions.c.turn),
        ),
    ]
    if wanted.turns is None:
        moments = sessions.c.created_at, sessions.c.updated_at
        ways += [happened(sessions.c.owner, moment, moment) for moment in moments]
    yield or_(*ways)


def _spellings(path: str) -> set[str]:
    return {_stored(os.path.join(p, "")) for p in (os.path.abspath(path), os.path.realpath(path))}


def _stored(text: str) -> str:
    return storable(well_formed(text))
