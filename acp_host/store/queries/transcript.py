"""One walk through a session, in log order and flat memory, for everything that presents one."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from heapq import merge
from typing import Final

from sqlalchemy import Connection, bindparam, select

from acp_host.codec import Json
from acp_host.conversation import asks
from acp_host.conversation.events import MAX_SEQ, UNKNOWN_TIME, Event, Fact, expand, objects
from acp_host.conversation.fold import Entity, fold
from acp_host.store import history
from acp_host.store.log import LogReader
from acp_host.store.tables import events, position, turns

HIDDEN_TYPES: Final = ("note", "cursor")
_PAGE: Final = 200
_ACTS: Final = {
    Fact.CANCELLED: "Cancelled",
    Fact.CLOSED: "Closed",
    Fact.ARCHIVED: "Archived",
    Fact.UNARCHIVED: "Unarchived",
    Fact.DELETED: "Deleted",
    Fact.RESTORED: "Restored",
    Fact.REDACTED: "Redacted",
    Fact.DROPPED: "Prompt dropped",
    Fact.ADOPTED: "Adopted from the agent's own history",
    Fact.MOVED: "Moved",
}
_PLAN_KINDS: Final = ("plan_update", "plan_removed")
# The events that are items in their own right, in a walk with `plan_history`.
ITEM_KINDS: Final = (Fact.ASKED, *_ACTS, *_PLAN_KINDS)
_EARLIER_COST = (
    select(turns.c.total_cost, turns.c.currency)
    .where(turns.c.session == bindparam("session"), turns.c.turn < bindparam("turn"))
    .where(turns.c.total_cost.is_not(None))
    .order_by(turns.c.turn.desc())
    .limit(1)
)
_OF_KIND = (
    select(events.c.key)
    .where(events.c.key.between(bindparam("first"), bindparam("last")))
    .where(events.c.kind.in_(bindparam("kinds", expanding=True)))
    .order_by(events.c.key)
    .limit(bindparam("page"))
)


@dataclass(frozen=True, slots=True)
class TurnInfo:
    """A row of `turns`. Until the turn ends, `last_seq` and `ended_at` are None."""

    turn: int
    message_id: str
    actor: str | None
    first_seq: int
    started_at: int
    last_seq: int | None = None
    ended_at: int | None = None
    stop_reason: str | None = None
    error: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    context_used: int | None = None
    context_size: int | None = None
    total_cost: float | None = None  # of the session so far
    currency: str | None = None

    @property
    def adopted(self) -> bool:
        """Whether it came from an agent's replay, which has no times and no actors."""
        return self.started_at == UNKNOWN_TIME


@dataclass(frozen=True, slots=True)
class TurnStart:
    seq: int
    info: TurnInfo


@dataclass(frozen=True, slots=True)
class TurnEnd:
    seq: int
    info: TurnInfo


@dataclass(frozen=True, slots=True)
class Ask:
    """A permission request or an elicitation, with the answer if it has one."""

    seq: int
    turn: int | None
    at: int
    method: str
    params: Json
    answer: Event | None

    @property
    def is_permission(self) -> bool:
        return self.method == asks.PERMISSION

    @property
    def title(self) -> str:
        tool_call = asks.subject_tool_call(self.params) or {}
        named = self.params.get("title") or self.params.get("message") or tool_call.get("title")
        return str(named or "")

    @property
    def option(self) -> Json | None:
        """The permission option that was chosen."""
        result = self.answer and self.answer.update["result"]
        return asks.chosen_option(self.params, result)

    @property
    def outcome(self) -> str | None:
        """An option's kind, "accept", "decline" or "cancelled"; None while nobody has answered."""
        if self.answer is None:
            return None
        result = self.answer.update["result"]
        if not asks.decides({"method": self.method, "params": self.params}, result):
            return "cancelled"
        return str(option.get("kind") if (option := self.option) else result["action"])

    @property
    def decided_by(self) -> str | None:
        return self.answer.actor if self.answer else None


@dataclass(frozen=True, slots=True)
class Act:
    """Something done to the session itself, such as cancelling its turn or deleting it."""

    seq: int
    turn: int | None
    at: int
    actor: str | None
    label: str
    prompt: list[Json] | None = None  # the content of one that was dropped


Item = TurnStart | Entity | Ask | Act | TurnEnd


def walk(
    conn: Connection,
    session: int,
    seq: int,
    *,
    first_turn: int | None = None,
    last_turn: int | None = None,
    after: int = 0,
    until: int = MAX_SEQ,
    plan_history: bool = False,
) -> Iterator[Item]:
    """A session's items as they stood at `seq`, which for the present is its head.

    `session` is its key (`load_tip(conn, session_id).key`). The other arguments keep the items
    of a range of turns, and those that began after `after` and no later than `until`.
    With `plan_history`, each version of a plan is an item, in place of only the last.
    """
    until = min(until, seq)
    if first_turn is not None:
        start = turn_start(conn, session, first_turn)
        after = max(after, until if start is None else start - 1)
    if last_turn is not None and (start := turn_start(conn, session, last_turn + 1)) is not None:
        until = min(until, start - 1)
    if after >= until:
        return iter(())
    found = _entities(conn, session, seq, after, until)
    plans: Iterator[Item] = iter(())
    if plan_history:
        found = (entity for entity in found if entity.child or entity.type != "plan")
        versions = _of_kind(conn, session, after, until, *_PLAN_KINDS)
        plans = (fold([event])[0] for event in versions)
    return merge(
        _turn_marks(conn, session, seq, after, until),
        found,
        plans,
        facts(conn, session, seq, after, until),
        key=lambda item: (item.seq, isinstance(item, TurnEnd)),
    )


def turn_at(conn: Connection, session: int, seq: int) -> int:
    """The number of the last turn that had begun by `seq`, or 0."""
    begun = (turns.c.session == session, turns.c.first_seq <= seq)
    latest = select(turns.c.turn).where(*begun).order_by(turns.c.turn.desc()).limit(1)
    return conn.scalar(latest) or 0


def turn_infos(conn: Connection, session: int, seq: int, first: int = 1) -> Iterator[TurnInfo]:
    """The turns from number `first` on, as they stood at `seq`."""
    query = select(*(turns.c[each.name] for each in fields(TurnInfo))).order_by(turns.c.turn)
    query = query.where(turns.c.session == session).limit(_PAGE)
    while rows := conn.execute(query.where(turns.c.turn >= first)).all():
        for row in rows:
            info = TurnInfo(*row)
            if info.first_seq > seq:
                return
            ended_later = info.last_seq is not None and info.last_seq > seq
            yield TurnInfo(*row[:5]) if ended_later else info
        first = rows[-1].turn + 1


def turn_cost(conn: Connection, session: int, turn: TurnInfo) -> float | None:
    """Agents report a running total, which starts again when they do."""
    if (total := turn.total_cost) is None:
        return None
    earlier = conn.execute(_EARLIER_COST, {"session": session, "turn": turn.turn}).first()
    goes_on = earlier and earlier.currency == turn.currency and earlier.total_cost <= total
    return total - (earlier.total_cost if earlier and goes_on else 0)


def turn_start(conn: Connection, session: int, turn: int) -> int | None:
    """The sequence number at which a turn began. None if the session has had fewer turns."""
    from_there = (turns.c.session == session, turns.c.turn >= min(max(turn, 0), 2**31 - 1))
    query = select(turns.c.first_seq).where(*from_there).order_by(turns.c.turn).limit(1)
    start: int | None = conn.scalar(query)
    return start


def _turn_marks(conn: Connection, session: int, seq: int, after: int, until: int) -> Iterator[Item]:
    for info in turn_infos(conn, session, seq, turn_at(conn, session, after)):
        if info.first_seq > until:
            return
        if info.first_seq > after:
            yield TurnStart(info.first_seq, info)
        if info.last_seq is not None and after < info.last_seq <= until:
            yield TurnEnd(info.last_seq, info)


def _entities(conn: Connection, session: int, seq: int, after: int, until: int) -> Iterator[Entity]:
    for entity in history.transcript(conn, session, seq, after):
        if entity.seq > until:
            return
        if entity.type not in HIDDEN_TYPES:
            yield entity


def facts(conn: Connection, session: int, seq: int, after: int, until: int) -> Iterator[Ask | Act]:
    """The part of `walk` that the host recorded about people."""
    for event in _of_kind(conn, session, after, until, Fact.ASKED, *_ACTS):
        fact = event.update
        if event.kind == Fact.ASKED:
            answers = _of_kind(conn, session, event.seq, seq, Fact.ANSWERED, page=1)
            answer = next((a for a in answers if a.update["askId"] == fact["askId"]), None)
            yield Ask(event.seq, event.turn, event.at, fact["method"], fact["params"], answer)
        else:
            detail = fact.get("reason") or fact.get("agent") or fact.get("cwd")
            label = _ACTS[event.kind] + (f" ({detail})" if detail else "")
            prompt = _held_prompt(conn, session, event) if event.kind == Fact.DROPPED else None
            yield Act(event.seq, event.turn, event.at, event.actor, label, prompt)


def _held_prompt(conn: Connection, session: int, dropped: Event) -> list[Json] | None:
    earlier = events.c.key.between(position(session, 0), position(session, dropped.seq))
    same_prompt = events.c.message_id == dropped.message_id, events.c.kind == Fact.HELD
    key = conn.scalar(select(events.c.key).where(earlier, *same_prompt))
    return None if key is None else objects(_event_at(conn, key).update.get("prompt"))


def _event_at(conn: Connection, key: int) -> Event:
    seq = key & MAX_SEQ
    (event,) = expand(LogReader(key >> 32, seq - 1).page(conn, seq))
    return event


def _of_kind(
    conn: Connection, session: int, after: int, until: int, *kinds: str, page: int = _PAGE
) -> Iterator[Event]:
    """The database skips the chunks in between, which are most of a log."""
    while True:
        span = {"first": position(session, after + 1), "last": position(session, until)}
        keys = conn.scalars(_OF_KIND, {**span, "kinds": kinds, "page": page}).all()
        for key in keys:
            after = key & MAX_SEQ
            yield _event_at(conn, key)
        if len(keys) < page:
            return
