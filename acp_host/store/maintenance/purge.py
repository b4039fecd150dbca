"""Erasing sessions for good, and recording that it happened."""

from collections.abc import Sequence
from datetime import datetime
from time import time
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select

from acp_host.codec import Json
from acp_host.store import commits
from acp_host.store.database import Database
from acp_host.store.errors import ConflictError
from acp_host.store.maintenance.sweep import READER_PATIENCE, erase_rows, sweep
from acp_host.store.maintenance.worker import Progress, Worker, unwatched
from acp_host.store.tables import agent_sessions, purges, sessions

Chosen = Sequence[Row[Any]]  # each with `session_id`, `title` and `head`


def choose(
    conn: Connection,
    *,
    session_ids: Sequence[str] | None = None,
    only_deleted: bool = False,
    inactive_since: datetime | None = None,
) -> Chosen:
    """The sessions that meet every condition given, for someone to confirm."""
    query = select(*sessions.c["key", "session_id", "title", "head", "chain"])
    if session_ids is not None:
        query = query.where(sessions.c.session_id.in_(session_ids))
    if only_deleted:
        query = query.where(sessions.c.deleted_at.is_not(None))
    if inactive_since is not None:
        # Deleting counts as activity, so that there is time to restore.
        limit = inactive_since.timestamp() * 1000
        query = query.where(sessions.c.updated_at < limit)
        query = query.where(func.coalesce(sessions.c.deleted_at, 0) < limit)
    return conn.execute(query.order_by(sessions.c.key)).all()


def surviving_forks(conn: Connection, chosen: Chosen) -> list[str]:
    """The forks of these sessions, which have their own copy of what was said."""
    doomed = {row.session_id for row in chosen}
    forks = select(sessions.c.session_id, sessions.c.forked_from).order_by(sessions.c.key)
    sources, found = set(doomed), []
    for fork, source in conn.execute(forks.where(sessions.c.forked_from.is_not(None))):
        if source in sources and fork not in doomed:
            sources.add(fork)
            found.append(fork)
    return found


def purge(
    database: Database,
    chosen: Chosen,
    actor: str,
    progress: Progress = unwatched,
    *,
    rewrite: bool = False,
    patience: float = READER_PATIENCE,
) -> list[ConflictError]:
    """Erase sessions. Returns why any was kept: it is in use, or changed after it was chosen."""
    worker, kept = Worker(database), []

    def remove(conn: Connection, session: Row[Any]) -> None:
        try:
            worker.remove(conn, session)
        except ConflictError as conflict:
            kept.append(conflict)
            return
        record = {"session_id": session.session_id, "events": session.head, "chain": session.chain}
        record |= {"actor": actor, "purged_at": int(time() * 1000)}
        record_purge(database, conn, session.key, record)

    worker.each(chosen, remove)
    sweep(worker, progress, rewrite=rewrite, patience=patience)
    return kept


def record_purge(database: Database, conn: Connection, session: int, row: Json) -> None:
    purge_id = conn.execute(insert(purges).returning(purges.c.id), row).scalar_one()
    commits.record(database, conn, [(session, 0, purge_id)])


def discard(database: Database, session: int) -> None:
    """Remove a session that no client has been told of, as if it had never been."""
    named = select(sessions.c.session_id).where(sessions.c.key == session)
    with Worker(database) as worker:
        with worker.write() as conn:
            conn.execute(delete(agent_sessions).where(agent_sessions.c.session_id.in_(named)))
            if not conn.execute(delete(sessions).where(sessions.c.key == session)).rowcount:
                return
            worker.detach(conn, session)
            commits.mark(database, conn, [session])
        erase_rows(worker, [session])
        worker.forget_detached()
