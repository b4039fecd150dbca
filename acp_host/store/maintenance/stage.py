"""Writing a whole session in short transactions, so that it still appears at once or not at all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, update

from acp_host.codec import Json
from acp_host.conversation.events import Entry
from acp_host.store import commits
from acp_host.store.append import Tip, settle, write_rows
from acp_host.store.copy import batches
from acp_host.store.errors import ConflictError, StoreError
from acp_host.store.maintenance.worker import Worker
from acp_host.store.projector import summary
from acp_host.store.tables import detached, rekeyed, sessions


class Stage:
    """A key that no session has, and under which nothing reads, until it is published."""

    def __init__(self, worker: Worker, session_id: str) -> None:
        self.tip = Tip(session_id)
        self._worker = worker
        with worker.write() as conn:
            placeholder = self._row() | {"session_id": worker.id}
            key = conn.execute(insert(sessions).returning(sessions.c.key), placeholder).scalar_one()
            conn.execute(delete(sessions).where(sessions.c.key == key))
            worker.detach(conn, key)
        self.tip.key = key

    def write(self, entries: Iterable[Entry]) -> None:
        for batch in batches(entries):
            with self.step() as conn:
                write_rows(self._worker.database, conn, self.tip, batch)

    @contextmanager
    def step(self) -> Iterator[Connection]:
        """A transaction, provided that nobody has taken the worker for dead and swept the rows."""
        worker = self._worker
        ours = update(detached).filter_by(session=self.tip.key, worker=worker.id)
        with worker.write() as conn:
            if not conn.execute(ours.values(worker=worker.id)).rowcount:
                raise StoreError("the copy lost its lock; try again")
            yield conn

    def publish(self, conn: Connection, replacing: Row[Any] | None = None, **columns: Any) -> None:
        """In a `step`. The rows of the session that it replaces are left for a sweep."""
        worker, tip = self._worker, self.tip
        spans = [(tip.key, replacing.head + 1 if replacing else 1, tip.state.head)]
        if replacing:
            worker.remove(conn, replacing)
            conn.execute(update(rekeyed).filter_by(session=replacing.key).values(session=tip.key))
            conn.execute(insert(rekeyed), {"old": replacing.key, "session": tip.key})
        settle(worker.database, conn, tip)
        publish = worker.database.insert(sessions).on_conflict_do_nothing()
        row = self._row() | {"key": tip.key} | columns
        if not conn.scalar(publish.returning(sessions.c.key), row):
            raise ConflictError(f"Session {tip.session_id} was created meanwhile")
        conn.execute(delete(detached).where(detached.c.session == tip.key))
        if not row.get("unlisted"):
            commits.record(worker.database, conn, spans)

    def _row(self) -> Json:
        tip = self.tip
        place = {"session_id": tip.session_id, "head": tip.state.head, "chain": tip.chain}
        return place | {"epoch": 0} | summary(tip.state)
