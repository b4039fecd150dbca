"""Reading a conversation from the `entities` projection, as it stood at any sequence number."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from sqlalchemy import ColumnElement, Connection, TextClause, bindparam, select

from acp_host.codec import Json, dumps_text, storable
from acp_host.conversation.events import (
    FINAL_STATUSES,
    MAX_SEQ,
    MESSAGE_TYPES,
    Event,
    expand,
    text_block,
    text_of,
)
from acp_host.conversation.fold import Entity, Key, encode_output, key_of, terminal_text
from acp_host.store.damage import stored_json
from acp_host.store.log import PAGE_BYTES, LogReader
from acp_host.store.statement import Statement
from acp_host.store.tables import IS_OPEN, IS_UNFINISHED, entities, in_session, position, turns

PAGE_ENTITIES: Final = 500


def _in_session(*conditions: ColumnElement[bool] | TextClause) -> Statement:
    return Statement(
        select(entities).where(entities.c.session == bindparam("session"), *conditions)
    )


_PAGE = Statement(
    select(entities)
    .where(entities.c.key.between(bindparam("first"), bindparam("last")))
    .order_by(entities.c.key)
    .suffix_with(f"LIMIT {PAGE_ENTITIES}")
)
_BY_KEY = _in_session(*(entities.c[name] == bindparam(name) for name in ("child", "type", "id")))
_OPEN = _in_session(IS_OPEN)
_UNFINISHED = _in_session(IS_UNFINISHED)


def entity_row(session: int, entity: Entity, is_open: bool) -> Json:
    fields, text = entity.update, None
    if entity.type in MESSAGE_TYPES:
        text = storable(text_of(content := fields.get("content")))
        if content == [text_block(text)]:
            fields = fields.copy()
            del fields["content"]
    elif entity.type == "terminal":
        text = storable(terminal_text(fields)) or None  # SQLite's views cannot decode base64
        if text and fields["output"] == {"data": encode_output(text)}:
            fields = fields.copy()
            del fields["output"]
    return {
        "key": position(session, entity.seq),
        "session": session,
        "child": entity.child,
        "type": entity.type,
        "id": entity.id,
        "turn": entity.turn,
        "last_seq": entity.last_seq,
        "at": entity.at,
        "updated_at": entity.updated_at,
        "open": is_open,
        "status": (status := entity.status) and storable(status)[:100],
        "body": dumps_text(fields),
        "text": text,
    }


def stored_entity(row: Any) -> Entity:
    """A row of `entities` as it is, without the chunks that an open one has yet to take in."""
    key, _, child, entity_type, entity_id, turn, last_seq, at, updated_at, _, _, body, text = row
    fields = stored_json(body)
    if text is not None and entity_type == "terminal":
        fields.setdefault("output", {"data": encode_output(text)})
    elif text is not None and "content" not in fields:
        fields["content"] = [text_block(text)]
    seq = key & MAX_SEQ
    return Entity(child, entity_type, entity_id, seq, last_seq, turn, at, updated_at, fields)


def as_of(conn: Connection, session: int, rows: Iterable[Any], seq: int) -> list[Entity]:
    """Rows of one session's `entities`, brought forward or back to `seq` from the log."""
    result, behind = [], []
    for row in rows:
        entity = stored_entity(row)
        if entity.last_seq > seq:
            entity = entity.unborn()
            behind.append(entity)
        elif row[9]:  # open
            behind.append(entity)
        result.append(entity)
    catch_up(conn, session, behind, seq)
    return result


def catch_up(conn: Connection, session: int, behind: list[Entity], seq: int) -> None:
    if behind:
        by_key: dict[Key | None, Entity] = {entity.key: entity for entity in behind}
        reader = LogReader(session, min(entity.last_seq for entity in behind))
        for entry in reader.entries(conn, seq):
            if entity := by_key.get(key_of(entry)):
                entity.apply(entry)


def page(conn: Connection, session: int, after: int, seq: int) -> list[Entity]:
    """The next entities that began after `after`, as they stood at `seq`. Empty at the end."""
    cursor = _PAGE.run(conn, first=position(session, after + 1), last=position(session, seq))
    rows, size = [], 0
    for row in cursor:
        rows.append(row)
        size += len(row[-2]) + len(row[-1] or "")
        if size > PAGE_BYTES:
            break
    cursor.close()
    return as_of(conn, session, rows, seq)


def transcript(conn: Connection, session: int, seq: int, after: int = 0) -> Iterator[Entity]:
    while found := page(conn, session, after, seq):
        yield from found
        after = found[-1].seq


def stored_row(conn: Connection, session: int, key: Key) -> Any:
    rows = _BY_KEY.run(conn, session=session, child=key[0], type=key[1], id=key[2]).fetchall()
    return rows[0] if rows else None


def find(conn: Connection, session: int, key: Key, seq: int = MAX_SEQ) -> Entity | None:
    row = stored_row(conn, session, key)
    return as_of(conn, session, [row], seq)[0] if row and row[0] & MAX_SEQ <= seq else None


def ids(conn: Connection, session: int) -> set[str]:
    return set(conn.scalars(select(entities.c.id).where(entities.c.session == session)))


def final_statuses(conn: Connection, session: int) -> dict[Key, str]:
    """Of the tool calls and compactions that have ended."""
    query = select(*entities.c["child", "type", "id", "status"]).where(
        in_session(entities.c.key, session)
    )
    rows = conn.execute(query.where(entities.c.status.in_(FINAL_STATUSES)))
    return {(row.child, row.type, row.id): row.status for row in rows}


def exchanges(conn: Connection, session: int) -> list[tuple[str, str]]:
    """The text of each user message, and of the agent's messages that follow it."""
    said = entities.c.type.in_(["user_message", "agent_message"]), entities.c.child == ""
    rows = conn.execute(
        select(entities).where(in_session(entities.c.key, session), *said).order_by(entities.c.key)
    )
    found: list[tuple[str, list[str]]] = []
    for message in as_of(conn, session, rows.all(), MAX_SEQ):
        if message.type == "user_message":
            found.append((message.text, []))
        elif found and not message.is_notice:
            found[-1][1].append(message.text)
    return [(prompt, "".join(answer)) for prompt, answer in found]


def open_rows(conn: Connection, session: int) -> list[Any]:
    return list(_OPEN.run(conn, session=session))


def unfinished(conn: Connection, session: int, seq: int = MAX_SEQ) -> list[Entity]:
    """Tool calls and compactions that have no final status."""
    rows = [row for row in _UNFINISHED.run(conn, session=session) if row[0] & MAX_SEQ <= seq]
    return as_of(conn, session, sorted(rows), seq)


def message_events(conn: Connection, message_id: str) -> dict[int, list[Event]]:
    """The events that carry a message ID, by session. Forks share IDs with their source."""
    spans: dict[int, tuple[int, int]] = {}
    message_id = storable(message_id)
    of_message = select(entities.c.session, entities.c.key, entities.c.last_seq, entities.c.open)
    of_turn = select(turns.c.session, turns.c.first_seq, turns.c.last_seq)
    found = [
        (session, key & MAX_SEQ, None if is_open else last)
        for session, key, last, is_open in conn.execute(
            of_message.where(entities.c.id == message_id)
        )
    ]
    for session, first, last in (
        *found,
        *conn.execute(of_turn.where(turns.c.message_id == message_id)),
    ):
        known = spans.get(session, (MAX_SEQ, 0))
        spans[session] = min(known[0], first), max(known[1], last or MAX_SEQ)
    result = {}
    for session, (first, last) in sorted(spans.items()):
        entries = LogReader(session, first - 1).entries(conn, last)
        if matches := list(expand(e for e in entries if e.message_id == message_id)):
            result[session] = matches
    return result
