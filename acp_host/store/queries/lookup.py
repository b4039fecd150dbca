"""Finding a session from as much of its ID as someone cared to type."""

from collections.abc import Collection
from typing import Any, Final

from sqlalchemy import ColumnElement, Connection, Row, and_, func, select

from acp_host.codec import Json, storable, well_formed
from acp_host.conversation.config import options_after
from acp_host.conversation.events import MAX_SEQ
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.log import event_at
from acp_host.store.sessions import id_begins_with, id_spellings, load_tip
from acp_host.store.tables import events, in_session, purges, sessions

_SHOWN: Final = 5


class AmbiguousSessionError(StoreError, LookupError):
    def __init__(self, prefix: str, candidates: list[str]) -> None:
        shown = ", ".join(map(repr, candidates[:_SHOWN]))
        more = " and more" if len(candidates) > _SHOWN else ""
        super().__init__(f"Several sessions begin with {prefix[:100]!r}: {shown}{more}")


def resolve(conn: Connection, prefix: str, *among: ColumnElement[bool]) -> str:
    """The ID of the one session, deleted or not, that a prefix stands for.

    "sess_" may be left out, and letter case matters only between IDs that differ in nothing else.
    """
    given = storable(well_formed(prefix))
    for condition in (
        sessions.c.session_id == given,
        func.lower(sessions.c.session_id).in_(id_spellings(given)),
        id_begins_with(given),
    ):
        found = _matching(conn, and_(condition, *among)) if given.strip() else []
        if len(found) > 1:
            raise AmbiguousSessionError(given, sorted(found))
        if found:
            return found[0]
    raise UnknownSessionError(given)


def purge_of(conn: Connection, session_id: str) -> Row[Any] | None:
    """With its `actor` and `purged_at`."""
    found = select(purges).where(purges.c.session_id == storable(session_id))
    return conn.execute(found.order_by(purges.c.id.desc())).first()


def _matching(conn: Connection, condition: ColumnElement[bool]) -> list[str]:
    return list(conn.scalars(select(sessions.c.session_id).where(condition).limit(_SHOWN + 1)))


def first_options(conn: Connection, backends: Collection[str], owner: str | None) -> list[Json]:
    """The options that one of these backends began its latest new session with."""
    made_here = sessions.c.forked_from.is_(None), ~sessions.c.adopted, sessions.c.owner == owner
    latest = select(*sessions.c["key", "session_id"]).where(
        sessions.c.backend.in_(backends), *made_here
    )
    for key, session_id in conn.execute(latest.order_by(sessions.c.key.desc()).limit(10)).all():
        of_options = in_session(events.c.key, key), events.c.kind == "config_option_update"
        first = conn.scalar(select(events.c.key).where(*of_options).order_by(events.c.key).limit(1))
        # One that was handed over began with another backend's.
        if first and "configs" not in load_tip(conn, session_id).state.settings:
            return options_after([], event_at(conn, key, first & MAX_SEQ).update)
    return []
