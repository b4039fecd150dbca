"""Reading an export into a database: each session whole or not at all, in flat memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, reduce
from itertools import chain, islice
from operator import attrgetter
from typing import Any, Final, Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import Row, select, update

from acp_host.codec import Json
from acp_host.conversation import facts
from acp_host.conversation.events import (
    FACT_PREFIX,
    GENESIS,
    Entry,
    Event,
    Fact,
    Run,
    chunk_text,
    extend_chain,
)
from acp_host.conversation.fold import checked_id, key_of
from acp_host.conversation.state import State
from acp_host.protocol.errors import RpcError
from acp_host.protocol.requests import MAX_KEY_LENGTH, SystemPrompt
from acp_host.store.append import Tip, settle
from acp_host.store.copy import batches, write_entries
from acp_host.store.database import Database
from acp_host.store.errors import ConflictError, StoreError
from acp_host.store.journal import created
from acp_host.store.maintenance import records
from acp_host.store.maintenance.exporting import log_pages
from acp_host.store.maintenance.purge import record_purge
from acp_host.store.maintenance.records import FileError, Head, Lines
from acp_host.store.maintenance.stage import Stage
from acp_host.store.maintenance.sweep import sweep
from acp_host.store.maintenance.worker import Worker, session_row
from acp_host.store.sessions import load_tip
from acp_host.store.tables import purges, sessions

# A host that never lived, so that whoever opens the session closes any work as interrupted.
_NOBODY: Final = "0" * 24
_BATCHES_AT_ONCE: Final = 2
_RUN_BYTES: Final = 256 * 1024
_stamp = attrgetter("at", "turn", "message_id", "actor", "kind")

_ID_FIELDS: Final = ("promptId", "askId", "noteId", "sessionId", "owner", "forkedFrom", "backend")


class Outcome(NamedTuple):
    session_id: str
    result: Literal["imported", "extended", "unchanged", "refused"]
    reason: str = ""  # for a refusal


def import_lines(database: Database, lines: Lines) -> Iterator[Outcome]:
    """Import sessions one by one. Raises FileError at a fault; those before it stay."""
    worker = Worker(database)
    try:
        while True:
            with lines.blamed():
                if (record := lines.next()) is None:
                    break
                head = Head.read(record)
                if record["type"] == "purge":
                    _record_purge(worker, head, record)
                    continue
            yield _import_session(worker, _Source(lines, head))
    except StoreError, KeyboardInterrupt:
        with suppress(StoreError):  # what is left is invisible, and the next sweep takes it
            sweep(worker)
        raise
    sweep(worker)
    worker.finish_index()


class _Source:
    """One session's events in a file, each checked as it is read."""

    def __init__(self, lines: Lines, head: Head) -> None:
        self.head = head
        self.line = lines.number
        self.chain = GENESIS
        self._lines = lines
        self._state = State()

    def events(self, until: int) -> Iterator[Event]:
        with self._lines.blamed():
            while self._state.head < until:
                yield self._next()

    def skip(self, until: int) -> None:
        for _ in self.events(until):
            pass

    def _next(self) -> Event:
        head, seq, record = self.head, self._state.head + 1, self._lines.next()
        if record is None or record.get("type") in ("session", "purge"):
            raise ValueError(f"session {head.session_id} ends at event {seq - 1} of {head.events}")
        event = records.read_event(record)
        if event.seq != seq:
            raise ValueError(f"event {seq} was expected, not {event.seq}")
        self.chain = extend_chain(self.chain, event)
        if str(record.get("check")).lower() != records.check_of(self.chain):
            raise ValueError(
                f"event {seq} does not match its check: its text, or the order of its update's "
                "fields, was changed after the export"
            )
        if seq == head.events and self.chain != head.chain:
            raise ValueError(f"the events do not add up to the chain on line {self.line}")
        _check_meaning(event, self._state)
        self._state.apply(event)
        return event


def _check_meaning(event: Event, state: State) -> None:
    """Refuse what no host could have written. Anyone can compute a chain."""
    if event.seq == 1 and event.kind != Fact.CREATED:
        raise ValueError(f"a session must begin with {Fact.CREATED}")
    if event.kind in facts.FIELDS:
        _check_fact(event)
    if event.turn not in (None, state.turns) and (
        event.turn != state.turns + 1 or event.message_id is None
    ):
        raise ValueError(f"turn {event.turn} cannot begin here, after turn {state.turns}")
    key_of(event)


@cache
def _type_of(kind: str) -> TypeAdapter[Json]:
    return TypeAdapter(facts.FIELDS[kind])


def _check_fact(event: Event) -> None:
    """A host relies on its own facts without looking."""

    def refusal(name: object) -> ValueError:
        return ValueError(f'{event.kind} has no valid "{name}"')

    try:
        fact = _type_of(event.kind).validate_python(event.update, strict=True)
    except ValidationError as error:
        raise refusal(error.errors()[0]["loc"][0]) from None
    for name in _ID_FIELDS:
        records.optional_id(fact, name)
    if "cwd" in fact:
        created(fact["cwd"], None)
    if len(fact.get("key") or "") > MAX_KEY_LENGTH:
        raise refusal("key")
    if not 0 <= fact.get("activeAt", 0) <= event.at:
        raise refusal("activeAt")
    if fact.get("systemPrompt") is not None:
        try:
            SystemPrompt.read(fact["systemPrompt"], lenient=True)
        except RpcError:
            raise refusal("systemPrompt") from None
    if event.kind == Fact.CHILD:
        inner = checked_id(fact["update"].get("sessionUpdate"), "sessionUpdate")
        if inner.startswith(FACT_PREFIX):
            raise ValueError(f"a subagent cannot have a {inner} update")


def _in_runs(events: Iterable[Event]) -> Iterator[Entry]:
    """Gather plain text chunks, so that they are stored as compactly as a host stores them."""
    run: Run | None = None
    size = 0
    for event in events:
        alone = _as_run(event)
        size += len(event.raw)
        if run and alone and _stamp(run) == _stamp(alone) and size < _RUN_BYTES:
            run.texts += alone.texts
            run.last_seq += 1
            continue
        if run:
            yield run
        run, size = alone, len(event.raw)
        if alone is None:
            yield event
    if run:
        yield run


def _as_run(event: Event) -> Run | None:
    text = chunk_text(event.update)
    if text is None or event.message_id is None:
        return None
    run = Run(event.seq, event.at, event.turn, event.message_id, event.actor, event.kind, [text])
    return run if event.raw.startswith(run.opening) else None


def _import_session(worker: Worker, source: _Source) -> Outcome:
    session_id, total = source.head.session_id, source.head.events
    with worker.database.read() as conn:
        known = session_row(conn, session_id)
    try:
        if known is not None:
            source.skip(min(known.head, total))
            if source.chain != _chain_at(worker.database, known, total):
                raise ConflictError(f"Session {session_id} is here already, with other events")
            if known.head >= total:
                return Outcome(session_id, "unchanged")
        rest = batches(_in_runs(source.events(total)))
        first = list(islice(rest, _BATCHES_AT_ONCE + 1))
        if len(first) <= _BATCHES_AT_ONCE:
            _write_at_once(worker, source.head, known, chain.from_iterable(first))
        else:
            earlier = log_pages(worker.database, known.key, known.head) if known else ()
            _write_in_stages(worker, source.head, known, chain(earlier, first, rest))
    except ConflictError as conflict:
        source.skip(total)
        return Outcome(session_id, "refused", f"Line {source.line}: {conflict}")
    except FileError:
        raise
    except StoreError as error:
        raise StoreError(f"Line {source.line}: session {session_id}: {error}") from None
    return Outcome(session_id, "extended" if known else "imported")


def _chain_at(database: Database, known: Row[Any], seq: int) -> bytes:
    if seq >= known.head:
        return bytes(known.chain)
    return reduce(extend_chain, chain.from_iterable(log_pages(database, known.key, seq)), GENESIS)


def _write_at_once(
    worker: Worker, head: Head, known: Row[Any] | None, entries: Iterable[Entry]
) -> None:
    with worker.write() as conn:
        if known is not None:
            worker.fence(conn, known)
        tip = load_tip(conn, head.session_id) if known else Tip(head.session_id)
        write_entries(worker.database, conn, tip, entries)
        settle(worker.database, conn, tip)
        conn.execute(update(sessions).where(sessions.c.key == tip.key), _lease(tip))


def _write_in_stages(
    worker: Worker, head: Head, known: Row[Any] | None, whole: Iterable[list[Entry]]
) -> None:
    stage = Stage(worker, head.session_id)
    stage.write(chain.from_iterable(whole))
    if stage.tip.chain != head.chain:
        raise ConflictError(f"The log of session {head.session_id} here is damaged")
    with stage.step() as conn:
        stage.publish(conn, known, **_lease(stage.tip))


def _lease(tip: Tip) -> Json:
    return {"holder": _NOBODY if tip.state.busy else None, "imported": tip.state.head}


def _record_purge(worker: Worker, head: Head, record: Json) -> None:
    when = {"session_id": head.session_id, "purged_at": records.read_time(record, "at")}
    row = head._asdict() | when | {"actor": records.optional_id(record, "actor")}
    with worker.write() as conn:
        if conn.scalar(select(purges.c.id).filter_by(**when)) is None:
            record_purge(worker.database, conn, 0, row)
