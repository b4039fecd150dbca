"""The SQL by which processes share sessions: ownership, presence and the inbox."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from sqlalchemy import Connection, delete, insert, or_, select, update

from acp_host.codec import Json, dumps_text, loads
from acp_host.store.append import Tip
from acp_host.store.database import Database
from acp_host.store.sessions import load_tip
from acp_host.store.tables import hosts, inbox, presence, sessions


@dataclass(frozen=True, slots=True)
class Presence:
    """One host's clients on one session."""

    clients: int = 0
    passed: frozenset[str] = frozenset()


@dataclass(slots=True)
class Sighting:
    """What the database says about one session, from the point of view of one host."""

    head: int
    holder: str | None
    epoch: int
    busy: bool
    commands: dict[int, Json] = field(default_factory=dict)  # unanswered, in order
    replies: dict[int, Json] = field(default_factory=dict)  # to this host's commands
    others: dict[str, Presence] = field(default_factory=dict)  # of living hosts


@dataclass(slots=True)
class Survey:
    sessions: dict[int, Sighting]
    beats: dict[str, int]  # of the other hosts that matter to these sessions and hold their lock


def join(database: Database, conn: Connection, host_id: str, info: Json) -> None:
    """Register a host, and clear away those that have died."""
    for other in conn.scalars(select(hosts.c.id).where(hosts.c.id != host_id)).all():
        if not database.is_alive(conn, other):
            leave(conn, other)
            database.discard_lock(other)
    row = {"id": host_id, "beat": 0, "info": dumps_text(info)}
    conn.execute(database.insert(hosts).on_conflict_do_nothing(), row)


def leave(conn: Connection, host_id: str) -> None:
    for column in (hosts.c.id, presence.c.host, inbox.c.sender):
        conn.execute(delete(column.table).where(column == host_id))


def beat(conn: Connection, host_id: str) -> bool:
    """Show that a host is running. Returns whether it is still registered."""
    statement = update(hosts).where(hosts.c.id == host_id).values(beat=hosts.c.beat + 1)
    return bool(conn.execute(statement).rowcount)


def claim(
    database: Database,
    conn: Connection,
    session_id: str,
    host_id: str | None,
    dead: Collection[str],
) -> Tip | None:
    """Take a session, unless a living host has work in it. The new epoch fences the old holder."""
    free = or_(
        ~sessions.c.busy, sessions.c.holder.is_(None), sessions.c.holder.in_([host_id, *dead])
    )
    key = conn.scalar(
        update(sessions)
        .where(sessions.c.session_id == session_id, free)
        .values(holder=host_id, epoch=sessions.c.epoch + 1)
        .returning(sessions.c.key)
    )
    tip = load_tip(conn, session_id)
    if key is None:
        return None
    database.notify(conn, [key])
    return tip


def hand_over(database: Database, conn: Connection, tip: Tip, successor: str | None) -> None:
    held = update(sessions).where(sessions.c.key == tip.key, sessions.c.epoch == tip.epoch)
    conn.execute(held.values(holder=successor, epoch=tip.epoch + 1))
    database.notify(conn, [tip.key])


def post(database: Database, conn: Connection, session: int, sender: str, command: Json) -> int:
    row = {"session": session, "sender": sender, "command": dumps_text(command)}
    command_id: int = conn.execute(insert(inbox).returning(inbox.c.id), row).scalar_one()
    database.notify(conn, [session])
    return command_id


def retract(conn: Connection, command_ids: Collection[int]) -> None:
    if command_ids:
        conn.execute(delete(inbox).where(inbox.c.id.in_(command_ids)))


def set_presence(
    database: Database, conn: Connection, host_id: str, changes: Mapping[int, Presence]
) -> None:
    conn.execute(
        delete(presence).where(presence.c.host == host_id, presence.c.session.in_(changes))
    )
    rows = [
        {"session": key, "host": host_id, "clients": p.clients, "passed": dumps_text([*p.passed])}
        for key, p in changes.items()
        if p.clients
    ]
    if rows:
        conn.execute(insert(presence), rows)
    database.notify(conn, changes)


def survey(database: Database, conn: Connection, host_id: str, keys: Collection[int]) -> Survey:
    """Look at some sessions. A purged one is missing from the result."""
    leases = select(*sessions.c["key", "head", "holder", "epoch", "busy"])
    seen = {
        key: Sighting(*rest) for key, *rest in conn.execute(leases.where(sessions.c.key.in_(keys)))
    }
    for row in conn.execute(select(inbox).where(inbox.c.session.in_(seen)).order_by(inbox.c.id)):
        if row.reply is None:
            seen[row.session].commands[row.id] = loads(row.command)
        elif row.sender == host_id:
            seen[row.session].replies[row.id] = loads(row.reply)
    elsewhere = select(presence).where(presence.c.session.in_(seen), presence.c.host != host_id)
    present = conn.execute(elsewhere).all()
    relevant = {row.host for row in present} | {
        s.holder for s in seen.values() if s.holder and s.busy
    }
    beats = living(database, conn, relevant - {host_id})
    for row in present:
        if row.host in beats:
            seen[row.session].others[row.host] = Presence(row.clients, frozenset(loads(row.passed)))
    return Survey(seen, beats)


def living(database: Database, conn: Connection, host_ids: Collection[str]) -> dict[str, int]:
    """The heartbeat of each of these hosts that holds its lock."""
    alive = [host_id for host_id in host_ids if database.is_alive(conn, host_id)]
    if not alive:
        return {}
    rows = conn.execute(select(hosts.c.id, hosts.c.beat).where(hosts.c.id.in_(alive)))
    return dict.fromkeys(alive, -1) | {row.id: row.beat for row in rows}
