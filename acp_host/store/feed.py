"""Every session's events, in the order of their commits."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from operator import itemgetter
from typing import Final

from cachetools import LRUCache
from sqlalchemy import Connection, select

from acp_host.codec import dumps
from acp_host.conversation.events import MAX_SEQ, Event, Fact, expand
from acp_host.store.commits import Span, spans_after
from acp_host.store.database import Database
from acp_host.store.log import LogReader
from acp_host.store.statement import PAGE_BYTES
from acp_host.store.tables import purges, rekeyed, sessions

# A commit's position, a session's key, a sequence number, and the end of the event's time. A
# database that was restored gives the first three out again, and the last tells the two apart.
_CURSOR: Final = re.compile(r"(\d{1,18})-(\d{1,10})-(\d{1,10})-(\d{1,6})", re.ASCII)
_TIMES: Final = 1_000_000
_SPANS_AT_ONCE: Final = 4096
_AHEAD_EVENTS: Final = 128
_AHEAD_BYTES: Final = 64 * 1024 * 1024
_EVENT_OVERHEAD: Final = 600


class CursorError(ValueError):
    """A cursor that names no event of this database."""


@dataclass(frozen=True, slots=True)
class FeedItem:
    cursor: str  # give it as `after` to go on behind this item
    session_id: str
    event: Event

    @property
    def seq(self) -> int:
        return self.event.seq


class FeedReader:
    """Reads onwards from a cursor, a page at a time, with no snapshot open in between."""

    def __init__(self, database: Database, after: str | None = None) -> None:
        self._database = database
        self._position = 0  # of the last commit that has been looked at
        self._spans: list[Span] = []  # still to be read, the next one last
        # A span is often one chunk, so each session's log is read a little further, and kept.
        self._ahead: LRUCache[int, tuple[deque[Event], int]] = LRUCache(_AHEAD_BYTES, itemgetter(1))
        self._cursor = after  # of the last item that was given out
        if after is not None:
            seq, spans = self._locate(after)
            rest = [spans[0]._replace(first=seq + 1)] if 0 < seq < spans[0].last else []
            self._spans, self._position = [*rest, *spans[1:]][::-1], spans[-1].position

    def _locate(self, cursor: str) -> tuple[int, list[Span]]:
        """A cursor's sequence number, and the spans from the one that has it."""
        if not (match := _CURSOR.fullmatch(str(cursor).strip())):
            raise CursorError(f"{cursor!r:.100} is not a cursor of the feed, such as 120-7-33-5081")
        position, session, seq, time = map(int, match.groups())

        def is_other(span: Span) -> bool:
            is_there = span.first <= seq <= span.last if seq else not span.first and span.last
            return span[:2] != (position, session) or not is_there

        # The horizon can lie behind a position that it has passed, while a commit is made.
        horizon = max(self._database.horizon(), position)
        with self._database.read() as conn:
            if spans := [*dropwhile(is_other, spans_after(conn, position - 1, horizon))]:
                at = _time_of(conn, spans[0], seq)
                if at is None or at % _TIMES == time:
                    return seq, spans
        raise CursorError(
            f"The cursor {match[0]} is from another database, or is newer than a backup that "
            "was restored. Read the feed again from its start"
        )

    def page(self) -> list[FeedItem]:
        """The next items. Empty at the end, for now."""
        items: list[FeedItem] = []
        while not items and (spans := self._spans or self._next_spans()[::-1]):
            self._spans, size = spans, 0
            with self._database.read() as conn:
                places = _places(conn, {span.session for span in spans[-_SPANS_AT_ONCE:]})
                for _ in range(_SPANS_AT_ONCE):
                    if not spans or size > PAGE_BYTES:
                        break
                    more = [*self._take(conn, places)]
                    size += sum(len(item.event.raw) for item in more)
                    items += more
        self._cursor = items[-1].cursor if items else self._cursor
        return items

    def _next_spans(self) -> list[Span]:
        if (horizon := self._database.horizon()) == self._position:
            return []
        with self._database.read() as conn:
            spans = spans_after(conn, self._position, horizon)
        if self._cursor:  # a backup may have been restored meanwhile
            self._locate(self._cursor)
        if spans:
            self._position = spans[-1].position
        return spans

    def _take(self, conn: Connection, places: dict[int, tuple[int, str]]) -> Iterator[FeedItem]:
        span = self._spans.pop()
        start = f"{span.position}-{span.session}"
        if not span.first:
            if span.last:
                session_id, event = _purge(conn, span.last)
                yield FeedItem(f"{start}-0-{event.at % _TIMES}", session_id, event)
        elif span.session in places:  # or else it has been purged since
            key, session_id = places[span.session]
            events, size = self._ahead.pop(key, (deque[Event](), 0))
            if not events or events[0].seq != span.first:
                until = min(span.last + _AHEAD_EVENTS, MAX_SEQ)
                events = deque(expand(LogReader(key, span.first - 1).whole_page(conn, until)))
                size = sum([len(event.raw) + _EVENT_OVERHEAD for event in events])
            if events[-1].seq < span.last:
                self._spans.append(span._replace(first=events[-1].seq + 1))
            while events and events[0].seq <= span.last:
                event = events.popleft()
                yield FeedItem(f"{start}-{event.seq}-{event.at % _TIMES}", session_id, event)
            if events and size <= _AHEAD_BYTES:
                self._ahead[key] = events, size


def _time_of(conn: Connection, span: Span, seq: int) -> int | None:
    """When one of a span's events was logged. None if its session has been purged."""
    if not seq:
        return _purge(conn, span.last)[1].at
    place = _places(conn, {span.session}).get(span.session)
    return LogReader(place[0], seq - 1).whole_page(conn, seq)[0].at if place else None


def _places(conn: Connection, keys: set[int]) -> dict[int, tuple[int, str]]:
    """The present key and the ID of the session that had each key."""
    place = sessions.c.key, sessions.c.session_id
    same = select(sessions.c.key.label("old"), *place).where(sessions.c.key.in_(keys))
    moved = select(rekeyed.c.old, *place).where(
        rekeyed.c.old.in_(keys), rekeyed.c.session == sessions.c.key
    )
    return {old: (key, name) for old, key, name in conn.execute(same.union_all(moved))}


def _purge(conn: Connection, purge_id: int) -> tuple[str, Event]:
    """A purge, as if it were its session's last event."""
    row = conn.execute(select(purges).where(purges.c.id == purge_id)).one()
    update = {"sessionUpdate": Fact.PURGED, "events": row.events, "chain": row.chain.hex()}
    stamp = row.events + 1, row.purged_at, None, None, row.actor
    return row.session_id, Event(*stamp, update, dumps(update))


def changed_since(database: Database, position: int | None) -> tuple[int, set[int] | None]:
    """The latest position, and the sessions that changed after an earlier one: None if any may."""
    horizon, changed = database.horizon(), set[int]()
    if position is None or horizon < position:
        return horizon, None
    with database.read() as conn:
        while position < horizon and (spans := spans_after(conn, position, horizon)):
            changed.update(span.session for span in spans)
            position = spans[-1].position
    return horizon, changed
