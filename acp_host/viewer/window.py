"""The stretch of a session that one page shows. It is found by key, whatever the session's size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, Self

from acp_host.conversation.events import MAX_SEQ
from acp_host.conversation.fold import Entity
from acp_host.store.activity import Standing
from acp_host.store.database import Connection
from acp_host.store.queries.items import nth_item
from acp_host.store.queries.transcript import (
    Ask,
    Item,
    turn_at,
    turn_start,
    walk,
)

PAGE: Final = 100  # items, not counting each turn's heading and timeline
LIVE_PAGE: Final = 4 * PAGE  # what the last page may grow to while it is watched
_CONTEXT: Final = 10  # items before the one that a link points at


@dataclass(frozen=True, slots=True)
class Window:
    """The items that began after `after`, and no later than `until` if more follow."""

    after: int
    until: int | None

    @classmethod
    def starting(cls, conn: Connection, tip: Standing, after: int, size: int = PAGE) -> Self:
        beyond = nth_item(conn, tip, after + 1, MAX_SEQ, size)
        return cls(after, None if beyond is None else _cut_before(conn, tip, beyond, after))

    @classmethod
    def ending(cls, conn: Connection, tip: Standing, until: int | None) -> Self:
        until = None if until is None or until >= tip.state.head else until
        return cls(_back(conn, tip, MAX_SEQ if until is None else until, PAGE), until)

    @classmethod
    def around(cls, conn: Connection, tip: Standing, seq: int) -> Self:
        if (first := cls.starting(conn, tip, 0)).until is None:
            return first
        return cls.starting(conn, tip, _back(conn, tip, seq, _CONTEXT))

    def items(self, conn: Connection, tip: Standing) -> Iterator[Item]:
        until = MAX_SEQ if self.until is None else self.until
        return walk(
            conn,
            tip.key,
            tip.state.head,
            after=self.after,
            until=until,
            plan_history=True,
            died_at=tip.died_at,
        )


def last_change(item: Item) -> int:
    """The sequence number of the last event that made a difference to an item."""
    if isinstance(item, Entity):
        return max(item.last_seq, int(item.audit.get("seq", 0)))
    return item.answer.seq if isinstance(item, Ask) and item.answer else item.seq


def _back(conn: Connection, tip: Standing, seq: int, count: int) -> int:
    """Where a window begins that has `count` items up to `seq`."""
    if (excluded := nth_item(conn, tip, 0, seq, count, backwards=True)) is None:
        return 0
    return _cut_before(conn, tip, nth_item(conn, tip, excluded + 1, seq, 0) or seq, excluded - 1)


def _cut_before(conn: Connection, tip: Standing, seq: int, floor: int) -> int:
    """Just before an item; or before its turn's heading, if it is the first of that turn."""
    start = turn_start(conn, tip.key, turn_at(conn, tip.key, seq)) or 0
    is_first = start > floor + 1 and nth_item(conn, tip, start, seq, 0) == seq
    return start - 1 if is_first else seq - 1
