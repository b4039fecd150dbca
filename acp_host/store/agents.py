"""Which sessions of which wrapped agents the log has, or has had."""

from collections.abc import Collection, Iterable
from typing import Final

from sqlalchemy import ColumnElement, Connection, Select, exists, or_, select, text, update

from acp_host.codec import Json
from acp_host.conversation.agent_note import NOTE_PREFIX, AgentNote
from acp_host.conversation.events import Entry, Event, Fact
from acp_host.store.statement import Statement
from acp_host.store.tables import agent_sessions, purges, sessions

_IDS_AT_ONCE: Final = 500
_OF_SESSION: Final = agent_sessions.c.session_id == sessions.c.session_id

RECORD: Final = Statement(
    text(
        "INSERT INTO agent_sessions VALUES (:session_id, :agent, :agent_session_id, :seq)"
        " ON CONFLICT (session_id, agent, agent_session_id) DO UPDATE SET seq = excluded.seq"
    )
)
# For a query of `sessions`: the agent that had each one last, and its ID for it.
LATEST: Final = [
    select(column)
    .where(_OF_SESSION)
    .order_by(agent_sessions.c.seq.desc())
    .limit(1)
    .scalar_subquery()
    .label(column.name)
    for column in agent_sessions.c["agent", "agent_session_id"]
]


def rows_in(session_id: str, entries: Iterable[Entry]) -> list[Json]:
    """The rows for `RECORD` that some of a session's entries call for."""
    return [
        {"session_id": session_id, "agent": note.agent, "agent_session_id": note.id, "seq": e.seq}
        for e in entries
        if e.kind == Fact.NOTE and isinstance(e, Event)
        if e.update["noteId"].startswith(NOTE_PREFIX)
        if (note := AgentNote.read(e.update["value"])) and note.session == session_id
    ]


def held_with(names: Collection[str], program: str | None) -> ColumnElement[bool]:
    """The sessions that a backend of one of these names has had, and those that none has.

    Format 0001 gives a wrapped agent's program as the backend, and its name only in a note.
    """
    noted = exists().where(_OF_SESSION)
    unnamed = or_(sessions.c.backend.is_(None), sessions.c.backend == program) & ~noted
    return or_(
        sessions.c.backend.in_(names), noted.where(agent_sessions.c.agent.in_(names)), unnamed
    )


def session_ids(conn: Connection, names: Collection[str], ids: Collection[str]) -> dict[str, str]:
    """The log's ID for each of an agent's sessions that it has, or had until a delete or purge."""
    query = select(*agent_sessions.c["agent_session_id", "session_id"])
    query = query.where(agent_sessions.c.agent.in_(names))
    found = _among(conn, query, ids)
    # A purge that came by import names only the session, whose ID is usually the agent's own.
    return _among(conn, select(purges.c.session_id, purges.c.session_id), ids) | found


def in_use(conn: Connection, ids: Collection[str]) -> set[str]:
    """Those that name a session, or once did."""
    columns = (table.c.session_id for table in (sessions, purges, agent_sessions))
    return {found for column in columns for found in _among(conn, select(column, column), ids)}


def agent_ids(conn: Connection, names: Collection[str], session_id: str) -> list[str]:
    """An agent's IDs for a session, the latest first. It gets a new one if it loses its own."""
    query = select(agent_sessions.c.agent_session_id).order_by(agent_sessions.c.seq.desc())
    mine = agent_sessions.c.session_id == session_id, agent_sessions.c.agent.in_(names)
    return list(conn.scalars(query.where(*mine)))


def rename(conn: Connection, key: int, session_id: str) -> bool:
    """Give a session that nobody knows of yet another ID, if that is unused."""
    if in_use(conn, [session_id]):
        return False
    conn.execute(update(sessions).where(sessions.c.key == key).values(session_id=session_id))
    return True


def _among(conn: Connection, pairs: Select[str, str], ids: Collection[str]) -> dict[str, str]:
    wanted, found = list(ids), dict[str, str]()
    for start in range(0, len(wanted), _IDS_AT_ONCE):
        some = pairs.selected_columns[0].in_(wanted[start : start + _IDS_AT_ONCE])
        found |= {row[0]: row[1] for row in conn.execute(pairs.where(some))}
    return found
