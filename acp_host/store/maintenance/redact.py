"""Removing text from the log: a session is written anew without it, and its old rows are erased.

The chain is made anew too. An old link, kept beside the rest, would confirm a guess at the text.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from time import time
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select

from acp_host.codec import dumps
from acp_host.conversation import facts
from acp_host.conversation.events import Entry, Event
from acp_host.conversation.redaction import Redaction, Texts
from acp_host.store.database import Database
from acp_host.store.errors import ConflictError, StoreError
from acp_host.store.maintenance.exporting import checked_pages
from acp_host.store.maintenance.stage import Stage
from acp_host.store.maintenance.worker import Progress, Worker, session_row, unwatched
from acp_host.store.tables import sessions


class Finding(NamedTuple):
    session_id: str
    occurrences: int
    unremovable: int  # events that have the text in an ID, or the like
    failure: str = ""


def family(conn: Connection, session_id: str) -> list[str]:
    """A session, and those that share history with it through forks."""
    forks = select(sessions.c.session_id, sessions.c.forked_from)
    related: dict[str, list[str]] = {}
    for fork, source in conn.execute(forks.where(sessions.c.forked_from.is_not(None))):
        related.setdefault(fork, []).append(source)
        related.setdefault(source, []).append(fork)
    found = [session_id]
    for each in found:
        found += (other for other in related.pop(each, ()) if other in related)
    return found


def find(
    database: Database, session_ids: Iterable[str], texts: Texts, progress: Progress = unwatched
) -> Iterator[Finding]:
    """The sessions that have one of the texts, or that cannot be read."""
    for session_id in session_ids:
        try:
            _, redaction = _scan(database, session_id, texts, progress)
            if redaction.found or redaction.unremovable:
                yield Finding(session_id, redaction.found, redaction.unremovable)
        except StoreError as error:
            yield Finding(session_id, 0, 0, str(error))


def redact(worker: Worker, session_id: str, texts: Texts, actor: str) -> Finding:
    """The old rows stay, unseen, until the worker's `sweep`."""
    try:
        session, redaction = _scan(worker.database, session_id, texts)
        if session and redaction.found:
            _rewrite(worker, session, redaction, actor)
    except StoreError as error:
        return Finding(session_id, 0, 0, str(error))
    return Finding(session_id, redaction.found, redaction.unremovable)


def _scan(
    database: Database, session_id: str, texts: Texts, progress: Progress = unwatched
) -> tuple[Row[Any] | None, Redaction]:
    with database.read() as conn:
        session, redaction = session_row(conn, session_id), Redaction(texts)
    if session:
        redaction.scan(_entries(database, session))
        progress(session.head)
    return session, redaction


def _entries(database: Database, session: Row[Any]) -> Iterator[Entry]:
    """Checked, or a new chain would vouch for events that someone has changed."""
    return chain.from_iterable(checked_pages(database, session))


def _rewrite(worker: Worker, session: Row[Any], redaction: Redaction, actor: str) -> None:
    with worker.database.read() as conn:
        if session.busy and session.holder and worker.database.is_alive(conn, session.holder):
            raise ConflictError(f"A host is working in session {session.session_id}")
    stage = Stage(worker, session.session_id)
    stage.write(redaction.apply(_entries(worker.database, session)))
    state, fact = stage.tip.state, facts.redacted(events=redaction.changed)
    turn, prompt_id = (state.turns, state.prompt_id) if state.in_turn else (None, None)
    at = max(int(time() * 1000), state.at)
    stage.write([Event(state.head + 1, at, turn, prompt_id, actor, fact, dumps(fact))])
    kept = {"imported": session.imported, "holder": session.holder if session.busy else None}
    with stage.step() as conn:
        stage.publish(conn, session, **kept, unlisted=session.unlisted)
