"""Long jobs on a database that hosts are using: many short transactions, with room between."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, Final, Self

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from acp_host.store import commits
from acp_host.store.database import REST, Database
from acp_host.store.errors import ConflictError
from acp_host.store.indexing import Indexer
from acp_host.store.tables import detached, sessions

Progress = Callable[[int], None]

_SHIFT: Final = 0.03  # seconds for which other writers are kept waiting
_SESSIONS_AT_ONCE: Final = 500


def unwatched(amount: int) -> None:
    """The `Progress` of work that nobody is waiting for."""


class Worker:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.id = os.urandom(12).hex()
        self._worked = self._stopped_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.drop_lock(self.id)

    @contextmanager
    def write(self) -> Iterator[Connection]:
        if self._worked >= _SHIFT / 2:
            rest = max(REST, min(self._worked / 4, _SHIFT))  # more may be waiting by now
            time.sleep(max(self._stopped_at + rest - time.monotonic(), 0))
            self._worked = 0.0
        start = time.monotonic()
        with self.database.write() as conn:
            yield conn
        self._stopped_at = time.monotonic()
        self._worked += self._stopped_at - start

    def repeat(self, step: Callable[[Connection], bool], shift: float = _SHIFT) -> None:
        """Take small steps until one returns False, as many to a transaction as fit a shift."""
        more = True
        while more:
            with self.write() as conn:
                end = time.monotonic() + shift
                while (more := step(conn)) and time.monotonic() < end:
                    pass

    def each[T](self, items: Iterable[T], action: Callable[[Connection, T], object]) -> None:
        remaining = iter(items)
        # The first may take long to find, and there may be none.
        ready = list(islice(remaining, 1))

        def step(conn: Connection) -> bool:
            action(conn, ready.pop())
            ready.extend(islice(remaining, 1))
            return bool(ready)

        if ready:
            self.repeat(step)

    def detach(self, conn: Connection, session: int) -> None:
        """Answer for the rows under a key that has no session, until they are swept away."""
        self.database.hold_lock(self.id)
        conn.execute(insert(detached), {"session": session, "worker": self.id})

    def forget_detached(self) -> None:
        with self.write() as conn:
            conn.execute(delete(detached).where(detached.c.worker == self.id))

    def remove(self, conn: Connection, seen: Row[Any]) -> None:
        """Take a session that is as it was seen away from its rows. Raises as `fence` does."""
        self.fence(conn, seen)
        conn.execute(delete(sessions).where(sessions.c.key == seen.key))
        self.detach(conn, seen.key)

    def finish_index(self) -> None:
        indexer = Indexer(self.database)
        while indexer.step():
            if self.database.is_untidy:
                self.database.tidy()
            time.sleep(REST)

    def fence(self, conn: Connection, seen: Row[Any]) -> None:
        """Keep other writers off a session that is as it was seen. They will read it afresh.

        Raises ConflictError, having written nothing.
        """
        as_seen = sessions.c.key == seen.key, sessions.c.head == seen.head
        lease = select(sessions.c.busy, sessions.c.holder).where(*as_seen)
        now = conn.execute(lease.with_for_update()).first()
        if now is None:
            raise ConflictError(f"Session {seen.session_id} changed meanwhile; try again")
        if now.busy and now.holder and self.database.is_alive(conn, now.holder):
            raise ConflictError(f"A host is working in session {seen.session_id}")
        conn.execute(update(sessions).where(*as_seen).values(epoch=sessions.c.epoch + 1))
        commits.mark(self.database, conn, [seen.key])


def session_row(conn: Connection, session_id: str) -> Row[Any] | None:
    return conn.execute(select(sessions).where(sessions.c.session_id == session_id)).first()


def all_session_ids(database: Database) -> Iterator[str]:
    """Every session, oldest first, without holding a snapshot open."""
    after = 0
    while True:
        page = select(sessions.c.key, sessions.c.session_id).where(sessions.c.key > after)
        with database.read() as conn:
            rows = conn.execute(page.order_by(sessions.c.key).limit(_SESSIONS_AT_ONCE)).all()
        if not rows:
            return
        yield from (row.session_id for row in rows)
        after = rows[-1].key


def count_events(conn: Connection, session_ids: Sequence[str]) -> int:
    """The events in these sessions, or in all of them if none is named."""
    total = select(func.sum(sessions.c.head))
    if session_ids:
        total = total.where(sessions.c.session_id.in_(session_ids))
    return int(conn.scalar(total) or 0)
