"""Sessions as JSON Lines, with nothing lost."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

from sqlalchemy import Row, select

from acp_host.conversation.events import GENESIS, Entry, expand, extend_chain, rfc3339
from acp_host.store.database import Database
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.log import LogReader
from acp_host.store.maintenance.chain import UNREADABLE
from acp_host.store.maintenance.records import Head, event_line
from acp_host.store.maintenance.worker import Progress, all_session_ids, session_row, unwatched
from acp_host.store.tables import purges


class DamagedError(StoreError):
    """A session's log does not match its chain, so its export cannot be imported."""


def log_pages(database: Database, session: int, until: int) -> Iterator[list[Entry]]:
    """The log never changes, so a slow consumer need not hold a snapshot open."""
    reader = LogReader(session)
    while reader.after < until:
        with database.read() as conn:
            page = reader.page(conn, until)
        if not page:
            return
        yield page


def checked_pages(database: Database, session: Row[Any]) -> Iterator[list[Entry]]:
    """Raises DamagedError at the end, unless they added up to the session's chain."""
    chain = GENESIS
    with suppress(*UNREADABLE):
        for page in log_pages(database, session.key, session.head):
            chain = reduce(extend_chain, page, chain)
            yield page
    if chain != session.chain:
        raise DamagedError(
            f"Session {session.session_id} was changed meanwhile, or its log is damaged. "
            "Run `acp-host verify`"
        )


def export_session(
    database: Database, session_id: str, progress: Progress = unwatched
) -> Iterator[bytes]:
    """Whole lines, many at a time, of the session as it stands now."""
    with database.read() as conn:
        session = session_row(conn, session_id)
    if session is None:
        raise UnknownSessionError(session_id)
    yield Head(session_id, session.head, session.chain).line()
    chain = GENESIS
    with suppress(*UNREADABLE):
        for page in log_pages(database, session.key, session.head):
            lines = [event_line(e, chain := extend_chain(chain, e)) for e in expand(page)]
            yield b"".join(lines)
            progress(len(lines))
    if chain != session.chain:
        raise DamagedError(
            f"The export of session {session_id} cannot be imported: it was purged or redacted "
            "meanwhile, or its log is damaged. Run `acp-host verify`"
        )


def export_all(database: Database, progress: Progress = unwatched) -> Iterator[bytes]:
    """Every session, deleted or not, and the record of every purge."""
    damaged = []
    for session_id in all_session_ids(database):
        try:
            yield from export_session(database, session_id, progress)
        except UnknownSessionError:
            continue  # purged meanwhile
        except DamagedError as error:
            damaged.append(str(error))
    with database.read() as conn:
        purged = conn.execute(select(purges).order_by(purges.c.id)).all()
    for row in purged:
        head = Head(row.session_id, row.events, row.chain)
        yield head.line("purge", actor=row.actor, at=rfc3339(row.purged_at))
    if damaged:
        raise DamagedError("\n".join(damaged))
