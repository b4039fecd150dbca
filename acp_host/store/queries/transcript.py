"""One walk through a session, in log order and flat memory, for everything that presents one."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from heapq import merge
from typing import Final

from sqlalchemy import Connection, bindparam, select

from acp_host.codec import Json
from acp_host.conversation import asks, audit
from acp_host.conversation.config import options_after
from acp_host.conversation.events import (
    FINAL_STATUSES,
    HOST_CRASHED,
    MAX_SEQ,
    UNKNOWN_TIME,
    Event,
    Fact,
    objects,
    typed,
)
from acp_host.conversation.fold import Entity, fold
from acp_host.conversation.parts import as_text
from acp_host.store import history
from acp_host.store.log import event_at
from acp_host.store.tables import events, position, sessions, turns
from acp_host.store.terms import ONLY_SEARCHED

HIDDEN_TYPES: Final = ("note", "cursor", *ONLY_SEARCHED)
_PAGE: Final = 200
_ENDED: Final = (*FINAL_STATUSES, "interrupted")
_OPTIONS: Final = "config_option_update"
_ACTS: Final = {
    Fact.CANCELLED: "Cancelled",
    Fact.SUSPENDED: "Handed over by a stopping host",
    Fact.RESUMED: "Resumed by another host",
    Fact.CLOSED: "Closed",
    Fact.ARCHIVED: "Archived",
    Fact.UNARCHIVED: "Unarchived",
    Fact.DELETED: "Deleted",
    Fact.RESTORED: "Restored",
    Fact.REDACTED: "Redacted",
    Fact.DROPPED: "Prompt dropped",
    Fact.STEERED: "Steered",
    Fact.REWOUND: "Rewound",
    Fact.ADOPTED: "Adopted from the agent's own history",
    Fact.MOVED: "Moved",
}
_PLAN_KINDS: Final = ("plan_update", "plan_removed")
# The events that are items in their own right, in a walk with `plan_history`.
ITEM_KINDS: Final = (Fact.ASKED, *_ACTS, *_PLAN_KINDS)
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
    inherited: bool  # a fork has copied it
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
    interrupted: bool = False
    agent: str | None = None
    cost: float | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    model: str | None = None
    models: str | None = None
    rewound: int | None = None  # the event that dropped it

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
    is_abandoned: bool = False

    @property
    def is_permission(self) -> bool:
        return self.method == asks.PERMISSION

    @property
    def title(self) -> str:
        return asks.title_of(self.params)

    @property
    def option(self) -> Json | None:
        """The permission option that was chosen."""
        result = self.answer and self.answer.update["result"]
        return asks.chosen_option(self.params, result)

    @property
    def outcome(self) -> str | None:
        """An option's kind, "accept", "decline" or "cancelled"; None while nobody has answered."""
        if self.answer is None:
            return "cancelled" if self.is_abandoned else None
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
    died_at: int | None = None,
) -> Iterator[Item]:
    """A session's items as they stood at `seq`, which for the present is its head.

    `session` is its key (`load_tip(conn, session_id).key`). The other arguments keep the items
    of a range of turns, and those that began after `after` and no later than `until`.
    With `plan_history`, each version of a plan is an item, in place of only the last.
    With `died_at`, the work that is open is given as a host will close it.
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
    items = merge(
        _turn_marks(conn, session, seq, after, until, died_at),
        found,
        plans,
        facts(conn, session, seq, after, until),
        key=lambda item: (item.seq, isinstance(item, TurnEnd)),
    )
    return (_cut_short(item, seq, died_at) for item in items) if died_at else items


def _cut_short(item: Item, seq: int, died_at: int) -> Item:
    if isinstance(item, Ask):
        return replace(item, is_abandoned=True)
    if isinstance(item, Entity) and audit.status_of(item) not in (None, "unknown", *_ENDED):
        change = {"status": "interrupted", "ended_at": died_at}
        if item.permission == "waiting":
            change["permission"] = "cancelled"
        item.audit = audit.changed(item.audit, seq, change)
    return item


def turn_at(conn: Connection, session: int, seq: int) -> int:
    """The number of the last turn that had begun by `seq`, or 0."""
    begun = (turns.c.session == session, turns.c.first_seq <= seq)
    latest = select(turns.c.turn).where(*begun).order_by(turns.c.turn.desc()).limit(1)
    return conn.scalar(latest) or 0


def turn_infos(conn: Connection, session: int, seq: int, first: int = 1) -> Iterator[TurnInfo]:
    """The turns from number `first` on, as they stood at `seq`."""
    inherited = turns.c.first_seq <= _inherited(conn, session)
    query = select(*(turns.c.get(each.name, inherited) for each in fields(TurnInfo)))
    query = query.where(turns.c.session == session).order_by(turns.c.turn).limit(_PAGE)
    while rows := conn.execute(query.where(turns.c.turn >= first)).all():
        for row in rows:
            info = TurnInfo(*row)
            if info.first_seq > seq:
                return
            if info.rewound and info.rewound > seq:
                info = replace(info, rewound=None)
            ended_later = info.last_seq is not None and info.last_seq > seq
            yield TurnInfo(*row[:6]) if ended_later else info
        first = rows[-1].turn + 1


def turn_start(conn: Connection, session: int, turn: int) -> int | None:
    """The sequence number at which a turn began. None if the session has had fewer turns."""
    from_there = (turns.c.session == session, turns.c.turn >= min(max(turn, 0), 2**31 - 1))
    query = select(turns.c.first_seq).where(*from_there).order_by(turns.c.turn).limit(1)
    start: int | None = conn.scalar(query)
    return start


def _inherited(conn: Connection, session: int) -> int:
    return conn.scalar(select(sessions.c.inherited).where(sessions.c.key == session)) or 0


def _turn_marks(
    conn: Connection, session: int, seq: int, after: int, until: int, died_at: int | None
) -> Iterator[Item]:
    for info in turn_infos(conn, session, seq, turn_at(conn, session, after)):
        if info.first_seq > until:
            return
        if info.last_seq is None and died_at:
            info = replace(info, last_seq=seq, ended_at=died_at, interrupted=True)
            info = replace(info, stop_reason="error", error=HOST_CRASHED)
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
    inherited = _inherited(conn, session)
    for event in _of_kind(conn, session, after, until, Fact.ASKED, Fact.CREATED, _OPTIONS, *_ACTS):
        fact = event.update
        if event.kind == Fact.ASKED:
            answers = _of_kind(conn, session, event.seq, seq, Fact.ANSWERED, page=1)
            answer = next((a for a in answers if a.update["askId"] == fact["askId"]), None)
            yield Ask(event.seq, event.turn, event.at, fact["method"], fact["params"], answer)
        elif label := _label(conn, session, event):
            label += " before the fork" * (event.seq <= inherited)
            prompt = _held_prompt(conn, session, event) if event.kind == Fact.DROPPED else None
            yield Act(event.seq, event.turn, event.at, event.actor, label, prompt)


def _label(conn: Connection, session: int, event: Event) -> str:
    fact = event.update
    if event.kind == Fact.CREATED:
        source = fact.get("forkedFrom")
        return f"All of the above was copied from {source}" if source else ""
    if event.kind == _OPTIONS:
        return ", ".join(_changed_options(conn, session, event))
    if event.kind == Fact.REWOUND:
        return f"Rewound to before turn {turn_at(conn, session, max(min(fact['seq'], MAX_SEQ), 0))}"
    detail = fact.get("reason") or fact.get("agent") or fact.get("cwd")
    return _ACTS[event.kind] + (f" ({detail})" if detail else "")


def _changed_options(conn: Connection, session: int, event: Event) -> Iterator[str]:
    earlier = events.c.key.between(position(session, 0), position(session, event.seq - 1))
    latest = select(events.c.key).where(earlier, events.c.kind == _OPTIONS)
    key = conn.scalar(latest.order_by(events.c.key.desc()).limit(1))
    before = options_after([], event_at(conn, session, key & MAX_SEQ).update) if key else []
    values = {option["configId"]: option.get("currentValue") for option in before}
    for option in options_after([], event.update):
        if (value := option.get("currentValue")) != values.get(option["configId"], value):
            yield f"{typed(option, 'name', str) or option['configId']} set to {as_text(value)}"


def _held_prompt(conn: Connection, session: int, dropped: Event) -> list[Json] | None:
    earlier = events.c.key.between(position(session, 0), position(session, dropped.seq))
    same_prompt = events.c.message_id == dropped.message_id, events.c.kind == Fact.HELD
    key = conn.scalar(select(events.c.key).where(earlier, *same_prompt))
    return (
        None
        if key is None
        else objects(event_at(conn, session, key & MAX_SEQ).update.get("prompt"))
    )


def _of_kind(
    conn: Connection, session: int, after: int, until: int, *kinds: str, page: int = _PAGE
) -> Iterator[Event]:
    """The database skips the chunks in between, which are most of a log."""
    while True:
        span = {"first": position(session, after + 1), "last": position(session, until)}
        keys = conn.scalars(_OF_KIND, {**span, "kinds": kinds, "page": page}).all()
        for key in keys:
            after = key & MAX_SEQ
            yield event_at(conn, session, key & MAX_SEQ)
        if len(keys) < page:
            return
