"""Wrapped agents' own sessions, adopted history, and the output of terminals as text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import op

from acp_host.codec import loads
from acp_host.conversation.agent_note import NOTE_PREFIX, AgentNote
from acp_host.conversation.events import MAX_SEQ
from acp_host.store import agents, history
from acp_host.store.terms import searchable, terms

revision = "0002"
down_revision = "0001"

_INDEX = {
    "sqlite": "INSERT INTO search (rowid, terms) VALUES (:key, :terms)",
    "postgresql": "INSERT INTO search"
    " VALUES (:key, array_to_tsvector(string_to_array(:terms, ' ')))",
}
_TERMS_PER_ROW = 4000  # PostgreSQL limits a tsvector to 1 MB


def upgrade() -> None:
    op.add_column(
        "sessions", sa.Column("adopted", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_table(
        "agent_sessions",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("agent_session_id", sa.Text(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("session_id", "agent", "agent_session_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("agent_sessions_by_agent", "agent_sessions", ["agent", "agent_session_id"])
    bind = op.get_bind()
    script = Path(__file__).with_name(f"0002_{bind.dialect.name}.sql").read_text("utf-8")
    for statement in script.split(";\n\n"):
        bind.exec_driver_sql(statement, execution_options={"no_parameters": True})
    record_agent_sessions(bind)
    index_terminals(bind)


def record_agent_sessions(bind: sa.Connection) -> None:
    notes = (
        "SELECT e.key, e.body, s.session_id FROM events e JOIN sessions s ON s.key = e.key >> 32"
        " WHERE e.kind = '_host/note' AND e.ref IS NULL AND e.body LIKE :note"
        " AND e.key > :after ORDER BY e.key"
    )
    for key, body, session_id in each_row(bind, notes, note=f'%"noteId":"{NOTE_PREFIX}"%'):
        note = AgentNote.read(loads(body).get("value"))
        if note and note.session == session_id:
            row = {"session_id": session_id, "agent": note.agent, "agent_session_id": note.id}
            agents.RECORD.run(bind, **row, seq=key & MAX_SEQ)


def index_terminals(bind: sa.Connection) -> None:
    terminals = "SELECT * FROM entities WHERE type = 'terminal' AND key > :after ORDER BY key"
    rewrite = sa.text("UPDATE entities SET body = :body, text = :text WHERE key = :key")
    for row in each_row(bind, terminals):
        terminal = history.stored_entity(row)
        bind.execute(rewrite, history.entity_row(row.session, terminal, row.open))
        words = terms(searchable(terminal))
        step = _TERMS_PER_ROW if bind.dialect.name == "postgresql" else len(words) + 1
        for start in range(0, len(words), step):
            some = {"key": row.key, "terms": " ".join(words[start : start + step])}
            bind.execute(sa.text(_INDEX[bind.dialect.name]), some)


def each_row(bind: sa.Connection, query: str, **params: Any) -> Iterator[Any]:
    """A page at a time, in the order of `key`."""
    after, page = 0, sa.text(f"{query} LIMIT 50")
    while rows := bind.execute(page, params | {"after": after}).all():
        yield from rows
        after = rows[-1].key
