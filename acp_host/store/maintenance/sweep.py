"""Erasing the rows that have no session, and then the traces that deleting leaves."""

from collections.abc import Sequence
from functools import cache
from typing import Final

from sqlalchemy import Connection, delete, select, text, update

from acp_host.conversation.events import MAX_SEQ
from acp_host.store import tables
from acp_host.store.database import execute
from acp_host.store.maintenance.worker import Progress, Worker, unwatched
from acp_host.store.packing import lane_of
from acp_host.store.statement import Statement
from acp_host.store.tables import detached, position, tail

READER_PATIENCE: Final = 30.0
# SQLite zeroes a row as it deletes it, which for a large one keeps other writers waiting.
_ROWS_AT_ONCE: Final = {"sqlite": 4, "postgresql": 500}
_BY_SESSION: Final = (
    tables.states,
    tables.turns,
    tables.permissions,
    tables.inbox,
    tables.presence,
)


def sweep(
    worker: Worker,
    progress: Progress = unwatched,
    *,
    rewrite: bool = False,
    patience: float = READER_PATIENCE,
) -> None:
    """Erase what this worker has detached, and whatever a dead one left half done.

    `rewrite` writes a SQLite file anew, in one step. Another program's open transaction is waited
    for, for `patience` seconds.
    """
    keys = _adopt(worker)
    if not keys and not rewrite:
        return
    if worker.database.engine.name == "sqlite":
        from acp_host.store.maintenance.scrub import Scrubber

        scrubber = Scrubber(worker, patience)
        with scrubber.sparing_room():
            erase_rows(worker, keys, progress)
        scrubber.scrub(rewrite)
    else:
        erase_rows(worker, keys, progress)
        # ANALYZE too, because the planner's statistics hold samples of the old rows.
        names = ", ".join(tables.metadata.tables)
        with worker.database.explained(), worker.database.engine.connect() as conn:
            execute(conn, f"VACUUM (ANALYZE, INDEX_CLEANUP ON) {names}, search")
    worker.forget_detached()


def erase_rows(worker: Worker, keys: Sequence[int], progress: Progress = unwatched) -> None:
    """SQLite's full-text index keeps their words, which find nothing, until the next `sweep`."""
    dialect, remaining = worker.database.engine.name, list(keys)
    ranges = [("events", "key"), ("unindexed", "key"), ("entities", "key")]
    ranges += [("search", "entity")] * (dialect == "postgresql")

    def erase_some(conn: Connection) -> bool:
        key = remaining[-1]
        span = {"first": position(key, 0), "last": position(key, MAX_SEQ)}
        for table, column in ranges:
            if erased := _erasing(table, column, dialect).run(conn, **span).rowcount:
                progress(erased if table == "events" else 0)
                return True
        own = tail.c.lane == lane_of(key), tail.c.key.between(span["first"], span["last"])
        conn.execute(delete(tail).where(*own))
        # Another process may have packed the tail since the first look.
        if not _erasing("events", "key", dialect).run(conn, **span).rowcount:
            for each in _BY_SESSION:
                conn.execute(delete(each).where(each.c.session == key))
            remaining.pop()
        return bool(remaining)

    if remaining:
        worker.repeat(erase_some)


@cache
def _erasing(table: str, key: str, dialect: str) -> Statement:
    some = f"SELECT {key} FROM {table} WHERE {key} BETWEEN :first AND :last ORDER BY {key}"
    end = f"SELECT max({key}) FROM ({some} LIMIT {_ROWS_AT_ONCE[dialect]}) some_rows"
    return Statement(text(f"DELETE FROM {table} WHERE {key} BETWEEN :first AND ({end})"))


def _adopt(worker: Worker) -> list[int]:
    database = worker.database
    with database.read() as conn:
        others = set(conn.scalars(select(detached.c.worker).distinct())) - {worker.id}
        dead = [other for other in others if not database.is_alive(conn, other)]
    for other in dead:
        database.hold_lock(worker.id)
        with worker.write() as conn:
            conn.execute(
                update(detached).where(detached.c.worker == other).values(worker=worker.id)
            )
        database.discard_lock(other)
    with database.read() as conn:
        return list(conn.scalars(select(detached.c.session).where(detached.c.worker == worker.id)))
