"""The SQL by which processes share sessions: ownership, presence and the inbox."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from time import time
from typing import Final

from sqlalchemy import (
    BigInteger,
    Connection,
    Text,
    bindparam,
    cast,
    delete,
    exists,
    func,
    insert,
    or_,
    select,
    update,
)

from acp_host.codec import Json, dumps_text, loads
from acp_host.store import commits
from acp_host.store.append import Tip
from acp_host.store.database import Database
from acp_host.store.sessions import load_tip
from acp_host.store.tables import IS_BUSY, hosts, inbox, presence, rekeyed, sessions

_FORGET_AFTER_MS: Final = 3_600_000
NOBODY: Final = "0" * 24  # holds a turn that was handed over: a host that is never alive
STARTED: Final = {"started": True}  # replaces a command once it may have reached the backend

_KEYS: Final = bindparam("keys", expanding=True, type_=BigInteger)
_LEASES: Final = (
    select(*sessions.c["key", "head", "holder", "epoch", "busy"], hosts.c.beat)
    .outerjoin_from(sessions, hosts, hosts.c.id == sessions.c.holder)
    .where(sessions.c.key.in_(_KEYS))
)
_POSTED: Final = select(inbox).where(inbox.c.session.in_(_KEYS)).order_by(inbox.c.id)
_ELSEWHERE: Final = select(presence).where(
    presence.c.session.in_(_KEYS), presence.c.host != bindparam("host")
)
_UNDISTURBED: Final = select(func.aggregate_strings(cast(sessions.c.key, Text), ",")).where(
    IS_BUSY,
    sessions.c.holder == bindparam("host"),
    sessions.c.key.not_in(select(inbox.c.session)),
    sessions.c.key.not_in(select(presence.c.session).where(presence.c.host != bindparam("host"))),
)


@dataclass(frozen=True, slots=True)
class Presence:
    """One host's clients on one session."""

    clients: int = 0
    passed: frozenset[str] = frozenset()
    offers: frozenset[str] | None = None  # None if no client here may be called at all


@dataclass(slots=True)
class Observation:
    """What the database says about one session, from the point of view of one host."""

    head: int
    holder: str | None
    epoch: int
    busy: bool
    commands: dict[int, Json] = field(default_factory=dict)  # unanswered, in order
    client_calls: dict[int, Json] = field(
        default_factory=dict
    )  # the holder's, for this host's clients
    replies: dict[int, Json] = field(default_factory=dict)  # to this host's commands
    others: dict[str, Presence] = field(default_factory=dict)  # of other hosts, dead or alive
    locked: set[str] = field(default_factory=set)  # which of the hosts named here hold their lock
    beat: int | None = None  # the holder's

    @property
    def holder_has_lock(self) -> bool:
        return self.holder in self.locked

    @property
    def signs_of_life(self) -> tuple[object, ...]:
        """What goes on changing for as long as a holder with work is running."""
        return self.epoch, self.head, self.beat, self.holder_has_lock


def join(database: Database, conn: Connection, host_id: str, info: Json) -> None:
    """Register a host, and clear away those that have died."""
    others = select(hosts.c.id).where(hosts.c.id != host_id).order_by(hosts.c.id)
    # While work is left in one's name, its last heartbeat says when that stopped.
    others = others.where(~exists().where(IS_BUSY, sessions.c.holder == hosts.c.id))
    if database.death_grace:  # one without its lock may be reconnecting, with commands on their way
        others = others.where(hosts.c.beat < _now() - _FORGET_AFTER_MS)
    for other in conn.scalars(others).all():
        if not database.is_alive(conn, other):
            leave(conn, other)
            database.discard_lock(other)
    row = {"id": host_id, "beat": _now(), "info": dumps_text(info)}
    conn.execute(database.insert(hosts).on_conflict_do_nothing(), row)


def describe(conn: Connection, host_id: str, info: Json) -> None:
    conn.execute(update(hosts).where(hosts.c.id == host_id).values(info=dumps_text(info)))


def leave(conn: Connection, host_id: str) -> None:
    for column in (hosts.c.id, presence.c.host, inbox.c.sender):
        conn.execute(delete(column.table).where(column == host_id))


def beat(conn: Connection, host_id: str) -> bool:
    """Show that a host is running. Returns whether it is still registered."""
    statement = update(hosts).where(hosts.c.id == host_id).values(beat=_now())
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
    commits.mark(database, conn, [key])  # for a last holder that has it open and idle
    return tip


def hand_over(database: Database, conn: Connection, tip: Tip, successor: str | None) -> None:
    held = update(sessions).where(sessions.c.key == tip.key, sessions.c.epoch == tip.epoch)
    conn.execute(held.values(holder=successor, epoch=tip.epoch + 1))
    commits.mark(database, conn, [tip.key])


def assign(database: Database, conn: Connection, session: int, host_id: str) -> None:
    """Give a session that no host is busy with to one, for a command that is left for it."""
    free = or_(~sessions.c.busy, sessions.c.holder.is_(None))
    idle = update(sessions).where(sessions.c.key == session, free)
    conn.execute(idle.values(holder=host_id, epoch=sessions.c.epoch + 1))
    commits.mark(database, conn, [session])


def post(database: Database, conn: Connection, session: int, sender: str, command: Json) -> int:
    row = {"session": session, "sender": sender, "command": dumps_text(command)}
    command_id: int = conn.execute(insert(inbox).returning(inbox.c.id), row).scalar_one()
    commits.mark(database, conn, [session])
    return command_id


def reply(database: Database, conn: Connection, session: int, call_id: int, answer: Json) -> None:
    row = update(inbox).where(inbox.c.id == call_id)
    conn.execute(row.values(command="", reply=dumps_text(answer)))
    commits.mark(database, conn, [session])


def start_call(conn: Connection, command_id: int) -> bool:
    """Note that a call is about to reach a backend. Returns whether this is the first time."""
    started = dumps_text(STARTED)
    fresh = update(inbox).where(inbox.c.id == command_id, inbox.c.command != started)
    return bool(conn.execute(fresh.values(command=started)).rowcount)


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
        | {"offers": None if p.offers is None else dumps_text([*p.offers])}
        for key, p in changes.items()
        if p.clients
    ]
    if rows:
        conn.execute(insert(presence), rows)
    commits.mark(database, conn, changes)


def survey(
    database: Database, conn: Connection, host_id: str, keys: Collection[int]
) -> dict[int, Observation]:
    """Look at some sessions. A purged one is missing from the result."""

    @cache
    def has_lock(other: str) -> bool:
        return other == host_id or database.is_alive(conn, other)

    seen = {
        row.key: Observation(row.head, row.holder, row.epoch, row.busy, beat=row.beat)
        for row in conn.execute(_LEASES, {"keys": [*keys]}).all()
    }
    for row in conn.execute(_POSTED, {"keys": [*seen]}).all():
        observed = seen[row.session]
        if row.reply is not None:
            if row.sender == host_id:
                observed.replies[row.id] = loads(row.reply)
        elif "to" in (command := loads(row.command)):
            if command["to"] == host_id and row.sender == observed.holder:
                observed.client_calls[row.id] = command
        elif has_lock(row.sender):  # a dead host's cancel must not lie in wait for a later turn
            observed.commands[row.id] = command
    for row in conn.execute(_ELSEWHERE, {"keys": [*seen], "host": host_id}).all():
        offers = None if row.offers is None else frozenset(loads(row.offers))
        there = Presence(row.clients, frozenset(loads(row.passed)), offers)
        seen[row.session].others[row.host] = there
    for each in seen.values():
        named = [*each.others, each.holder] if each.busy and each.holder else each.others
        each.locked = set(filter(has_lock, named))
    return seen


def undisturbed(conn: Connection, host_id: str) -> set[int]:
    """The sessions that this host works in, and in which no other has a client or a command."""
    return set(loads(f"[{conn.scalar(_UNDISTURBED, {'host': host_id}) or ''}]"))


def awaited_from(conn: Connection, host_id: str) -> list[str]:
    """The sessions that this host holds, and that have work or an unanswered command."""
    held = select(sessions.c.session_id).where(sessions.c.holder == host_id)
    called = sessions.c.key.in_(select(inbox.c.session).where(inbox.c.reply.is_(None)))
    return list(conn.scalars(held.where(IS_BUSY).union(held.where(called))))


def new_key(conn: Connection, key: int) -> int | None:
    """Where a session is now, if a redaction or a large import has written it anew."""
    moved = select(sessions.c.key).join(rekeyed, rekeyed.c.session == sessions.c.key)
    found: int | None = conn.scalar(moved.where(rekeyed.c.old == key))
    return found


def last_beat(database: Database, conn: Connection, host_id: str) -> int | None:
    """None unless the host holds its lock, and still takes work."""
    row = conn.execute(select(hosts).where(hosts.c.id == host_id)).first()
    if row is None or loads(row.info).get("draining") or not database.is_alive(conn, host_id):
        return None
    return int(row.beat)


def _now() -> int:
    return int(time() * 1000)
