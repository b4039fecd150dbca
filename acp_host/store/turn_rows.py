"""The rows of `turns` and `permissions` that a session's events call for."""

from typing import Final

from sqlalchemy import Connection, bindparam, select, text

from acp_host.codec import Json, dumps_text
from acp_host.conversation import asks, usage
from acp_host.conversation.events import Entry, Event, Fact, typed
from acp_host.conversation.state import State
from acp_host.store.statement import Statement, inserting, updating
from acp_host.store.tables import permissions, turns

Row = tuple[Statement, Json]

_START: Final = ("message_id", "actor", "idempotency_key", "first_seq", "started_at", "agent")
_CONTEXT: Final = ("context_used", "context_size")
_SPENT: Final = (
    *(f"{name}_tokens" for name in usage.COUNTS),
    *("model", "models", "cost", "currency", "total_cost"),
)
_END: Final = ("last_seq", "ended_at", "stop_reason", "error", "chain", "agent", "interrupted")
_ASKED: Final = ("ask_id", "seq", "turn", "title", "tool_call_id", "asked_at")
_ANSWERED: Final = ("outcome", "option_id", "decided_by", "decided_at", "rule")

_START_TURN = inserting(turns, "session", "turn", *_START)
_SET_CONTEXT, _SET_SPENT, _END_TURN = (updating(turns, *each) for each in (_CONTEXT, _SPENT, _END))
_ASK = inserting(permissions, "session", *_ASKED)
_ANSWER = updating(permissions, *_ANSWERED)
_REWIND = Statement(
    text(
        "UPDATE turns SET rewound = :own WHERE session = :session"
        " AND first_seq BETWEEN :first AND :own AND rewound IS NULL"
    )
)
_COVER = Statement(
    text(
        "UPDATE turns SET total_cost = 0 WHERE session = :session"
        " AND turn < :turn AND agent = :agent AND total_cost IS NULL"
    )
)
# In the order in which a transaction runs them.
STATEMENTS: Final = (
    _START_TURN,
    _SET_CONTEXT,
    _SET_SPENT,
    _END_TURN,
    _COVER,
    _REWIND,
    _ASK,
    _ANSWER,
)
_GRANTS = Statement(
    select(*permissions.c["rule", "outcome", "decided_by", "decided_at"])
    .where(permissions.c.session == bindparam("session"), permissions.c.rule.is_not(None))
    .order_by(permissions.c.seq)
)


def turn_start(entry: Entry, state: State) -> Row:
    inserted = isinstance(entry, Event) and entry.kind == Fact.INSERTED
    key = entry.update.get("key") if isinstance(entry, Event) and inserted else None
    values = entry.message_id, entry.actor, key and dumps_text(key), entry.seq, entry.at
    return _START_TURN, _row(_START, *values, state.agent, turn=entry.turn)


def context(state: State) -> Row:
    sizes = (typed(state.usage, name, int) for name in ("used", "size"))
    return _SET_CONTEXT, _row(_CONTEXT, *sizes, turn=state.turns)


def spending(state: State) -> Row:
    spent, models = state.spent, usage.by_model(state.spent)
    chief = max(models, key=lambda name: models[name].get("total", 0), default=spent.get("model"))
    values = (
        *map(usage.summed(models.values()).get, usage.COUNTS),
        *(chief or None, dumps_text(models) if len(models) > 1 else None),
        *(spent.get("cost"), spent.get("currency")),
        state.meter.get("sum") if "cost" in state.meter else None,
    )
    return _SET_SPENT, _row(_SPENT, *values, turn=state.turns)


def turn_end(state: State, idle: Json, chain: bytes, alive_at: int | None) -> Row:
    """An interrupted turn ended when its host was last `alive_at`, not when that was noticed."""
    values = (
        *(state.head, alive_at or state.at, typed(idle, "stopReason", str)),
        *(typed(idle.get("error"), "message", str), chain, state.agent, state.interrupted),
    )
    return _END_TURN, _row(_END, *values, turn=state.turns)


def first_cost(state: State) -> Row:
    """An agent's first running total covers its earlier turns, which then need no estimate."""
    return _COVER, {"turn": state.turns, "agent": state.agent}


def rewind(state: State) -> Row:
    return _REWIND, _row(("first", "own"), *state.rewinds[-1])


def request(event: Event) -> Row:
    params = event.update["params"]
    title, call = typed(params, "title", str), asks.call_asked_about(params)
    values = event.update["askId"], event.seq, event.turn, title, call and call[2], event.at
    return _ASK, _row(_ASKED, *values)


def answer(event: Event, params: Json, rule: str | None) -> Row:
    result = event.update["result"]
    option = typed(asks.chosen_option(params, result), "optionId", str)
    values = asks.outcome_of(params, result), option, event.actor, event.at, rule
    return _ANSWER, _row(_ANSWERED, *values, ask_id=event.update["askId"])


def grants(conn: Connection, session: int) -> dict[str, Json]:
    return {
        rule: {"by": by, "at": at} if outcome == "allow_always" else {}
        for rule, outcome, by, at in _GRANTS.run(conn, session=session)
    }


def _row(names: tuple[str, ...], *values: object, **identity: object) -> Json:
    return dict(zip(names, values, strict=True)) | identity
