"""Packed chunks, the feed, large content stored once, wrapped agents' own sessions, and usage.

No event is rewritten. It uses none of the store's code, which moves on with later formats: it marks
the sessions as stale, and the store then rebuilds their projections.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import context, op

from acp_host.codec import loads

revision = "0002"
down_revision = "0001"

Key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    bind = op.get_bind()
    report = context.config.attributes.get("report", str)
    change_tables()
    script = Path(__file__).with_name(f"0002_{bind.dialect.name}.sql").read_text("utf-8")
    for statement in script.split(";\n\n"):
        bind.exec_driver_sql(statement, execution_options={"no_parameters": True})
    start_feed(bind)
    report("looking for the sessions of wrapped agents")
    record_agent_sessions(bind)
    bind.exec_driver_sql("INSERT INTO stale SELECT key FROM sessions")
    report("saving")


def required(name: str, kind: Any, **more: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **more)


def key(name: str, kind: Any = Key) -> sa.Column[Any]:
    return required(name, kind, primary_key=True, autoincrement=False)


def change_tables() -> None:
    for flag in ("adopted", "unlisted"):
        op.add_column("sessions", required(flag, sa.Boolean, server_default=sa.false()))
    op.add_column("events", sa.Column("chunks", sa.Integer))
    op.add_column("events", sa.Column("times", sa.Text))
    op.add_column("entities", sa.Column("source", sa.BigInteger))
    op.add_column("entities", sa.Column("source_bytes", sa.BigInteger))
    op.add_column("entities", sa.Column("audit", sa.Text))
    op.add_column("permissions", sa.Column("rule", sa.Text))
    op.add_column("sessions", required("activity", sa.Text, server_default="idle"))
    op.add_column("sessions", required("inherited", sa.BigInteger, server_default="0"))
    busy = sa.text("busy")
    op.create_index(
        "sessions_busy", "sessions", ["holder"], sqlite_where=busy, postgresql_where=busy
    )
    for column in (
        sa.Column("agent", sa.Text),
        required("interrupted", sa.Boolean, server_default=sa.false()),
        sa.Column("cost", sa.Double),
        *(sa.Column(f"{n}_tokens", sa.BigInteger) for n in ("total", "cached", "cache_write")),
        *(sa.Column(name, sa.Text) for name in ("model", "models")),
        sa.Column("rewound", sa.BigInteger),
    ):
        op.add_column("turns", column)
    op.create_table("stale", key("session"))
    op.create_table(
        "tail",
        key("lane", sa.Integer),
        key("position", sa.BigInteger),
        key("key", sa.BigInteger),
        required("at", sa.BigInteger),
        required("ref", sa.BigInteger),
        required("text", sa.Text),
        required("chunks", sa.Integer),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "commits",
        sa.Column("position", Key, primary_key=True),
        sa.Column("spans", sa.Text),
        sa.Column("merged", sa.LargeBinary),
    )
    op.create_table("rekeyed", key("old"), required("session", sa.BigInteger))
    op.create_table(
        "unindexed", key("key"), required("version", sa.BigInteger), required("done", sa.BigInteger)
    )
    op.create_table(
        "agent_sessions",
        key("session_id", sa.Text),
        key("agent", sa.Text),
        key("agent_session_id", sa.Text),
        required("seq", sa.BigInteger),
        sqlite_with_rowid=False,
    )
    op.create_index("agent_sessions_by_agent", "agent_sessions", ["agent", "agent_session_id"])


def start_feed(bind: sa.Connection) -> None:
    """The order of past commits is unknown, so each session counts as one."""
    for spans in (
        "'[[0,0,' || id || ']]' FROM purges ORDER BY id",
        "'[[' || key || ',1,' || head || ']]' FROM sessions ORDER BY key",
    ):
        bind.exec_driver_sql(f"INSERT INTO commits (spans) SELECT {spans}")


def record_agent_sessions(bind: sa.Connection) -> None:
    notes = (
        "SELECT e.key, e.body, s.session_id FROM events e JOIN sessions s ON s.key = e.key >> 32"
        " WHERE e.kind = '_host/note' AND e.ref IS NULL AND e.body LIKE :note"
        " AND e.key > :after ORDER BY e.key"
    )
    record = sa.text(
        "INSERT INTO agent_sessions VALUES (:session, :agent, :id, :seq)"
        " ON CONFLICT (session_id, agent, agent_session_id) DO UPDATE SET seq = excluded.seq"
    )
    for place, body, session_id in each_row(bind, notes, note='%"noteId":"acp_host/agent"%'):
        match loads(body).get("value"):
            # A fork has a copy of its source's note, but not the agent's session.
            case {"session": session, "agent": [str(program), str(name)], "id": str(agent_id)}:
                agent = program if name == "None" else name
                row = {"session": session, "agent": agent, "id": agent_id, "seq": place % 2**32}
                if session == session_id and is_id(agent) and is_id(agent_id):
                    bind.execute(record, row)


def is_id(text: str) -> bool:
    return 0 < len(text.encode()) <= 512 and "\0" not in text


def each_row(bind: sa.Connection, query: str, **params: Any) -> Iterator[Any]:
    """A page at a time, in the order of `key`."""
    after, page = 0, sa.text(f"{query} LIMIT 50")
    while rows := bind.execute(page, params | {"after": after}).all():
        yield from rows
        after = rows[-1].key
