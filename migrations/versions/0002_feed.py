"""Packed chunks, the feed, large content stored once, and wrapped agents' own sessions.

No event is rewritten. It uses none of the store's code, which moves on with later formats.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import context, op

from acp_host.codec import dumps_text, loads, storable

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
    terminals = "SELECT key, body FROM entities WHERE type = 'terminal' AND key > :after"
    for number, (place, body) in enumerate(each_row(bind, f"{terminals} ORDER BY key"), 1):
        report(f"making the output of terminal {number:,} searchable")
        decode_terminal(bind, place, body)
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


def decode_terminal(bind: sa.Connection, place: int, body: str) -> None:
    """The output moves to `text` where that loses nothing. The next writer indexes it."""
    fields, text = loads(body), ""
    with suppress(KeyError, TypeError, ValueError):
        text = storable(b64decode(fields["output"]["data"]).decode(errors="replace"))
    if text and fields["output"] == {"data": b64encode(text.encode()).decode()}:
        del fields["output"]
    row = {"key": place, "body": dumps_text(fields), "text": text or None}
    bind.execute(sa.text("UPDATE entities SET body = :body, text = :text WHERE key = :key"), row)
    bind.execute(sa.text("INSERT INTO unindexed VALUES (:key, 0, 0)"), row)


def each_row(bind: sa.Connection, query: str, **params: Any) -> Iterator[Any]:
    """A page at a time, in the order of `key`."""
    after, page = 0, sa.text(f"{query} LIMIT 50")
    while rows := bind.execute(page, params | {"after": after}).all():
        yield from rows
        after = rows[-1].key
