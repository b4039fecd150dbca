"""Keeps the projections in step with the log, in the transaction that extends it."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from sqlalchemy import Connection

from acp_host.codec import Json, dumps_text, storable
from acp_host.conversation import asks, audit
from acp_host.conversation.events import (
    FINAL_STATUSES,
    MESSAGE_TYPES,
    Entry,
    Event,
    Fact,
    typed,
    unwrap,
)
from acp_host.conversation.fold import Entity, Key, is_chunk, key_of
from acp_host.conversation.state import State
from acp_host.store import history, indexing, tables, turn_rows
from acp_host.store.database import Database
from acp_host.store.history import Source
from acp_host.store.statement import BulkInsert, Statement, inserting, updating
from acp_host.store.terms import question_words, searchable

_CACHED: Final = 32
_WITH_CONTENT: Final = {*MESSAGE_TYPES, "tool_call"}
_PROGRESS: Final = {"sessionUpdate", "toolCallId", "title", "status", "kind", "locations", "_meta"}

SUMMARY_COLUMNS: Final = (
    *("busy", "owner", "cwd", "directories", "title", "backend", "forked_from"),
    *("turns", "created_at", "updated_at", "archived_at", "deleted_at", "adopted"),
    *("activity", "inherited"),
)

_SUMMARIZE = updating(tables.sessions, *SUMMARY_COLUMNS)
_ADD_STATE = inserting(tables.states)
_SET_STATE = updating(tables.states, "body")
_ADD_ENTITY = BulkInsert(tables.entities)
_SET_ENTITY = updating(
    tables.entities,
    *("last_seq", "updated_at", "open", "status", "body", "text", "source", "source_bytes"),
    "audit",
)
_ORDER: Final = (
    _SUMMARIZE,
    _ADD_STATE,
    _SET_STATE,
    _ADD_ENTITY,
    _SET_ENTITY,
    *turn_rows.STATEMENTS,
)


class Changes:
    """The projection rows of one transaction, gathered so that each statement runs once."""

    def __init__(self) -> None:
        self.rows: defaultdict[Statement, list[Json]] = defaultdict(list)
        self.texts: list[indexing.Text] = []

    def add(self, session: int, row: turn_rows.Row) -> None:
        self.rows[row[0]].append(row[1] | {"session": session})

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
        self._auditor = audit.Auditor()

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
            state, spent, meter = self.state, self.state.spent, self.state.meter
            was_in_turn = state.in_turn or starts_turn
            if starts_turn:
                self._start_turn(session, entry, changes)
            if not chunk and isinstance(entry, Event):
                self._apply(conn, session, entry, changes)
            else:
                self._fold(conn, session, entry, chunk)
                state.apply(entry)
            self._chain = chain
            if isinstance(entry, Event):
                if state.spent is not spent and state.spent and state.turns:
                    changes.add(session, turn_rows.spending(state))
                if "cost" in state.meter and "currency" not in meter:
                    changes.add(session, turn_rows.first_cost(state))
                if entry.turn and entry.kind == "usage_update":
                    changes.add(session, turn_rows.context(state))
                elif was_in_turn and not state.in_turn:
                    self._end_turn(session, entry.update, changes)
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
        calls = (key for key in history.running(conn, session) if key[1] == "tool_call")
        self._auditor.running = dict.fromkeys(calls)
        self._auditor.grants = turn_rows.grants(conn, session)
        self._resumed = True

    def _apply(self, conn: Connection, session: int, event: Event, changes: Changes) -> None:
        """Take in an event that is no chunk."""
        auditor, state = self._auditor, self.state
        self._audit(conn, session, event, auditor.before(event, state))
        if event.kind in (Fact.ASKED, Fact.ANSWERED):
            self._record_question(conn, session, event, changes)
        elif event.kind == "state_update":
            if message := typed(event.update.get("error"), "message", str):
                self._make_searchable(event, "error", str(event.seq), message)
        elif (entity := self._fold(conn, session, event, False)) and entity.type == "tool_call":
            auditor.updated(entity, event, state)
        state.apply(event)
        if event.kind == Fact.REWOUND:
            changes.add(session, turn_rows.rewind(state))
        self._audit(conn, session, event, auditor.after(state))

    def _audit(
        self, conn: Connection, session: int, event: Event, changes: Iterable[audit.Change]
    ) -> None:
        for key, change in changes:
            if slot := self._known(conn, session, key):
                slot.entity.audit = audit.changed(slot.entity.audit, event.seq, change)
                if slot.before_chunks:  # settling would write all of its output again
                    self._due[key] = slot
                else:
                    self._settle(key, slot)

    def _known(self, conn: Connection, session: int, key: Key) -> _Slot | None:
        if key not in self._slots and (row := history.stored_row(conn, session, key)):
            self._slots[key] = self._stored(conn, row)
        return self._slots.get(key)

    def _make_searchable(self, event: Event, row_type: str, row_id: str, words: str) -> None:
        entity = Entity.begun_by(("", row_type, row_id), event)
        entity.fields = {"words": words}
        # Not by its ID, which a forged export could repeat.
        self._due["", row_type, str(event.seq)] = _Slot(entity, None)

    def _fold(self, conn: Connection, session: int, entry: Entry, chunk: bool) -> Entity | None:
        if (key := key_of(entry)) is None:
            return None
        slot = self._slots.get(key) or self._load(conn, session, key, entry)
        if not chunk and isinstance(entry, Event):
            self._take_update(key, slot, entry)
        elif key not in self._open:
            self._open[key] = self._due[key] = slot
            if key[1] == "tool_call" and not slot.entity.fields:  # it begins with a chunk
                self._auditor.running[key] = None
            if slot.settled_before:
                slot.before_chunks = slot.entity.copy()
        slot.entity.apply(entry)
        return slot.entity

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
            entity.audit = slot.entity.audit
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
        changes.add(session, turn_rows.turn_start(entry, self.state))

    def _end_turn(self, session: int, idle: Json, changes: Changes) -> None:
        alive_at = self._auditor.alive_at if idle else None
        changes.add(session, turn_rows.turn_end(self.state, idle, self._chain, alive_at))
        self._settle_all()

    def _record_question(
        self, conn: Connection, session: int, event: Event, changes: Changes
    ) -> None:
        fact = event.update
        if event.kind == Fact.ASKED:
            self._make_searchable(event, "question", fact["askId"], question_words(fact["params"]))
            if fact["method"] == asks.PERMISSION:
                changes.add(session, turn_rows.request(event))
        elif ask := self.state.asked.get(fact["askId"]):
            params, rule = ask["params"], None
            outcome = asks.outcome_of(params, fact["result"])
            key = asks.call_asked_about(params) if outcome.endswith("_always") else None
            if slot := key and self._known(conn, session, key):
                rule, given = audit.rule_of(slot.entity), {"by": event.actor, "at": event.at}
                self._auditor.grants[rule] = given if outcome == "allow_always" else {}
            changes.add(session, turn_rows.answer(event, params, rule))


def summary(state: State) -> Json:
    """The projected columns of `sessions`."""
    directories = state.settings.get("additionalDirectories")
    values = (
        *(state.busy, state.owner, state.cwd, dumps_text(directories) if directories else None),
        *(state.title and storable(state.title), state.settings.get("backend"), state.forked_from),
        *(state.turns, state.created_at, state.updated_at, state.archived_at, state.deleted_at),
        *(bool(state.settings.get("adopted")), state.activity, state.inherited),
    )
    return dict(zip(SUMMARY_COLUMNS, values, strict=True))


def state_body(state: State) -> str:
    """The state, without the parts that change at every event and are kept elsewhere."""
    return dumps_text(state.as_json() | {"head": 0, "at": 0, "updated_at": 0})
