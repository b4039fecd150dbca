"""What is going on in a database now: its running hosts, and the sessions that they have open."""

from dataclasses import dataclass
from time import time
from typing import Final, NamedTuple

from sqlalchemy import ColumnElement, Connection, func, or_, select

from acp_host.codec import Json, loads
from acp_host.conversation.state import State
from acp_host.store.database import Database
from acp_host.store.sessions import load_tip
from acp_host.store.tables import IS_BUSY, hosts, inbox, presence, sessions

_SILENCE_MS: Final = 15_000  # the `abandoned` view has this number too


class Abandoned(NamedTuple):
    key: int
    session_id: str
    alive_at: int  # the last sign of its host
    is_import: bool


def abandoned(database: Database, conn: Connection, *only: ColumnElement[bool]) -> list[Abandoned]:
    """The sessions with work whose host has ended, or has been silent for long."""
    held = select(*sessions.c["key", "session_id", "holder", "updated_at", "head", "imported"])
    query = held.add_columns(hosts.c.beat).outerjoin(hosts, hosts.c.id == sessions.c.holder)
    rows = conn.execute(query.where(IS_BUSY, sessions.c.holder.is_not(None), *only)).all()
    alive = {holder for holder in {row.holder for row in rows} if database.is_alive(conn, holder)}
    found = []
    for row in rows:
        alive_at = max(row.beat or 0, row.updated_at)
        if row.holder not in alive or alive_at < time() * 1000 - _SILENCE_MS:
            found.append(Abandoned(row.key, row.session_id, alive_at, row.imported == row.head))
    return found


def abandoned_keys(database: Database, conn: Connection) -> set[int]:
    return {each.key for each in abandoned(database, conn)}


@dataclass(frozen=True, slots=True)
class Standing:
    """A session as a reader finds it."""

    session_id: str
    key: int
    state: State
    died_at: int | None = None  # if its work has lost its host, and no other has yet closed it

    @property
    def activity(self) -> str:
        return "interrupted" if self.died_at else self.state.activity

    @property
    def is_in_turn(self) -> bool:
        return self.state.in_turn and not self.died_at


def standing(database: Database, conn: Connection, session_id: str) -> Standing:
    tip = load_tip(conn, session_id)
    dead = abandoned(database, conn, sessions.c.key == tip.key) if tip.state.busy else []
    died_at = max(dead[0].alive_at, tip.state.at) if dead else None
    return Standing(tip.session_id, tip.key, tip.state, died_at)


def running_hosts(database: Database, conn: Connection) -> list[Json]:
    """What each says about itself, oldest first."""
    rows = conn.execute(select(hosts)).all()
    found = [{"id": row.id, **loads(row.info)} for row in rows if database.is_alive(conn, row.id)]
    return sorted(found, key=lambda host: host["startedAt"])


def live_sessions(conn: Connection, host_ids: list[str]) -> list[Json]:
    """The sessions that have unfinished work, or a client on one of these hosts."""
    clients: dict[int, dict[str, int]] = {}
    for row in conn.execute(select(presence).where(presence.c.host.in_(host_ids))):
        clients.setdefault(row.session, {})[row.host] = row.clients
    waiting = select(inbox.c.session, func.count()).where(
        inbox.c.reply.is_(None), inbox.c.sender.in_(host_ids)
    )
    commands = {row[0]: row[1] for row in conn.execute(waiting.group_by(inbox.c.session))}
    attended = sessions.c.key.in_(select(presence.c.session).where(presence.c.host.in_(host_ids)))
    live = select(sessions.c.session_id).where(or_(sessions.c.busy, attended))
    found = []
    for session_id in conn.scalars(live.order_by(sessions.c.key)).all():
        tip = load_tip(conn, session_id)
        state, owner = tip.state, tip.holder if tip.holder in host_ids else None
        if state.deleted_at is None and (tip.holder or tip.key in clients or state.held):
            found.append(
                {
                    "sessionId": session_id,
                    "title": state.title,
                    "cwd": state.cwd,
                    "state": "interrupted" if state.busy and not owner else state.status["state"],
                    "owner": owner,
                    "clients": clients.get(tip.key, {}),
                    "heldPrompts": len(state.held),
                    "openQuestions": len(state.asked),
                    "waitingCommands": commands.get(tip.key, 0),
                }
            )
    return found
