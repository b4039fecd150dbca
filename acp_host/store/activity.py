"""What is going on in a database now: its running hosts, and the sessions that they have open."""

from sqlalchemy import Connection, func, or_, select

from acp_host.codec import Json, loads
from acp_host.store.database import Database
from acp_host.store.sessions import load_tip
from acp_host.store.tables import hosts, inbox, presence, sessions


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
