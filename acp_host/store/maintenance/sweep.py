"""Erasing the rows that have no session, and then the traces that deleting leaves."""

import time
from functools import partial
from typing import Final

from sqlalchemy import ColumnClause, Connection, TableClause, column, delete, select, table, update

from acp_host.store import tables
from acp_host.store.database import Reindex, execute
from acp_host.store.errors import StoreError
from acp_host.store.maintenance.worker import Progress, Worker, unwatched
from acp_host.store.tables import detached, entities, events, in_session

READER_PATIENCE: Final = 30.0
_ROWS_AT_ONCE: Final = 500
_PAGES_AT_ONCE: Final = 200
# Rewriting a file of this size keeps other writers waiting for a second or two.
_REWRITTEN_BYTES: Final = 128 * 1024 * 1024

_BY_SESSION: Final = (
    tables.states,
    tables.turns,
    tables.permissions,
    tables.inbox,
    tables.presence,
)
_POSTGRES_INDEX: Final = table("search", column("entity"))


def sweep(
    worker: Worker,
    progress: Progress = unwatched,
    *,
    rewrite: bool | None = None,
    patience: float = READER_PATIENCE,
) -> None:
    """Erase what this worker has detached, and whatever a dead one left half done.

    `rewrite` says whether a SQLite file is written anew; by default a small one is. Another
    program's open transaction is waited for, for `patience` seconds.
    """
    keys = _adopt(worker)
    if not keys and not rewrite:
        return
    on_sqlite = worker.database.engine.name == "sqlite"
    if on_sqlite:
        _unindex_sqlite(worker)
    remaining = list(keys)

    def erase_some(conn: Connection) -> bool:
        key = remaining[-1]
        if erased := _erase_range(conn, events.c.key, key):
            progress(erased)
        elif not _erase_range(conn, entities.c.key, key) and (
            on_sqlite or not _erase_range(conn, _POSTGRES_INDEX.c.entity, key)
        ):
            for each in _BY_SESSION:
                conn.execute(delete(each).where(each.c.session == key))
            remaining.pop()
        return bool(remaining)

    if remaining:
        worker.repeat(erase_some)
    if on_sqlite:
        _scrub_sqlite(worker, rewrite, patience)
    else:
        _scrub_postgres(worker)
    with worker.write() as conn:
        conn.execute(delete(detached).where(detached.c.worker == worker.id))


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


def _erase_range(conn: Connection, key: ColumnClause[int], session: int) -> int:
    own = in_session(key, session)
    some = conn.scalars(select(key).where(own).order_by(key).limit(_ROWS_AT_ONCE)).all()
    if some:
        assert isinstance(key.table, TableClause)
        conn.execute(delete(key.table).where(key.between(some[0], some[-1])))
    return len(some)


def _unindex_sqlite(worker: Worker) -> None:
    # FTS5 must be told a row's words to forget them. The index itself knows them best.
    with worker.database.read() as reading:
        execute(reading, "CREATE VIRTUAL TABLE temp.words USING fts5vocab(main, search, instance)")
        indexed = reading.exec_driver_sql(
            "SELECT doc, group_concat(term, ' ') FROM temp.words"
            " WHERE doc >> 32 IN (SELECT session FROM detached WHERE worker = :id) GROUP BY doc",
            {"id": worker.id},
        )
        changes = (Reindex(key, words.split(" "), []) for key, words in indexed)
        worker.each(changes, lambda conn, change: worker.database.reindex(conn, [change]))


def _scrub_sqlite(worker: Worker, rewrite: bool | None, patience: float) -> None:
    # Forgotten words stay in the index until all of its segments are merged into one.
    with worker.write() as conn:
        _merge_index(conn, -_PAGES_AT_ONCE)
    worker.repeat(partial(_merge_index, pages=_PAGES_AT_ONCE))
    database = worker.database
    with database.explained(), database.engine.connect() as conn:
        used = _pragma(conn, "page_count") - _pragma(conn, "freelist_count")
        is_small = used * _pragma(conn, "page_size") <= _REWRITTEN_BYTES
        if is_small if rewrite is None else rewrite:
            execute(conn, "VACUUM")
        else:
            worker.repeat(_return_pages)
        _empty_wal(conn, patience)


def _merge_index(conn: Connection, pages: int) -> bool:
    (before,) = execute(conn, "SELECT total_changes()").fetchone()
    execute(conn, f"INSERT INTO search (search, rank) VALUES ('merge', {pages})")
    (after,) = execute(conn, "SELECT total_changes()").fetchone()
    return bool(after - before > 1)


def _return_pages(conn: Connection) -> bool:
    before = _pragma(conn, "freelist_count")
    for _ in range(min(before, _PAGES_AT_ONCE)):  # the driver runs only a statement's first step
        execute(conn, "PRAGMA incremental_vacuum(1)").close()
    return 0 < _pragma(conn, "freelist_count") < before


def _empty_wal(conn: Connection, patience: float) -> None:
    # Waiting for a reader inside the checkpoint would keep every writer waiting too.
    conn.detach()
    execute(conn, "PRAGMA busy_timeout = 100")
    deadline = time.monotonic() + patience
    execute(conn, "PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    while _pragma(conn, "wal_checkpoint(TRUNCATE)"):
        if time.monotonic() > deadline:
            raise StoreError(
                "Another program has a transaction open, so the files still hold erased content. "
                "End it, then run `acp-host purge --finish`"
            )
        time.sleep(0.2)


def _pragma(conn: Connection, name: str) -> int:
    return int(execute(conn, f"PRAGMA {name}").fetchall()[0][0])


def _scrub_postgres(worker: Worker) -> None:
    # ANALYZE too, because the planner's statistics hold samples of the old rows.
    names = ", ".join(t.name for t in (tables.sessions, events, entities, *_BY_SESSION))
    with worker.database.explained(), worker.database.engine.connect() as conn:
        execute(conn, f"VACUUM (ANALYZE, INDEX_CLEANUP ON) {names}, search")
