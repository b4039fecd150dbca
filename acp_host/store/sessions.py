"""Finding, listing and erasing sessions. Listing reads no event."""

import os.path
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace
from typing import Any, Final, Literal

from sqlalchemy import ColumnElement, Connection, bindparam, func, or_, select, tuple_

from acp_host.codec import dumps_text, storable
from acp_host.conversation.agent_note import NOTE_PREFIX, AgentNote
from acp_host.conversation.events import to_datetime, typed
from acp_host.conversation.fold import MAX_ID_BYTES
from acp_host.conversation.queue import steer_note
from acp_host.conversation.state import State, snapshot_fields
from acp_host.store import agents, history
from acp_host.store.append import Tip
from acp_host.store.damage import DamagedRowError, stored_json
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.log import LogReader
from acp_host.store.statement import Statement
from acp_host.store.tables import sessions, states, turns

PAGE_SIZE: Final = 100
Archived = Literal["exclude", "include", "only"]

Condition = ColumnElement[bool]

HAS_TITLE: Final = sessions.c.title.is_not(None)
_INFO: Final = select(sessions, *agents.LATEST)

_PLACE: Final = tuple_(sessions.c.updated_at, sessions.c.key)
_CURSOR: Final = re.compile(r"(\d{1,15})\.(\d{1,10})", re.ASCII)
_KEY = Statement(select(sessions.c.key).where(sessions.c.session_id == bindparam("session_id")))
_TIP = Statement(
    select(
        *sessions.c[
            "key", "head", "chain", "epoch", "holder", "imported", "unlisted", "updated_at"
        ],
        states.c.body,
    )
    .outerjoin(states, states.c.session == sessions.c.key)
    .where(sessions.c.session_id == bindparam("session_id"))
)


@dataclass(frozen=True, slots=True)
class SessionInfo:
    session_id: str
    cwd: str
    additional_directories: list[str]
    title: str | None
    owner: str | None
    turns: int
    head: int  # the sequence number of its last event
    busy: bool
    created_at: datetime
    updated_at: datetime
    archived_at: datetime | None
    deleted_at: datetime | None
    backend: str | None
    agent: str | None  # the wrapped agent that had it last
    agent_session_id: str | None
    adopted: bool  # some of its history came from that agent's replay
    state: str  # working, waiting (for an answer), interrupted or idle
    forked_from: str | None

    @classmethod
    def from_row(cls, row: Any, is_abandoned: bool) -> SessionInfo:
        return cls(
            row.session_id,
            row.cwd,
            stored_json(row.directories or "[]"),
            row.title,
            row.owner,
            row.turns,
            row.head,
            row.busy and not is_abandoned,
            to_datetime(row.created_at),
            to_datetime(row.updated_at),
            None if row.archived_at is None else to_datetime(row.archived_at),
            None if row.deleted_at is None else to_datetime(row.deleted_at),
            row.backend,
            row.agent,
            row.agent_session_id,
            row.adopted,
            "interrupted" if is_abandoned else row.activity,
            row.forked_from,
        )


@dataclass(frozen=True, slots=True)
class SessionPage:
    sessions: list[SessionInfo]
    next_cursor: str | None


def load_tip(conn: Connection, session_id: str) -> Tip:
    """A session as it stands, deleted or not."""
    rows = _TIP.run(conn, session_id=storable(session_id)).fetchall()
    if not rows:
        raise UnknownSessionError(session_id)
    key, head, chain, epoch, holder, imported, unlisted, updated_at, body = rows[0]
    last = LogReader(key, head - 1).page(conn, head)
    if body is None or not last:
        raise StoreError(f"Session {session_id} is damaged; run `acp-host verify`")
    latest = {"head": head, "at": last[0].at, "updated_at": updated_at}
    try:
        fields = snapshot_fields(stored_json(body))
        state = state_at(conn, key, head) if fields is None else State(**fields | latest)
    except (AttributeError, TypeError) as error:
        raise DamagedRowError(error) from None
    return Tip(session_id, key, state, chain, epoch, holder, imported or 0, bool(unlisted))


def key_of(conn: Connection, session_id: str) -> int:
    for (key,) in _KEY.run(conn, session_id=storable(session_id)).fetchall():
        return int(key)
    raise UnknownSessionError(session_id)


def state_at(conn: Connection, session: int, seq: int) -> State:
    """Folded from the log."""
    state = State()
    for entry in LogReader(session).entries(conn, seq):
        state.apply(entry)
    return state


def id_spellings(typed: str) -> tuple[str, str]:
    """What an ID that someone typed may be, in lower case: "sess_" can be left out."""
    lowered = storable(typed).strip().lower()
    return lowered, f"sess_{lowered}"


def id_begins_with(typed: str) -> ColumnElement[bool]:
    lowered, typed = func.lower(sessions.c.session_id), typed[: 2 * MAX_ID_BYTES]
    exact = sessions.c.session_id == storable(typed).strip()  # SQLite lowers only ASCII
    return or_(exact, *(lowered.startswith(each, autoescape=True) for each in id_spellings(typed)))


def mentions(words: str) -> Condition:
    """In its title, ID or directory."""
    columns = sessions.c["title", "session_id", "cwd"]
    return or_(*(column.icontains(words, autoescape=True) for column in columns))


def info_at(conn: Connection, session: int, state: State, is_abandoned: bool) -> SessionInfo:
    """A session as it stood in one of its states."""
    row = conn.execute(_INFO.where(sessions.c.key == session)).one()._asdict()
    then = ("title", "turns", "head", "busy", "activity", "updated_at", "archived_at", "deleted_at")
    return SessionInfo.from_row(
        SimpleNamespace(**row | {name: getattr(state, name) for name in then}), is_abandoned
    )


def head_of(conn: Connection, session: int) -> int | None:
    """None if the session has been purged."""
    head: int | None = conn.scalar(select(sessions.c.head).where(sessions.c.key == session))
    return head


def list_page(
    conn: Connection,
    *conditions: ColumnElement[bool],
    cwd: str | None = None,
    owner: str | None = None,
    archived: Archived = "exclude",
    deleted: bool = False,
    cursor: str | None = None,
    limit: int = PAGE_SIZE,
    abandoned: Container[int] = (),
) -> SessionPage:
    """Sessions, most recently active first. Raises ValueError for a cursor that is not ours."""
    query = _INFO.where(*conditions, *visible(owner, deleted))
    if cwd is not None:
        query = query.where(sessions.c.cwd == cwd)
    if archived != "include":
        is_archived = sessions.c.archived_at.is_not(None)
        query = query.where(is_archived if archived == "only" else ~is_archived)
    if cursor is not None:
        query = query.where(read_cursor(cursor) > _PLACE)
    newest_first = query.order_by(sessions.c.updated_at.desc(), sessions.c.key.desc())
    rows = conn.execute(newest_first.limit(limit + 1)).all()
    found = [SessionInfo.from_row(row, row.key in abandoned) for row in rows[:limit]]
    return SessionPage(found, _cursor(rows[limit - 1]) if len(rows) > limit else None)


def visible(owner: str | None, deleted: bool) -> list[Condition]:
    """One owner's sessions, or everyone's; with the deleted ones or without."""
    owned = [] if owner is None else [sessions.c.owner == storable(owner)]
    return owned if deleted else [*owned, sessions.c.deleted_at.is_(None)]


def previous_cursor(
    conn: Connection, conditions: Iterable[Condition], cursor: str, limit: int
) -> str | None:
    """Of the page before the one at `cursor`. None if that is the first."""
    place = sessions.c.updated_at, sessions.c.key
    newer = select(*place).where(*conditions, read_cursor(cursor) <= _PLACE).order_by(*place)
    row = conn.execute(newer.offset(limit).limit(1)).first()
    return _cursor(row) if row else None


def _cursor(row: Any) -> str:
    return f"{row.updated_at}.{row.key}"


def read_cursor(cursor: str) -> tuple[int, int]:
    """The time and the key of the last session on a page."""
    if not (match := _CURSOR.fullmatch(cursor)):
        raise ValueError("The cursor is not one that a list of sessions gave")
    return int(match[1]), int(match[2])


def in_directories(conn: Connection, wanted: Callable[[str], bool]) -> ColumnElement[bool]:
    """The sessions whose directory is wanted. Only the disk knows where a path leads."""
    known = conn.scalars(select(sessions.c.cwd).distinct()).all()
    return sessions.c.cwd.in_(list(filter(wanted, known)))


def in_directory(conn: Connection, directory: str) -> ColumnElement[bool]:
    """The sessions in one directory, however their clients spelled it."""

    def place(path: str) -> str:
        return os.path.realpath(path) if os.path.isabs(path) else os.path.normpath(path)

    wanted = place(directory)
    return in_directories(conn, lambda cwd: place(cwd) == wanted)


def backend_name(conn: Connection, session_id: str) -> str | None:
    """Format 0001 gives a wrapped agent's program as the backend, and its name only in a note."""
    row = conn.execute(select(sessions).where(sessions.c.session_id == session_id)).one_or_none()
    found = row and history.find(conn, row.key, ("", "note", NOTE_PREFIX))
    value: Any = found.update["value"] if found else None
    if row and (note := AgentNote.read(value)) and value["agent"][0] == row.backend:
        return note.agent
    return row.backend if row else None


def titled_by_user(conn: Connection, session_id: str) -> bool:
    return load_tip(conn, session_id).state.titled_by_user


def prompt_with_key(conn: Connection, session: int, idempotency_key: str) -> str | None:
    """The ID of the prompt that was inserted or steered with this key."""
    query = select(turns.c.message_id).where(
        turns.c.session == session, turns.c.idempotency_key == dumps_text(idempotency_key)
    )
    note = history.find(conn, session, ("", "note", steer_note(idempotency_key)))
    found: str | None = typed(note.update, "value", str) if note else conn.scalar(query)
    return found
