"""The stretch of a session that one page shows. It is found by key, whatever the session's size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, Self

from sqlalchemy import Connection, select

from acp_host.conversation.fold import Entity
from acp_host.store.append import Tip
from acp_host.store.queries.transcript import (
    HIDDEN_TYPES,
    ITEM_KINDS,
    Ask,
    Item,
    turn_at,
    turn_start,
    walk,
)
from acp_host.store.tables import MAX_SEQ, entities, events, position

PAGE: Final = 100  # items, not counting each turn's heading and timeline
LIVE_PAGE: Final = 4 * PAGE  # what the last page may grow to while it is watched
_CONTEXT: Final = 10  # items before the one that a link points at


@dataclass(frozen=True, slots=True)
class Window:
    """The items that began after `after`, and no later than `until` if more follow."""

    after: int
    until: int | None

    @classmethod
    def starting(cls, conn: Connection, tip: Tip, after: int, size: int = PAGE) -> Self:
        beyond = _nth(conn, tip, after + 1, MAX_SEQ, size)
        return cls(after, None if beyond is None else _cut_before(conn, tip, beyond, after))

    @classmethod
    def ending(cls, conn: Connection, tip: Tip, until: int | None) -> Self:
        until = None if until is None or until >= tip.state.head else until
        return cls(_back(conn, tip, MAX_SEQ if until is None else until, PAGE), until)

    @classmethod
    def around(cls, conn: Connection, tip: Tip, seq: int) -> Self:
        if (first := cls.starting(conn, tip, 0)).until is None:
            return first
        return cls.starting(conn, tip, _back(conn, tip, seq, _CONTEXT))

    def items(self, conn: Connection, tip: Tip) -> Iterator[Item]:
        until = MAX_SEQ if self.until is None else self.until
        return walk(conn, tip.key, tip.state.head, after=self.after, until=until, plan_history=True)


def last_change(item: Item) -> int:
    """The sequence number of the last event that made a difference to an item."""
    if isinstance(item, Entity):
        return item.last_seq
    return item.answer.seq if isinstance(item, Ask) and item.answer else item.seq


def _back(conn: Connection, tip: Tip, seq: int, count: int) -> int:
    """Where a window begins that has `count` items up to `seq`."""
    if (excluded := _nth(conn, tip, 0, seq, count, backwards=True)) is None:
        return 0
    return _cut_before(conn, tip, _nth(conn, tip, excluded + 1, seq, 0) or seq, excluded - 1)


def _cut_before(conn: Connection, tip: Tip, seq: int, floor: int) -> int:
    """Just before an item; or before its turn's heading, if it is the first of that turn."""
    start = turn_start(conn, tip.key, turn_at(conn, tip.key, seq)) or 0
    is_first = start > floor + 1 and _nth(conn, tip, start, seq, 0) == seq
    return start - 1 if is_first else seq - 1


def _nth(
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
