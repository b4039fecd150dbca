"""Entries to rows of `events`, and back exactly."""

from collections.abc import Iterator
from typing import Any, Final

from cachetools import FIFOCache
from sqlalchemy import Connection, bindparam, select

from acp_host.codec import Json, storable
from acp_host.conversation.events import MAX_SEQ, MESSAGE_CHUNKS, Entry, Event, Run, expand, text_of
from acp_host.conversation.fold import Key, is_chunk, key_of
from acp_host.store import delta
from acp_host.store.damage import DamagedRowError, stored_json
from acp_host.store.errors import StoreError
from acp_host.store.packing import MoreText, lane_of, unpacked
from acp_host.store.statement import PAGE_BYTES, Statement, page_of
from acp_host.store.tables import events, position

CHUNK_WEIGHT: Final = 256  # what a chunk adds to a page, for the frame that it becomes
_REMEMBERED: Final = 16

_COLUMNS: Final = "key, at, ref, text, turn, kind, message_id, actor, body, chunks, times"
# A packed row has the key of its last chunk, so the row that reaches `last` may lie beyond it.
# It is one statement because, in a write transaction, the next might see the tail packed.
_PAGE = page_of(
    f"SELECT {_COLUMNS} FROM events WHERE key >= :first AND key <= coalesce("
    "(SELECT min(key) FROM events WHERE key >= :last AND key <= :end), :last)"
    " UNION ALL SELECT key, at, ref, text, NULL, NULL, NULL, NULL, NULL, chunks, NULL FROM tail"
    f" WHERE lane = :lane AND key >= :first AND key <= :end AND key - chunks < :last",
    _COLUMNS,
    f"coalesce(octet_length(body), octet_length(text)) + coalesce(chunks, 0) * {CHUNK_WEIGHT}",
)
_ROW = Statement(select(events).where(events.c.key == bindparam("key")))

# The time of a message's first text, and what its later ones share with it, as a `Run` takes that.
_First = tuple[int, tuple[int | None, str, str | None, str]]


class LogEncoder:
    """Chooses the smallest form for each of one session's rows."""

    def __init__(self) -> None:
        self._first_texts: FIFOCache[tuple[Any, ...], tuple[int, int]] = FIFOCache(_REMEMBERED)
        self._like: tuple[Any, ...] = ()  # of the last run, which the next mostly continues
        self._first_text = 0, 0
        self._versions: FIFOCache[Key | None, delta.Version] = FIFOCache(_REMEMBERED)

    def encode(self, session: int, entry: Entry, rows: list[Json], more: list[MoreText]) -> None:
        if isinstance(entry, Event):
            rows.append(self._event_row(session, entry))
        elif "\0" in "".join(entry.texts):
            rows.extend(self._event_row(session, event) for event in entry.events())
        else:
            like = (entry.kind, entry.message_id, entry.turn, entry.actor)
            texts = entry.texts
            if like != self._like:
                if like not in self._first_texts:
                    self._first_texts[like] = entry.seq, entry.at
                    rows.append(_row(session, entry, text=texts[0]))
                    texts = texts[1:]
                self._like, self._first_text = like, self._first_texts[like]
            if texts:
                ref, at = self._first_text
                more.append((position(session, entry.last_seq), entry.at - at, ref, texts))

    def _event_row(self, session: int, event: Event) -> Json:
        if event.kind in MESSAGE_CHUNKS:
            return _row(session, event, body=event.raw.decode(), text=shown_text(event))
        if event.kind == "state_update":
            self._versions.clear()
        elif len(event.raw) >= delta.MIN_BYTES and not is_chunk(event):
            key = key_of(event)
            base, version = self._versions.pop(key, None), delta.Version(event.seq, event.update)
            self._versions[key] = version
            if base and (difference := version.difference_from(base)):
                return _row(session, event, body=difference, ref=base.seq)
        return _row(session, event, body=event.raw.decode())


def shown_text(event: Event) -> str | None:
    """What the `text` column repeats of an update that is stored whole."""
    is_message_chunk = event.kind in MESSAGE_CHUNKS
    return storable(text_of([event.update.get("content")])) if is_message_chunk else None


def _row(
    session: int,
    entry: Entry,
    *,
    body: str | None = None,
    text: str | None = None,
    ref: int | None = None,
) -> Json:
    return {
        "key": position(session, entry.seq),
        "at": entry.at,
        "ref": ref,
        "text": text,
        "turn": entry.turn,
        "kind": entry.kind,
        "message_id": entry.message_id,
        "actor": entry.actor,
        "body": body,
        "chunks": 0,
        "times": None,
    }


class LogReader:
    """Reads one session's log onwards from a position, a page at a time."""

    def __init__(self, session: int, after: int = 0) -> None:
        self.session = session
        self.after = after
        self._first_texts: FIFOCache[int, _First] = FIFOCache(_REMEMBERED)
        self._bodies: FIFOCache[int, str] = FIFOCache(_REMEMBERED)

    def page(self, conn: Connection, until: int = MAX_SEQ) -> list[Entry]:
        """The next entries, up to and including `until`. Empty at the end."""
        entries: list[Entry] = []
        size, base, like_seq = 0, position(self.session, 0), None
        like: _First
        span = {"first": base + self.after + 1, "last": base + until, "end": base + MAX_SEQ}
        cursor = _PAGE.run(conn, lane=lane_of(self.session), **span)
        try:
            for key, at, ref, text, turn, kind, message_id, actor, body, chunks, times in cursor:
                last = key & MAX_SEQ
                if (first := last + 1 - (chunks or 1)) > until:
                    break
                if body is not None:
                    raw = self._body(conn, last, ref, body).encode()
                    entries.append(Event(last, at, turn, message_id, actor, stored_json(raw), raw))
                    size += len(raw)
                elif ref is None:
                    entries.append(Run(last, at, turn, message_id, actor, kind, [text]))
                    size += len(text)
                    like_seq, like = last, (at, (turn, message_id, actor, kind))
                else:
                    if ref != like_seq:
                        like_seq, like = ref, self._first(conn, ref)
                    if chunks and not times and self.after < first and last <= until:
                        entries.append(Run(first, like[0] + at, *like[1], stored_json(text)))
                    else:
                        runs = unpacked(text, times) if chunks else [(0, [text])]
                        self._add_runs(entries, like, first, at, runs, until)
                    size += len(text) + (chunks or 0) * CHUNK_WEIGHT
                if size > PAGE_BYTES:
                    break
        except (KeyError, TypeError) as error:  # JSON, but not what belongs there
            raise DamagedRowError(error) from None
        finally:
            cursor.close()
        self.after = entries[-1].last_seq if entries else self.after
        return entries

    def _add_runs(
        self,
        entries: list[Entry],
        like: _First,
        seq: int,
        at: int,
        runs: list[tuple[int, list[str]]],
        until: int,
    ) -> None:
        start, stamp = like
        for distance, texts in runs:
            if wanted := texts[max(self.after + 1 - seq, 0) : max(until + 1 - seq, 0)]:
                first, time = max(seq, self.after + 1), start + at + distance
                entries.append(Run(first, time, *stamp, wanted))
            seq += len(texts)

    def whole_page(self, conn: Connection, until: int) -> list[Entry]:
        """Like `page`, for a caller who knows that the log goes that far."""
        expected = self.after + 1
        if not (page := self.page(conn, until)) or page[0].seq != expected:
            raise StoreError(f"Event {expected} is missing from the log. Run `acp-host verify`")
        return page

    def entries(self, conn: Connection, until: int = MAX_SEQ) -> Iterator[Entry]:
        while self.after < until and (page := self.page(conn, until)):
            yield from page

    def update_at(self, conn: Connection, seq: int) -> str:
        """The JSON of an update that is no plain chunk of text."""
        row = self._referenced(conn, seq)
        return self._body(conn, seq, row[2], row[8])

    def _referenced(self, conn: Connection, seq: int) -> Any:
        for row in _ROW.run(conn, key=position(self.session, seq)).fetchall():
            return row
        raise StoreError(f"Event {seq} is missing from the log")

    def _first(self, conn: Connection, seq: int) -> _First:
        if seq not in self._first_texts:
            _, at, _, _, turn, kind, message_id, actor, *_ = self._referenced(conn, seq)
            self._first_texts[seq] = at, (turn, message_id, actor, kind)
        return self._first_texts[seq]

    def _body(self, conn: Connection, seq: int, ref: int | None, body: str) -> str:
        if ref is not None:
            if ref >= seq:
                raise StoreError(f"Event {seq} refers to a later one")
            base = self._bodies.get(ref) or self.update_at(conn, ref)
            self._bodies.pop(ref, None)
            body = delta.apply(base, body)
        if len(body) >= delta.MIN_BYTES:
            self._bodies[seq] = body
        return body


def event_at(conn: Connection, session: int, seq: int) -> Event:
    (event,) = expand(LogReader(session, seq - 1).page(conn, seq))
    return event
