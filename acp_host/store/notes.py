"""A backend's private state: values in the log that no client is sent."""

from typing import Any

from sqlalchemy import Connection, select

from acp_host.codec import Json, dumps_within, loads
from acp_host.conversation import facts
from acp_host.conversation.events import MAX_SEQ
from acp_host.conversation.fold import checked_id
from acp_host.conversation.rewinds import Rewinds, kept
from acp_host.store import history
from acp_host.store.tables import entities, position


def fact(name: str, value: Any) -> Json:
    return facts.note(noteId=checked_id(name, "name"), value=loads(dumps_within(value)))


def value(conn: Connection, session: int, name: str, rewinds: Rewinds) -> Any:
    note = history.find(conn, session, ("", "note", checked_id(name, "name")))
    return note.update["value"] if note and kept([note], rewinds) else None


def values(conn: Connection, session: int, prefix: str, rewinds: Rewinds) -> list[Any]:
    """Of the notes whose names begin so, oldest first."""
    row = entities.c
    named = select(entities).where(
        row.key.between(position(session, 0), position(session, MAX_SEQ))
    )
    named = named.where(row.type == "note", row.id.startswith(prefix, autoescape=True))
    found = history.as_of(conn, session, conn.execute(named.order_by(row.key)).all(), MAX_SEQ)
    return [note.update["value"] for note in kept(found, rewinds) if note.id.startswith(prefix)]
