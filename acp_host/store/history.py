"""Reading a conversation from the `entities` projection, as it stood at any sequence number."""

from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from sqlalchemy import ColumnElement, Connection, TextClause, bindparam, select, text

from acp_host.codec import Json, dumps_text, storable
from acp_host.conversation.events import (
    MAX_SEQ,
    MESSAGE_TYPES,
    Event,
    expand,
    text_block,
    text_of,
)
from acp_host.conversation.fold import Entity, Key, encode_output, key_of, terminal_text
from acp_host.store.damage import stored_json
from acp_host.store.log import LogReader
from acp_host.store.statement import PAGE_BYTES, Statement, page_of
from acp_host.store.tables import IS_OPEN, IS_UNFINISHED, entities, in_session, position, turns
from acp_host.store.terms import ONLY_SEARCHED

LARGE: Final = 1024  # bytes of an update whose content an entity's row does not repeat
_LARGE_FIELDS: Final = ("content", "rawInput", "rawOutput")  # the views know these too
_COLUMNS: Final = ", ".join(entities.c.keys())
_BODY, _TEXT, _SOURCE, _SOURCE_BYTES, _AUDIT = range(11, 16)


class Source(NamedTuple):
    """An event that has some of an entity's fields."""

    seq: int
    size: int
    update: Json


def _in_session(*conditions: ColumnElement[bool] | TextClause) -> Statement:
    return Statement(
        select(entities).where(entities.c.session == bindparam("session"), *conditions)
    )


_PAGE, _PAGE_WITH_ERRORS = (
    page_of(
        f"SELECT {_COLUMNS} FROM entities WHERE key BETWEEN :first AND :last AND type {wanted}",
        _COLUMNS,
        "octet_length(body) + coalesce(octet_length(text), 0) + coalesce(source_bytes, 0)",
    )
    for wanted in (f"NOT IN {ONLY_SEARCHED}", "<> 'question'")
)
_BY_KEY = _in_session(*(entities.c[name] == bindparam(name) for name in ("child", "type", "id")))
_WHOLE: Final = "SELECT key, body FROM events WHERE ref IS NULL AND key"
_WHOLE_UPDATES = Statement(
    sqlite=text(f"{_WHOLE} IN (SELECT value FROM json_each(:keys))"),
    postgresql=text(f"{_WHOLE} = ANY (CAST(translate(:keys, '[]', '{{}}') AS bigint[]))"),
)
_OPEN = _in_session(IS_OPEN)
_UNFINISHED = _in_session(IS_UNFINISHED)


def entity_row(session: int, entity: Entity, is_open: bool, source: Source | None = None) -> Json:
    fields, text = entity.update, None
    theirs = source.update if source else {}
    shared = [name for name in _LARGE_FIELDS if fields.get(name) is theirs.get(name, ...)]
    if entity.type in MESSAGE_TYPES:
        text = storable(text_of(content := fields.get("content")))
        if content == [text_block(text)]:
            fields, text = _without(fields, "content"), None if "content" in shared else text
    elif entity.type == "terminal":
        text = storable(terminal_text(fields)) or None  # SQLite's views cannot decode base64
        if text and fields["output"] == {"data": encode_output(text)}:
            fields = _without(fields, "output")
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
        "body": dumps_text(_without(fields, *shared) if shared else fields),
        "text": text,
        "source": source.seq if source and shared else None,
        "source_bytes": source.size if source and shared else None,
        "audit": dumps_text(entity.audit) if entity.audit else None,
    }


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def sources(conn: Connection, rows: Sequence[Any]) -> list[Source | None]:
    """For each row of `entities`, the event that it points at, if any."""
    keys = [row[_SOURCE] and position(row[1], row[_SOURCE]) for row in rows]
    wanted = dumps_text([key for key in keys if key])
    whole = dict(_WHOLE_UPDATES.run(conn, keys=wanted).fetchall()) if any(keys) else {}

    def source(row: Any, key: int) -> Source:
        raw = whole.get(key) or LogReader(row[1]).update_at(conn, row[_SOURCE])
        return Source(row[_SOURCE], row[_SOURCE_BYTES], stored_json(raw))

    return [source(row, key) if key else None for row, key in zip(rows, keys, strict=True)]


def stored_entity(conn: Connection, row: Any) -> Entity:
    """A row of `entities` as it is, without the chunks that an open one has yet to take in."""
    return with_source(row, *sources(conn, [row]))


def with_source(row: Any, source: Source | None) -> Entity:
    key, _, child, entity_type, entity_id, turn, last_seq, at, updated_at, *_ = row
    fields, text = stored_json(row[_BODY]), row[_TEXT]
    if source:
        fields |= {n: v for n, v in source.update.items() if n in _LARGE_FIELDS and n not in fields}
    if text is not None and entity_type == "terminal":
        fields.setdefault("output", {"data": encode_output(text)})
    elif text is not None and "content" not in fields:
        fields["content"] = [text_block(text)]
    seq, audit = key & MAX_SEQ, stored_json(row[_AUDIT]) if row[_AUDIT] else {}
    place = seq, last_seq, turn, at, updated_at
    return Entity(child, entity_type, entity_id, *place, fields, audit)


def as_of(conn: Connection, session: int, rows: Sequence[Any], seq: int) -> list[Entity]:
    """Rows of one session's `entities`, brought forward or back to `seq` from the log."""
    result, behind = [], []
    for row, source in zip(rows, sources(conn, rows), strict=True):
        entity = with_source(row, source)
        if entity.audit and entity.audit["seq"] > seq:
            entity.audit = {}
        # An open call's row may have a title from after its `last_seq`.
        if entity.last_seq > seq or (row[9] and entity.type == "tool_call"):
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


def page(
    conn: Connection, session: int, after: int, seq: int, errors: bool = False
) -> list[Entity]:
    """The next entities that began after `after`, as they stood at `seq`. Empty at the end."""
    span = {"first": position(session, after + 1), "last": position(session, seq)}
    cursor = (_PAGE_WITH_ERRORS if errors else _PAGE).run(conn, **span)
    rows, size = [], 0
    for row in cursor:
        rows.append(row)
        size += len(row[_BODY]) + len(row[_TEXT] or "") + (row[_SOURCE_BYTES] or 0)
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


def statuses(conn: Connection, session: int) -> dict[Key, str]:
    """Of the tool calls and compactions."""
    query = select(*entities.c["child", "type", "id", "status"]).where(
        in_session(entities.c.key, session)
    )
    rows = conn.execute(query.where(entities.c.status.is_not(None)))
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


def running(conn: Connection, session: int) -> list[Key]:
    """The unfinished ones that are known to be going on."""
    rows = sorted(_UNFINISHED.run(conn, session=session))
    return [row[2:5] for row in rows if "status" not in stored_json(row[_AUDIT] or "{}")]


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
