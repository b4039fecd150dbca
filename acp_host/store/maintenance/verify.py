"""Verifying sessions, and rebuilding the projections that do not match their log."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Final

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from acp_host.conversation.events import MAX_SEQ, Event, rfc3339
from acp_host.store.database import Database, Reindex
from acp_host.store.errors import ConflictError
from acp_host.store.maintenance.chain import (
    UNREADABLE,
    Anchor,
    Problem,
    check_log,
    is_outdated,
    redactions,
)
from acp_host.store.maintenance.projections import Mismatch, mismatches, scratch_database
from acp_host.store.maintenance.records import Head, Lines
from acp_host.store.maintenance.worker import Progress, Worker, session_row, unwatched
from acp_host.store.tables import detached, events, position, purges, sessions, stale

Heads = dict[str, list[Anchor]]

_PROBLEMS_PER_SESSION: Final = 20
_REPAIRS_AT_ONCE: Final = 50
_STALE_AT_ONCE: Final = 200
_STRETCHES_SHOWN: Final = 10


@dataclass(slots=True)
class Verdict:
    head: Head
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    repaired: int = 0  # rows


def read_heads(lines: Lines) -> Heads:
    """The heads in a file that `verify` wrote, in several of them joined, or in an export."""
    heads: Heads = defaultdict(list)
    with lines.blamed():
        while (record := lines.next()) is not None:
            if "seq" not in record:
                head = Head.read(record)
                heads[head.session_id].append(Anchor(head.events, head.chain, external=True))
    return dict(heads)


def verify(
    database: Database,
    session_ids: Iterable[str],
    heads: Heads | None = None,
    progress: Progress = unwatched,
    *,
    repair: bool = False,
) -> Iterator[Verdict]:
    """Check each session on a snapshot of its own.

    `repair` rewrites the projections that are wrong, but never those of a log that fails its
    chain: they are the evidence.
    """
    worker = Worker(database)
    with scratch_database() as scratch:
        for session_id in session_ids:
            with database.read() as conn:
                if (session := session_row(conn, session_id)) is None:
                    continue  # purged meanwhile
                verdict = Verdict(Head(session_id, session.head, session.chain))
                try:
                    kept, redacted = (
                        (heads or {}).get(session_id, []),
                        redactions(conn, session.key),
                    )
                    verdict.notes += (_described(session_id, each, kept) for each in redacted)
                    broken = check_log(conn, session, kept, redacted, progress)
                    verdict.problems += islice(broken, _PROBLEMS_PER_SESSION)
                    if not verdict.problems:
                        wrong = mismatches(database, conn, scratch, session)
                        _deal_with(wrong, verdict, session, worker if repair else None)
                except UNREADABLE as error:
                    verdict.problems.append(Problem(session_id, None, f"unreadable: {error!r}"))
            yield verdict


def rebuild_stale(database: Database, report: Callable[[str], None]) -> None:
    """Give an earlier format's sessions today's projections. It can be cut short and taken up."""
    named = select(stale.c.session, sessions.c.session_id).outerjoin(
        sessions, sessions.c.key == stale.c.session
    )
    with database.read() as conn:
        left = conn.scalar(select(func.count()).select_from(stale)) or 0
    done = 0

    def progress(events: int) -> None:
        nonlocal done
        done += events
        report(f"reading the log again; {done:,} events done, and up to {left:,} sessions to go")

    while True:
        with database.read() as conn:
            some = dict(conn.execute(named.limit(_STALE_AT_ONCE)).all())
        if not some:
            return
        for _ in verify(database, filter(None, some.values()), None, progress, repair=True):
            left -= 1
        with database.write() as conn:
            conn.execute(delete(stale).where(stale.c.session.in_(some)))


def _described(session_id: str, redaction: Event, kept: list[Anchor]) -> str:
    stretches = redaction.update["events"]
    shown = [f"{first}" if first == last else f"{first}-{last}" for first, last in stretches]
    where = ", ".join(shown[:_STRETCHES_SHOWN]) + " and more" * (len(shown) > _STRETCHES_SHOWN)
    note = f"{session_id} was redacted by {redaction.actor} at {rfc3339(redaction.at)}"
    outdated = any(is_outdated(anchor, redaction) for anchor in kept)
    return (
        f"{note}, in events {where}" + ". A head from before then proves only its length" * outdated
    )


def _deal_with(
    wrong: Iterator[Mismatch], verdict: Verdict, session: Row[Any], worker: Worker | None
) -> None:
    problem = partial(Problem, session.session_id, repairable=True)
    if worker is None:
        shown = islice((each for each in wrong if each.description), _PROBLEMS_PER_SESSION)
        verdict.problems += (problem(each.turn, each.description) for each in shown)
        return
    try:
        while some := list(islice(wrong, _REPAIRS_AT_ONCE)):
            with worker.write() as conn:
                worker.fence(conn, session)
                for mismatch in some:
                    _repair(worker.database, conn, mismatch)
            verdict.repaired += len(some)
    except ConflictError as conflict:
        verdict.problems.append(problem(None, f"not rebuilt: {conflict}"))


def _repair(database: Database, conn: Connection, mismatch: Mismatch) -> None:
    table, identity, row = mismatch.table, mismatch.identity, mismatch.row
    if table is sessions:
        conn.execute(update(table).filter_by(**identity), row)
        return
    conn.execute(delete(table).filter_by(**identity))
    if row is not None:
        conn.execute(insert(table), row)
    if mismatch.terms:
        database.reindex(conn, [Reindex(identity["key"], mismatch.terms)])


def absentees(database: Database, heads: Heads) -> tuple[list[Problem], list[str]]:
    """The sessions with a head that are gone: without a trace, and with a record of their purge."""
    problems, notes = [], []
    with database.read() as conn:
        records = {row.session_id: row for row in conn.execute(select(purges).order_by("id"))}
        for session_id, anchors in heads.items():
            if session_row(conn, session_id) is not None:
                continue
            record = records.get(session_id)
            if record is None:
                problems.append(Problem(session_id, None, "it was removed, and not by a purge"))
            elif any(a.seq >= record.events and a.chain != record.chain for a in anchors):
                problems.append(Problem(session_id, None, "it was changed before it was purged"))
            else:
                when = rfc3339(record.purged_at)
                notes.append(f"{session_id} was purged by {record.actor} at {when}")
    return problems, notes


def orphans(database: Database) -> Iterator[Problem]:
    """Logs whose session was removed by hand."""
    with database.read() as conn:
        accounted = {*conn.scalars(select(sessions.c.key).union(select(detached.c.session)))}
        after, first = 0, select(events.c.key).order_by(events.c.key).limit(1)
        while (key := conn.scalar(first.where(events.c.key > after))) is not None:
            session = key >> 32
            if session not in accounted:
                yield Problem(None, None, f"the log under key {session} has lost its session")
            after = position(session, MAX_SEQ)
