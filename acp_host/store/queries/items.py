"""Where a session's items are, and when they happened, without reading what they say."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from sqlalchemy import Connection, bindparam, select

from acp_host.codec import storable
from acp_host.conversation.events import FINAL_STATUSES, MAX_SEQ
from acp_host.conversation.fold import Key
from acp_host.store.activity import Standing
from acp_host.store.damage import stored_json
from acp_host.store.queries.transcript import HIDDEN_TYPES, ITEM_KINDS
from acp_host.store.sessions import visible
from acp_host.store.statement import Statement
from acp_host.store.tables import entities, events, position, sessions, turns

_PAGE: Final = 5000
_PLACES: Final = 50
_TIMES = Statement(
    select(*entities.c["key", "child", "type", "id", "at", "updated_at", "open", "status", "audit"])
    .where(entities.c.key.between(bindparam("first"), bindparam("last")))
    .order_by(entities.c.key)
    .suffix_with(f"LIMIT {_PAGE}")
)


class ItemTimes(NamedTuple):
    seq: int
    key: Key
    at: int
    updated_at: int
    finished: bool


class Place(NamedTuple):
    session_id: str
    title: str | None
    cwd: str
    seq: int
    turn: int | None
    is_turn: bool  # a turn that has no item with its ID


def item_times(conn: Connection, session: int, first: int, last: int) -> Iterator[ItemTimes]:
    while True:
        span = {"first": position(session, first), "last": position(session, last)}
        rows = _TIMES.run(conn, **span).fetchall()
        for key, child, entity_type, entity_id, at, updated_at, is_open, status, known in rows:
            audit = stored_json(known) if known else {}
            finished = "status" in audit or (not is_open and status in (None, *FINAL_STATUSES))
            updated_at = audit.get("ended_at", updated_at)
            yield ItemTimes(
                key & MAX_SEQ, (child, entity_type, entity_id), at, updated_at, finished
            )
        if len(rows) < _PAGE:
            return
        first = (rows[-1][0] & MAX_SEQ) + 1


def places_of(
    conn: Connection, item_id: str, *, owner: str | None, session_id: str | None, deleted: bool
) -> list[Place]:
    """The items or turns with this ID, newest first. Forks' copies count if no other does."""
    within = [] if session_id is None else [sessions.c.session_id == storable(session_id)]
    of_item = entities.c.id == item_id, entities.c.type.not_in((*HIDDEN_TYPES, "other"))
    for table, seq, conditions in (
        (entities, entities.c.key.op("&")(MAX_SEQ), of_item),
        (turns, turns.c.first_seq, (turns.c.message_id == item_id,)),
    ):
        is_copy = seq <= sessions.c.inherited
        query = select(*sessions.c["session_id", "title", "cwd"], seq, table.c.turn, is_copy)
        query = query.where(table.c.session == sessions.c.key, *conditions, *within)
        query = query.where(*visible(owner, deleted)).order_by(is_copy, sessions.c.key.desc())
        if rows := conn.execute(query.limit(_PLACES)).all():
            return [Place(*row[:5], table is turns) for row in rows if row[5] == rows[0][5]]
    return []


def nth_item(
    conn: Connection, tip: Standing, first: int, last: int, skipped: int, backwards: bool = False
) -> int | None:
    """The sequence number of an item in a range, counting from either end."""
    found: list[int] = []
    for table, is_item in (
        (entities, entities.c.type.not_in(HIDDEN_TYPES)),
        (events, events.c.kind.in_(ITEM_KINDS)),
    ):
        key = table.c.key
        query = select(key).where(key.between(position(tip.key, first), position(tip.key, last)))
        query = query.where(is_item).order_by(key.desc() if backwards else key).limit(skipped + 1)
        seqs = {key & MAX_SEQ for key in conn.scalars(query)}
        found = sorted({*found, *seqs}, reverse=backwards)[: skipped + 1]
        if len(found) > skipped:  # so the log is read no further than this
            first, last = (found[-1], last) if backwards else (first, found[-1])
    return found[skipped] if len(found) > skipped else None
