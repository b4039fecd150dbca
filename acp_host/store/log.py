"""Entries to rows of `events`, and back exactly."""

from collections.abc import Iterator
from typing import Any, Final

from cachetools import FIFOCache
from sqlalchemy import Connection, bindparam, select

from acp_host.codec import Json, storable
from acp_host.conversation.events import MAX_SEQ, MESSAGE_CHUNKS, Entry, Event, Run, text_of
from acp_host.conversation.fold import Key, is_chunk, key_of
from acp_host.store import delta
from acp_host.store.damage import DamagedRowError, stored_json
from acp_host.store.database import MoreText
from acp_host.store.errors import StoreError
from acp_host.store.statement import Statement
from acp_host.store.tables import events, position

PAGE_ROWS: Final = 4096
PAGE_BYTES: Final = 2 * 1024 * 1024
_REMEMBERED: Final = 16

_RANGE = Statement(
    select(events)
    .where(events.c.key.between(bindparam("first"), bindparam("last")))
    .order_by(events.c.key)
    .suffix_with(f"LIMIT {PAGE_ROWS}")
)


class LogEncoder:
    """Chooses the smallest form for each of one session's rows."""

    def __init__(self) -> None:
        self._first_texts: FIFOCache[tuple[Any, ...], tuple[int, int]] = FIFOCache(_REMEMBERED)
        self._versions: FIFOCache[Key | None, delta.Version] = FIFOCache(_REMEMBERED)

    def encode(self, session: int, entry: Entry, rows: list[Json], more: list[MoreText]) -> None:
        if isinstance(entry, Event):
            rows.append(self._event_row(session, entry))
        elif "\0" in "".join(entry.texts):
            rows.extend(self._event_row(session, event) for event in entry.events())
        else:
            like = (entry.kind, entry.message_id, entry.turn, entry.actor)
            seq, texts = entry.seq, entry.texts
            if like not in self._first_texts:
                self._first_texts[like] = seq, entry.at
                rows.append(_row(session, entry, text=texts[0]))
                seq, texts = seq + 1, texts[1:]
            if texts:
                ref, at = self._first_texts[like]
                more.append(MoreText(position(session, seq), entry.at - at, ref, texts))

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
    }


class LogReader:
    """Reads one session's log onwards from a position, a page at a time."""

    def __init__(self, session: int, after: int = 0) -> None:
        self.session = session
        self.after = after
        self._first_texts: FIFOCache[int, Any] = FIFOCache(_REMEMBERED)
        self._bodies: FIFOCache[int, str] = FIFOCache(_REMEMBERED)

    def page(self, conn: Connection, until: int = MAX_SEQ) -> list[Entry]:
        """The next entries, up to and including `until`. Empty at the end."""
        entries: list[Entry] = []
        size, seq = 0, self.after
        run: Run | None = None
        run_like = None
        cursor = self._rows(conn, seq + 1, until)
        for key, at, ref, text, turn, kind, message_id, actor, body in cursor:
            seq = key & MAX_SEQ
            if body is not None:
                run, raw = None, self._body(conn, seq, ref, body).encode()
                try:
                    entries.append(Event(seq, at, turn, message_id, actor, stored_json(raw), raw))
                except (KeyError, TypeError) as error:  # JSON, but no update
                    raise DamagedRowError(error) from None
                size += len(raw)
            elif run is not None and run_like == (ref, at, seq - len(run.texts)):
                run.texts.append(text)
                size += len(text)
            else:
                run_like = (seq, 0, seq) if ref is None else (ref, at, seq)
                if ref is not None:
                    _, first_at, _, _, turn, kind, message_id, actor, _ = self._first(conn, ref)
                    at += first_at
                run = Run(seq, at, turn, message_id, actor, kind, [text])
                entries.append(run)
                size += len(text)
            if size > PAGE_BYTES:
                break
        cursor.close()
        self.after = seq
        return entries

    def entries(self, conn: Connection, until: int = MAX_SEQ) -> Iterator[Entry]:
        while self.after < until and (page := self.page(conn, until)):
            yield from page

    def _rows(self, conn: Connection, first: int, last: int) -> Any:
        session = self.session
        return _RANGE.run(conn, first=position(session, first), last=position(session, last))

    def _referenced(self, conn: Connection, seq: int) -> Any:
        for row in self._rows(conn, seq, seq).fetchall():
            return row
        raise StoreError(f"Event {seq} is missing from the log")

    def _first(self, conn: Connection, seq: int) -> Any:
        if seq not in self._first_texts:
            self._first_texts[seq] = self._referenced(conn, seq)
        return self._first_texts[seq]

    def _body(self, conn: Connection, seq: int, ref: int | None, body: str) -> str:
        if ref is not None:
            if ref >= seq:
                raise StoreError(f"Event {seq} refers to a later one")
            base = self._bodies.pop(ref, None)
            if base is None:
                row = self._referenced(conn, ref)
                base = self._body(conn, ref, row[2], row[-1])
                self._bodies.pop(ref, None)
            body = delta.apply(base, body)
        if len(body) >= delta.MIN_BYTES:
            self._bodies[seq] = body
        return body
