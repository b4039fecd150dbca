"""What was used and spent, by day, week, user, project, agent or model."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Final, NamedTuple

from sqlalchemy import Connection, func, literal_column, select

from acp_host.codec import storable, well_formed
from acp_host.conversation.events import UNKNOWN_TIME, to_datetime
from acp_host.conversation.usage import COUNTS
from acp_host.store.queries.filters import Filter
from acp_host.store.queries.search import milliseconds
from acp_host.store.queries.spending import Spending, by_model, spending_of
from acp_host.store.sessions import Condition, in_directories, visible
from acp_host.store.tables import entities, sessions, turns

PERIODS: Final = ("day", "week")
_USER: Final = func.coalesce(turns.c.actor, sessions.c.owner)  # an agent's own work has no actor
_KEYS: Final[dict[str, Any]] = {
    # Every time zone is a whole number of quarter hours from UTC.
    **dict.fromkeys(PERIODS, turns.c.started_at // literal_column("900000", turns.c.turn.type)),
    "user": _USER,
    "project": sessions.c.cwd,
    "agent": turns.c.agent,
    "model": turns.c.model,
}
GROUPINGS: Final = tuple(_KEYS)


class Report(NamedTuple):
    groups: dict[str, Spending]  # "" for what is unknown. Periods in order, others dearest first
    total: Spending


def report(
    conn: Connection, by: str, wanted: Filter, *, owner: str | None = None, deleted: bool = True
) -> Report:
    """Each turn counts once, on the local day that it began, and not again in a fork."""
    groups, total = defaultdict[str, Spending](Spending), Spending()
    for row, spent in _sums(conn, _KEYS[by], *_conditions(conn, wanted), *visible(owner, deleted)):
        for model, part in by_model(row, spent) if by == "model" or wanted.model else [("", spent)]:
            if wanted.model in (None, model):
                groups[model if by == "model" else _name(by, row)].add(part)
                if wanted.model:
                    total.add(part)
        if not wanted.model:
            total.add(spent)
    ranked = sorted(groups) if by in PERIODS else sorted(groups, key=lambda k: _rank(groups[k], k))
    return Report({name: groups[name] for name in ranked}, total)


def of_session(conn: Connection, session: int) -> Spending:
    total = Spending()
    for _, spent in _sums(conn, turns.c.agent, turns.c.session == session):
        total.add(spent)
    return total


def names(conn: Connection, by: str, owner: str | None, deleted: bool) -> list[str]:
    """Some of the latest users or agents, to suggest."""
    latest = select(_KEYS[by]).where(turns.c.session == sessions.c.key, *visible(owner, deleted))
    found = conn.scalars(latest.order_by(turns.c.session.desc()).limit(2000))
    return sorted(set(filter(None, found)))


def _sums(conn: Connection, key: Any, *conditions: Condition) -> Iterator[tuple[Any, Spending]]:
    """The database adds up the turns that are alike, and have the same day's prices."""
    day = turns.c.started_at // literal_column("86400000", turns.c.turn.type)
    alike = turns.c["session", "model", "models", "currency"]
    unknown = turns.c.cost.is_(None), turns.c.total_cost.is_(None), turns.c.input_tokens.is_(None)
    summed = (turns.c[name] for name in ("cost", *(f"{name}_tokens" for name in COUNTS)))
    query = select(
        key.label("grouped"),
        *alike,
        *(func.sum(column).label(column.name) for column in summed),
        *(func.min(column).label(column.name) for column in turns.c["started_at", "total_cost"]),
        func.count().label("turns"),
        func.sum(turns.c.ended_at - turns.c.started_at).label("duration_ms"),
    ).where(turns.c.session == sessions.c.key, turns.c.first_seq > sessions.c.inherited)
    for row in conn.execute(query.where(*conditions).group_by(*alike, key, day, *unknown)):
        spent = spending_of(row, row.turns)
        spent.duration_ms, spent.sessions = int(row.duration_ms or 0), {row.session}
        yield row, spent


def _conditions(conn: Connection, wanted: Filter) -> Iterator[Condition]:
    yield from wanted.of_turn()
    if wanted.cwd is not None:
        yield in_directories(conn, wanted.covers)
    if wanted.since is not None:
        yield turns.c.started_at >= milliseconds(wanted.since)
    if wanted.until is not None:
        yield turns.c.started_at.between(UNKNOWN_TIME + 1, milliseconds(wanted.until) - 1)
    if wanted.actor is not None:
        yield _USER.in_([storable(well_formed(wanted.actor))])
    if wanted.message_id is not None:
        given = storable(well_formed(wanted.message_id))
        inside = select(entities.c.id).filter_by(
            id=given, session=turns.c.session, turn=turns.c.turn
        )
        yield (turns.c.message_id == given) | inside.exists()


def _name(by: str, row: Any) -> str:
    if by not in PERIODS:
        return str(row.grouped or "")
    if row.started_at == UNKNOWN_TIME:
        return ""
    day = to_datetime(row.started_at).astimezone().date()
    return str(day - timedelta(days=day.weekday() if by == "week" else 0))


def _rank(spent: Spending, name: str) -> tuple[float, int, str]:
    money = sum([*spent.cost.values(), *spent.estimated_cost.values()])
    return -money, -spent.tokens.get("total", 0), name
