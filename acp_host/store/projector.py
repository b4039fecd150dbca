"""Keeps the projections in step with the log, in the transaction that extends it."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Final

from sqlalchemy import Connection

from acp_host.codec import Json, dumps_text, storable
from acp_host.conversation import asks
from acp_host.conversation.events import FINAL_STATUSES, MESSAGE_TYPES, Entry, Event, Fact, unwrap
from acp_host.conversation.fold import Entity, Key, is_chunk, key_of
from acp_host.conversation.state import State
from acp_host.store import history, indexing, tables
from acp_host.store.database import Database
from acp_host.store.history import Source
from acp_host.store.statement import BulkInsert, Statement, inserting, updating
from acp_host.store.terms import searchable

_CACHED: Final = 32
_WITH_CONTENT: Final = {*MESSAGE_TYPES, "tool_call"}
_PROGRESS: Final = {"sessionUpdate", "toolCallId", "title", "status", "kind", "locations", "_meta"}

SUMMARY_COLUMNS: Final = (
    *("busy", "owner", "cwd", "directories", "title", "backend", "forked_from"),
    *("turns", "created_at", "updated_at", "archived_at", "deleted_at", "adopted"),
)
_TURN_START: Final = ("message_id", "actor", "idempotency_key", "first_seq", "started_at")
_TURN_USAGE: Final = ("context_used", "context_size", "total_cost", "currency")
_TURN_END: Final = (
    *("last_seq", "ended_at", "stop_reason", "error", "input_tokens", "output_tokens", "chain"),
)

_SUMMARIZE = updating(tables.sessions, *SUMMARY_COLUMNS)
_ADD_STATE = inserting(tables.states)
_SET_STATE = updating(tables.states, "body")
_ADD_ENTITY = BulkInsert(tables.entities)
_SET_ENTITY = updating(
    tables.entities,
    *("last_seq", "updated_at", "open", "status", "body", "text", "source", "source_bytes"),
)
_START_TURN = inserting(tables.turns, "session", "turn", *_TURN_START)
_METER_TURN = updating(tables.turns, *_TURN_USAGE)
_END_TURN = updating(tables.turns, *_TURN_END)
_ASK = inserting(
    tables.permissions, "session", "ask_id", "seq", "turn", "title", "tool_call_id", "asked_at"
)
_ANSWER = updating(tables.permissions, "outcome", "option_id", "decided_by", "decided_at")
_ORDER: Final = (
    *(_SUMMARIZE, _ADD_STATE, _SET_STATE, _ADD_ENTITY, _SET_ENTITY),
    *(_START_TURN, _METER_TURN, _END_TURN, _ASK, _ANSWER),
)


class Changes:
    """The projection rows of one transaction, gathered so that each statement runs once."""

    def __init__(self) -> None:
        self.rows: defaultdict[Statement, list[Json]] = defaultdict(list)
        self.texts: list[indexing.Text] = []

    def write(self, database: Database, conn: Connection) -> None:
        for statement in _ORDER:
            if statement in self.rows:
                statement.run_many(conn, self.rows[statement])
        indexing.index_or_defer(database, conn, self.texts)


@dataclass(slots=True)
class _Slot:
    entity: Entity
    indexed: str | None  # the searchable text of its stored row; None if there is no row yet
    settled_before: bool = False
    source: Source | None = None  # its latest large update
    # While it is open: as its row has it, without the chunks. None if they began it.
    before_chunks: Entity | None = None


class Projector:
    """Projects one session. Chunks are not written one by one, but when their entity settles."""

    def __init__(self, state: State, chain: bytes, log: Connection | None = None) -> None:
        """`log` has the events, if the projections are written somewhere else."""
        self.state = state
        self._log = log
        self.minted: Container[str] = ()  # IDs that the next entries are the first to use
        self._chain = chain
        self._saved_state = "" if state.head else None
        self._slots: dict[Key, _Slot] = {}
        self._resumed = not state.head
        self._open: dict[Key, _Slot] = {}
        self._due: dict[Key, _Slot] = {}

    def project(
        self,
        conn: Connection,
        session: int,
        entries: Sequence[Entry],
        chains: Sequence[bytes],
        changes: Changes,
    ) -> None:
        """`chains` has the chain's value after each entry."""
        if not self._resumed:
            self._resume(conn, session)
        only_chunks = True
        for entry, chain in zip(entries, chains, strict=True):
            starts_turn = entry.turn is not None and entry.turn > self.state.turns
            chunk = is_chunk(entry)
            if starts_turn:
                self._start_turn(session, entry, changes)
            if key := key_of(entry):
                self._fold(conn, session, key, entry, chunk)
            elif isinstance(entry, Event):
                self._record_permission(session, entry, changes)
            was_in_turn = self.state.in_turn or starts_turn
            self.state.apply(entry)
            self._chain = chain
            if was_in_turn and isinstance(entry, Event):
                if not self.state.in_turn:
                    self._end_turn(session, entry.update, changes)
                elif entry.kind == "usage_update":
                    self._meter_turn(session, changes)
            only_chunks &= chunk and not starts_turn
        if self._due:
            self._write_entities(session, changes)
        if not only_chunks:
            self._write_state(session, changes)

    @property
    def has_open(self) -> bool:
        return bool(self._open)

    def settle(self, conn: Connection, session: int, changes: Changes) -> None:
        """Write out every open entity, for a log that may get no more events."""
        if not self._resumed:
            self._resume(conn, session)
        self._settle_all()
        self._write_entities(session, changes)

    def _resume(self, conn: Connection, session: int) -> None:
        for row in history.open_rows(conn, session):
            slot = self._stored(conn, row)
            slot.before_chunks = slot.entity.copy()
            self._open[slot.entity.key] = slot
        self._slots.update(self._open)
        history.catch_up(conn, session, [s.entity for s in self._slots.values()], self.state.head)
        self._resumed = True

    def _fold(self, conn: Connection, session: int, key: Key, entry: Entry, chunk: bool) -> None:
        slot = self._slots.get(key) or self._load(conn, session, key, entry)
        if not chunk and isinstance(entry, Event):
            self._take_update(key, slot, entry)
        elif key not in self._open:
            self._open[key] = self._due[key] = slot
            if slot.settled_before:
                slot.before_chunks = slot.entity.copy()
        slot.entity.apply(entry)

    def _take_update(self, key: Key, slot: _Slot, event: Event) -> None:
        update = unwrap(event.update)[1]
        is_progress = key[1] == "tool_call" and update.keys() <= _PROGRESS
        if slot.before_chunks and is_progress and update.get("status") not in FINAL_STATUSES:
            # Settling would write all of its output again at each new title.
            slot.before_chunks.absorb(update)
            slot.before_chunks.updated_at = event.at
            self._due[key] = slot
            return
        self._settle(key, slot)
        if len(event.raw) >= history.LARGE and not key[0] and key[1] in _WITH_CONTENT:
            slot.source = Source(event.seq, len(event.raw), update)

    def _stored(self, conn: Connection, row: Any) -> _Slot:
        (source,) = history.sources(self._log or conn, [row])
        entity = history.with_source(row, source)
        return _Slot(entity, searchable(entity), source=source)

    def _load(self, conn: Connection, session: int, key: Key, entry: Entry) -> _Slot:
        if key[2] not in self.minted and (row := history.stored_row(conn, session, key)):
            slot = self._stored(conn, row)
            slot.settled_before = True
        else:
            slot = _Slot(Entity.begun_by(key, entry), None)
        # Something new usually means that what came before is complete. An entity that proves
        # otherwise then stays open, or interleaving would rewrite it again and again.
        for age, (other_key, other) in enumerate([*reversed(self._open.items())]):
            if not other.settled_before or age >= _CACHED:
                self._settle(other_key, other)
        self._slots[key] = slot
        return slot

    def _settle(self, key: Key, slot: _Slot) -> None:
        slot.settled_before, slot.before_chunks = True, None
        self._open.pop(key, None)
        self._due[key] = slot

    def _settle_all(self) -> None:
        for key, slot in [*self._open.items()]:
            self._settle(key, slot)

    def _write_entities(self, session: int, changes: Changes) -> None:
        for key, slot in self._due.items():
            is_open = key in self._open
            entity = (slot.before_chunks or slot.entity.unborn()) if is_open else slot.entity
            row = history.entity_row(session, entity, is_open, slot.source)
            if not is_open and (entity.type in MESSAGE_TYPES or row["status"] in FINAL_STATUSES):
                del self._slots[key]
            changes.rows[_ADD_ENTITY if slot.indexed is None else _SET_ENTITY].append(row)
            if (text := searchable(entity)) != (slot.indexed or ""):
                changes.texts.append((row["key"], self.state.head, text, bool(slot.indexed)))
            slot.indexed = text
        self._due = {}
        kept = _CACHED if self.state.in_turn else 0
        for key in [*reversed(self._slots)][kept:]:
            if key not in self._open:
                del self._slots[key]

    def _write_state(self, session: int, changes: Changes) -> None:
        changes.rows[_SUMMARIZE].append(summary(self.state) | {"key": session})
        body = state_body(self.state)
        if body != self._saved_state:
            statement = _ADD_STATE if self._saved_state is None else _SET_STATE
            changes.rows[statement].append({"session": session, "body": body})
            self._saved_state = body

    def _start_turn(self, session: int, entry: Entry, changes: Changes) -> None:
        if self.state.in_turn:
            self._end_turn(session, {}, changes)
        inserted = isinstance(entry, Event) and entry.kind == Fact.INSERTED
        key = entry.update.get("key") if isinstance(entry, Event) and inserted else None
        values = (entry.message_id, entry.actor, key and dumps_text(key), entry.seq, entry.at)
        row = {"session": session, "turn": entry.turn}
        changes.rows[_START_TURN].append(row | dict(zip(_TURN_START, values, strict=True)))

    def _meter_turn(self, session: int, changes: Changes) -> None:
        usage, cost = self.state.usage, self.state.usage.get("cost")
        amount = _member(cost, "amount", float) or _member(cost, "amount", int)
        used, size = _member(usage, "used", int), _member(usage, "size", int)
        values = (used, size, amount, _member(cost, "currency", str))
        row = {"session": session, "turn": self.state.turns}
        changes.rows[_METER_TURN].append(row | dict(zip(_TURN_USAGE, values, strict=True)))

    def _end_turn(self, session: int, idle: Json, changes: Changes) -> None:
        values = (
            *(self.state.head, self.state.at, _member(idle, "stopReason", str)),
            _member(idle.get("error"), "message", str),
            *(_member(idle.get("usage"), name, int) for name in ("inputTokens", "outputTokens")),
            self._chain,
        )
        row = {"session": session, "turn": self.state.turns}
        changes.rows[_END_TURN].append(row | dict(zip(_TURN_END, values, strict=True)))
        self._settle_all()

    def _record_permission(self, session: int, event: Event, changes: Changes) -> None:
        fact = event.update
        if event.kind == Fact.ASKED and fact["method"] == asks.PERMISSION:
            params = fact["params"]
            subject = asks.subject_tool_call(params) or params.get("subject")
            row = {"seq": event.seq, "turn": event.turn, "asked_at": event.at}
            asked = {"title": _member(params, "title", str), "ask_id": fact["askId"]}
            about = {"session": session, "tool_call_id": _member(subject, "toolCallId", str)}
            changes.rows[_ASK].append(row | asked | about)
        elif event.kind == Fact.ANSWERED and (ask := self.state.asked.get(fact["askId"])):
            option = asks.chosen_option(ask["params"], fact["result"])
            changes.rows[_ANSWER].append(
                {
                    "session": session,
                    "ask_id": fact["askId"],
                    "outcome": _member(option, "kind", str) or "cancelled",
                    "option_id": _member(option, "optionId", str),
                    "decided_by": event.actor,
                    "decided_at": event.at,
                }
            )


def summary(state: State) -> Json:
    """The projected columns of `sessions`."""
    directories = state.settings.get("additionalDirectories")
    values = (
        *(state.busy, state.owner, state.cwd, dumps_text(directories) if directories else None),
        *(state.title and storable(state.title), state.settings.get("backend"), state.forked_from),
        *(state.turns, state.created_at, state.updated_at, state.archived_at, state.deleted_at),
        bool(state.settings.get("adopted")),
    )
    return dict(zip(SUMMARY_COLUMNS, values, strict=True))


def state_body(state: State) -> str:
    """The state, without the parts that change at every event and are kept elsewhere."""
    return dumps_text(state.as_json() | {"head": 0, "at": 0, "updated_at": 0})


def _member(holder: Any, name: str, expected: type) -> Any:
    """A field that fits a column of that type, or None: updates are not schema-checked."""
    value = holder.get(name) if isinstance(holder, dict) else None
    if type(value) is not expected or (type(value) is int and abs(value) >= 2**63):
        return None
    return storable(value) if isinstance(value, str) else value
