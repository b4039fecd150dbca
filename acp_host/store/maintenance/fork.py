"""Copying a session's turns into a new one. A copy, so that it outlives a purge of its source."""

from contextlib import suppress
from itertools import chain
from time import time

from sqlalchemy import Connection, select

from acp_host.codec import Json, dumps
from acp_host.conversation import facts
from acp_host.conversation.events import Event
from acp_host.conversation.rewinds import is_rewound
from acp_host.conversation.state import State, idle
from acp_host.store import history
from acp_host.store.append import Tip
from acp_host.store.database import Database
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.maintenance.exporting import log_pages
from acp_host.store.maintenance.stage import Stage
from acp_host.store.maintenance.sweep import erase_rows
from acp_host.store.maintenance.worker import Worker
from acp_host.store.queries.transcript import turn_start
from acp_host.store.sessions import load_tip
from acp_host.store.tables import sessions


def fork(
    database: Database,
    source_id: str,
    new_id: str,
    *,
    cursor_id: str | None,
    cwd: str,
    owner: str | None,
    actor: str | None,
) -> None:
    """Copy the finished turns, or those before a cursor. The new session is unlisted.

    Raises ValueError for a bad cursor.
    """
    with database.read() as conn:
        source = load_tip(conn, source_id)
        until = _end_of_copy(conn, source, cursor_id)
    with Worker(database) as worker:
        stage = Stage(worker, new_id)
        try:
            stage.write(chain.from_iterable(log_pages(database, source.key, until)))
            state = stage.tip.state
            created = facts.created(cwd=cwd, owner=owner, forkedFrom=source_id)
            at, closing = max(int(time() * 1000), state.at), [*_left_behind(state), created]
            stage.write(
                Event(seq, at, None, update.get("promptId"), actor, update, dumps(update))
                for seq, update in enumerate(closing, until + 1)
            )
            # The lock keeps a purge or redaction of the source from passing this copy by.
            still_there = select(sessions.c.key).filter_by(key=source.key, deleted_at=None)
            with stage.step() as conn:
                if conn.scalar(still_there.with_for_update(read=True)) is None:
                    raise UnknownSessionError(source_id)
                stage.publish(conn, unlisted=True)
        except Exception:
            with suppress(StoreError):  # what is left is invisible, and the next sweep takes it
                erase_rows(worker, [stage.tip.key])
                worker.forget_detached()
            raise


def _end_of_copy(conn: Connection, source: Tip, cursor_id: str | None) -> int:
    state = source.state
    first_left_out = state.turns if state.in_turn else None
    if cursor_id is not None:
        cursor = history.find(conn, source.key, ("", "cursor", cursor_id.replace("\0", "")))
        if cursor is None or cursor.turn is None or is_rewound(cursor, state.rewinds):
            raise ValueError(f"The session has no cursor {cursor_id[:100]!r}")
        anchor = cursor.update.get("anchor")
        after = isinstance(anchor, dict) and anchor.get("position") == "after"
        if not after:
            first_left_out = cursor.turn
        elif cursor.turn < state.turns:
            first_left_out = cursor.turn + 1
    start = first_left_out and turn_start(conn, source.key, first_left_out)
    return start - 1 if start else state.head


def _left_behind(state: State) -> list[Json]:
    """What was waiting or running in the source stays there."""
    return [
        *(facts.dropped(promptId=prompt_id, reason="forked") for prompt_id in state.held),
        *(facts.answered(askId=ask_id, result=None) for ask_id in state.asked),
        *([idle()] if state.status.get("background") else []),
    ]
