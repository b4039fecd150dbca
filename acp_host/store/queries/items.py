"""Where a session's items are, and when they happened, without reading what they say."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from sqlalchemy import Connection, bindparam, select

from acp_host.codec import storable
from acp_host.conversation.events import FINAL_STATUSES, MAX_SEQ
from acp_host.conversation.fold import Key
from acp_host.store.append import Tip
from acp_host.store.queries.transcript import HIDDEN_TYPES, ITEM_KINDS
from acp_host.store.statement import Statement
from acp_host.store.tables import entities, events, position, sessions, turns

_PAGE: Final = 5000
_TIMES = Statement(
    select(*entities.c["key", "child", "type", "id", "at", "updated_at", "open", "status"])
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
    seq: int | None  # of the item; None for a turn that has none with its ID
    turn: int | None


def item_times(conn: Connection, session: int, first: int, last: int) -> Iterator[ItemTimes]:
    while True:
        span = {"first": position(session, first), "last": position(session, last)}
        rows = _TIMES.run(conn, **span).fetchall()
        for key, child, entity_type, entity_id, at, updated_at, is_open, status in rows:
            finished = not is_open and status in (None, *FINAL_STATUSES)
            yield ItemTimes(
                key & MAX_SEQ, (child, entity_type, entity_id), at, updated_at, finished
            )
        if len(rows) < _PAGE:
            return
        first = (rows[-1][0] & MAX_SEQ) + 1


def place_of(
    conn: Connection, item_id: str, *, owner: str | None, session_id: str | None, deleted: bool
) -> Place | None:
    """The oldest session that has an item or a turn with this ID."""
    wanted = {sessions.c.owner: owner, sessions.c.session_id: session_id}
    visible = [column == storable(value) for column, value in wanted.items() if value is not None]
    if not deleted:
        visible.append(sessions.c.deleted_at.is_(None))
    found = select(sessions.c.session_id).where(*visible).order_by(sessions.c.key).limit(1)
    entity = found.add_columns(entities.c.key, entities.c.turn).where(
        entities.c.session == sessions.c.key,
        entities.c.id == item_id,
        entities.c.type.not_in((*HIDDEN_TYPES, "other")),
    )
    if row := conn.execute(entity).first():
        return Place(row.session_id, row.key & MAX_SEQ, row.turn)
    turn = found.add_columns(turns.c.turn).where(
        turns.c.session == sessions.c.key, turns.c.message_id == item_id
    )
    row = conn.execute(turn).first()
    return Place(row.session_id, None, row.turn) if row else None


def nth_item(
    conn: Connection, tip: Tip, first: int, last: int, skipped: int, backwards: bool = False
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
