"""Checking a session's log against the values of its chain that were recorded along the way."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select

from acp_host.conversation.events import GENESIS, MAX_SEQ, Entry, Event, Fact, expand, extend_chain
from acp_host.store.errors import StoreError
from acp_host.store.log import LogReader, shown_text
from acp_host.store.maintenance.worker import Progress, unwatched
from acp_host.store.statement import Statement
from acp_host.store.tables import events, in_session, position, turns

# What reading a row that was edited by hand may raise.
UNREADABLE: Final = (ValueError, TypeError, LookupError, AttributeError, RecursionError)

_LABELS = Statement(
    select(*events.c["key", "kind", "text"]).where(
        events.c.key.between(bindparam("first"), bindparam("last")), events.c.body.is_not(None)
    )
)


class Problem(NamedTuple):
    session_id: str | None
    turn: int | None
    description: str
    repairable: bool = False  # a fault in the projections, which the log can put right

    def __str__(self) -> str:
        turn = "" if self.turn is None else f", turn {self.turn}"
        return f"{self.session_id or 'unknown session'}{turn}: {self.description}"


class Anchor(NamedTuple):
    """A value of the chain, and who says so."""

    seq: int
    chain: bytes
    turn: int | None = None
    external: bool = False


def redactions(conn: Connection, session: int) -> list[Event]:
    found = select(events.c.key).filter_by(kind=Fact.REDACTED).order_by(events.c.key)
    seqs = [key & MAX_SEQ for key in conn.scalars(found.where(in_session(events.c.key, session)))]
    return [*expand(entry for seq in seqs for entry in LogReader(session, seq - 1).page(conn, seq))]


def is_outdated(anchor: Anchor, redaction: Event) -> bool:
    """Whether a head was saved before a redaction of some event that it covers."""
    return any(first <= anchor.seq < redaction.seq for first, _ in redaction.update["events"])


def check_log(
    conn: Connection,
    session: Row[Any],
    kept: list[Anchor],
    redacted: list[Event],
    progress: Progress = unwatched,
) -> Iterator[Problem]:
    """`kept` are values from outside the database."""
    of_session = select(turns).where(turns.c.session == session.key).order_by(turns.c.turn)
    recorded = conn.execute(of_session).all()
    anchors = [Anchor(t.last_seq or 0, t.chain, t.turn) for t in recorded if t.chain is not None]
    running = recorded[-1].turn if recorded and recorded[-1].last_seq is None else None
    anchors += [Anchor(session.head, session.chain, running), *kept]
    reader, chain, sound_until = LogReader(session.key), GENESIS, 0
    faults: list[str] = []
    for anchor in sorted(anchors, key=lambda anchor: (anchor.seq, anchor.external)):
        start = reader.after
        chain = _follow(conn, reader, chain, min(anchor.seq, session.head), faults)
        progress(reader.after - start)
        if anchor.external:
            if anchor.seq > session.head:
                yield Problem(session.session_id, None, _cut_short(session.head, anchor.seq))
            elif chain != anchor.chain and not any(is_outdated(anchor, r) for r in redacted):
                what = f"events 1 to {anchor.seq} are not those that the heads file records"
                yield Problem(session.session_id, None, what)
            continue
        if anchor.seq > session.head:
            faults.append(_cut_short(session.head, anchor.seq))
        elif chain != anchor.chain and not faults:
            span = f"{min(sound_until + 1, anchor.seq)} to {anchor.seq}"
            faults.append(f"an event from {span} was edited or moved: the chain does not match")
        if faults:
            yield Problem(session.session_id, anchor.turn, faults[0])
        # Going on from the recorded value keeps one fault from hiding the next.
        chain, sound_until, faults = _as_bytes(anchor.chain), anchor.seq, []
    if extra := LogReader(session.key, session.head).page(conn):
        what = f"event {extra[0].seq} lies beyond the session's end at {session.head}"
        yield Problem(session.session_id, None, what)


def _as_bytes(chain: Any) -> bytes:
    return chain if isinstance(chain, bytes) else GENESIS  # SQLite lets a column hold anything


def _cut_short(head: int, seq: int) -> str:
    return f"events {head + 1} to {seq} were removed from the end"


def _follow(
    conn: Connection, reader: LogReader, chain: bytes, until: int, faults: list[str]
) -> bytes:
    while (expected := reader.after + 1) <= until:
        try:
            page = reader.page(conn, until)
            for entry in page:
                if entry.seq != expected:
                    faults.append(_missing(expected, entry.seq - 1))
                chain, expected = extend_chain(chain, entry), entry.last_seq + 1
            faults.extend(_mislabelled(conn, reader.session, page))
        except (*UNREADABLE, StoreError) as error:
            faults.append(f"an event from {expected} to {until} cannot be read ({error})")
            break
        if not page:
            faults.append(_missing(expected, until))
            break
    reader.after = max(reader.after, until)
    return chain


def _missing(first: int, last: int) -> str:
    return (
        f"event {first} was removed" if first == last else f"events {first} to {last} were removed"
    )


def _mislabelled(conn: Connection, session: int, page: list[Entry]) -> Iterator[str]:
    """The views show two columns that repeat part of an update, and that the chain leaves out."""
    whole = {position(session, entry.seq): entry for entry in page if isinstance(entry, Event)}
    rows = _LABELS.run(conn, first=min(whole), last=max(whole)).fetchall() if whole else ()
    for key, kind, text in rows:
        if (kind, text) != (whole[key].kind, shown_text(whole[key])):
            yield f"the kind or text of event {key & MAX_SEQ} was edited"
