"""The forms in which `show` prints a session."""

import os
import stat
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Final, Self

import click

from acp_host.cli import describe
from acp_host.cli.listing import session_marks
from acp_host.cli.page import standard_page
from acp_host.cli.reading import record
from acp_host.cli.render import Renderer
from acp_host.cli.terminal import counted, progress, safe_json, safe_line, write_json_array
from acp_host.cli.times import local_time
from acp_host.codec import Json, dumps, loads
from acp_host.conversation.audit import status_of
from acp_host.conversation.events import (
    FACT_PREFIX,
    MESSAGE_TYPES,
    REPORTED_META,
    Entry,
    Event,
    Fact,
    Run,
    expand,
    known_time,
    member,
    rfc3339,
    text_block,
    unwrap,
)
from acp_host.conversation.fold import Entity
from acp_host.conversation.parts import changed_lines, tool_parts
from acp_host.conversation.state import State
from acp_host.render import usage
from acp_host.render.wording import duration, permission, verdict
from acp_host.store.activity import Standing, standing
from acp_host.store.database import Connection, Database
from acp_host.store.queries import transcript
from acp_host.store.queries.filters import Filter, find_entries, find_items, find_sessions
from acp_host.store.queries.lookup import resolve
from acp_host.store.queries.spending import spending_of
from acp_host.store.queries.transcript import Act, Ask, Item, TurnEnd, TurnInfo, TurnStart
from acp_host.store.queries.usage import of_session
from acp_host.store.sessions import SessionInfo, head_of, info_at, state_at

_FOLLOW_TIMEOUT: Final = 0.5
_VERDICT_STYLES: Final = {"allowed": "green", "rejected": "red"}


@dataclass(frozen=True, slots=True)
class Subject:
    """The session to show, as it stood at `info.head`."""

    conn: Connection
    key: int
    info: SessionInfo
    state: State
    latest: int  # its last sequence number now
    wanted: Filter
    died_at: int | None

    @classmethod
    def find(
        cls,
        database: Database,
        conn: Connection,
        prefix: str | None,
        wanted: Filter,
        at: int | None,
    ) -> Self:
        if prefix is not None:
            session_id = resolve(conn, prefix)
        elif newest := next(find_sessions(database, conn, wanted), None):
            session_id = newest.session_id
        else:
            raise click.ClickException("No session matches")
        tip = standing(database, conn, session_id)
        state = tip.state
        if not wanted.covers(state.cwd):
            raise click.ClickException(safe_line(f"That session is in {state.cwd}"))
        if at is not None:
            if at > state.head:
                raise click.ClickException(f"The session has only {counted(state.head, 'event')}")
            state = state_at(conn, tip.key, at)
        died_at = tip.died_at if at is None else None
        info = info_at(conn, tip.key, state, bool(died_at))
        return cls(conn, tip.key, info, state, tip.state.head, wanted, died_at)

    def items(self) -> Iterator[Item]:
        session = Standing(self.info.session_id, self.key, self.state, self.died_at)
        return self._tracked(find_items(self.conn, session, self.wanted))

    def history(self) -> Iterator[Entry]:
        return self._tracked(self.entries(0, self.info.head))

    def entries(self, after: int, until: int) -> Iterator[Entry]:
        return find_entries(self.conn, self.key, after, until, self.wanted)

    def head_now(self) -> int:
        """Raises an error if the session has been purged, so that none is shown cut short."""
        head = head_of(self.conn, self.key)
        if head is None:
            raise click.ClickException("The session has been purged")
        return head

    def _tracked[T: (Item, Entry)](self, things: Iterable[T]) -> Iterator[T]:
        if not _goes_to_a_file():  # a bar would get in the way of the text, or of a pager
            yield from things
        else:
            with progress("Reading", self.info.head) as advance:
                done = 0
                for thing in things:
                    advance(thing.seq - done)
                    done = thing.seq
                    yield thing
        self.head_now()


class Output(ABC):
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @abstractmethod
    def print_history(self) -> None: ...

    def print_entries(self, entries: Iterable[Entry]) -> None:
        """Print entries as events, a line each."""
        write = sys.stdout.buffer.write
        for event in expand(entries):
            fields = {
                "seq": event.seq,
                "at": rfc3339(event.at),
                "turn": event.turn,
                "kind": event.kind,
                "message_id": event.message_id,
                "actor": event.actor,
            }
            write(safe_json(b'%b,"update":%b}\n' % (dumps(fields)[:-1], event.raw)))

    def flush(self) -> None:
        sys.stdout.flush()

    def finish(self) -> None:
        self.flush()


class EventLines(Output):
    def print_history(self) -> None:
        self.print_entries(self.subject.history())


class JsonDocument(Output):
    def print_history(self) -> None:
        out = sys.stdout.buffer
        out.write(safe_json(dumps(record(self.subject.info))[:-1]) + b',"items":')
        inherited, items = self.subject.state.inherited, self.subject.items()
        write_json_array(_item_json(item) | {"inherited": item.seq <= inherited} for item in items)
        out.write(b"}\n")


class Transcript(Output):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._page = standard_page()
        self._renderer = Renderer(self._page)
        self._asked = dict(subject.state.asked)
        self._turn: int | None = None  # the last one introduced
        self._anything = False

    def print_history(self) -> None:
        info = self.subject.info
        self._page.line((info.title or "(untitled)", "bold"))
        events = counted(self.subject.latest, "event")
        if info.head < self.subject.latest:
            events = f"as it stood at {info.head:,} of {events}"
        facts = [info.cwd, counted(info.turns, "turn"), events, *session_marks(info)]
        self._page.line((info.session_id, "cyan"), (f" · {' · '.join(facts)}", "dim"))
        if info.agent:
            self._page.line((f"{info.agent} has it as {info.agent_session_id}", "dim"))
        if info.head == self.subject.latest:
            spent = of_session(self.subject.conn, self.subject.key)
            cost = [usage.cost_phrase(spent)] if spent.cost or spent.estimated_cost else []
            if totals := [*usage.token_phrases(spent), *cost]:
                self._page.line((" · ".join(totals), "dim"))
        for item in self.subject.items():
            self._item(item)

    def print_entries(self, entries: Iterable[Entry]) -> None:
        conn, key = self.subject.conn, self.subject.key
        for entry in entries:
            if entry.turn not in (None, self._turn):
                self._start(next(transcript.turn_infos(conn, key, entry.seq, entry.turn or 0)))
            if isinstance(entry, Run):
                chunk = {"sessionUpdate": entry.kind, "messageId": entry.message_id}
                self._renderer.update(chunk | {"content": text_block("".join(entry.texts))})
            elif entry.kind == Fact.ANSWERED:
                self._answered(entry)
            elif (inner := unwrap(entry.update))[1]["sessionUpdate"].startswith(
                (FACT_PREFIX, "state_update", "config_option_update")
            ):
                if entry.kind == Fact.ASKED:
                    self._asked[entry.update["askId"]] = entry.update
                for item in transcript.walk(conn, key, entry.seq, after=entry.seq - 1):
                    if not isinstance(item, TurnStart):
                        self._item(item)
            else:
                self._renderer.update(inner[1], inner[0])

    def flush(self) -> None:
        self._page.flush()

    def finish(self) -> None:
        if not self._anything and self.subject.wanted != Filter(self.subject.wanted.cwd):
            self._renderer.note("Nothing in this session matches.")
        self._page.end_line()
        self.flush()

    def _item(self, item: Item) -> None:
        self._anything = True
        if isinstance(item, Entity):
            audit = item.audit
            decided = [permission(audit), f"by {audit['by']}" if "by" in audit else ""]
            decided += [f"at {_time(audit['at'])}"] if "at" in audit else []
            decided += ["(reported as completed)"] * bool(
                member(item.update, "_meta", REPORTED_META)
            )
            self._renderer.entity(item, " ".join(filter(None, decided)))
        elif isinstance(item, TurnStart):
            self._start(item.info)
        elif isinstance(item, TurnEnd):
            self._end(item.info)
        elif isinstance(item, Act):
            by = f" by {item.actor}" if item.actor else ""
            self._renderer.note(f"! {item.label}{by} at {_time(item.at)}", "yellow")
            self._page.block(describe.content(item.prompt), "dim", "│ ")
        else:
            self._renderer.question(item.params)
            self._decision(item)

    def _answered(self, event: Event) -> None:
        if asked := self._asked.pop(event.update["askId"], None):
            ask = Ask(event.seq, event.turn, event.at, asked["method"], asked["params"], event)
            self._renderer.return_to(ask.params)
            self._decision(ask)

    def _decision(self, ask: Ask) -> None:
        status, words = verdict(ask.outcome)
        style = _VERDICT_STYLES.get(status, "yellow")
        if ask.answer is None:
            self._page.line(("│ ", "dim"), (words, style))
            return
        if ask.outcome == "accept":
            form = ask.answer.update["result"].get("content") or {}
            self._page.block(describe.plain(form), "", "│ ")
        by = f" by {ask.decided_by}" if ask.decided_by else ""
        chosen = f", choosing “{ask.option.get('name')}”" if ask.option else ""
        said = f"{words.removesuffix(' once')}{by} at {_time(ask.answer.at)}{chosen}"
        self._renderer.decision(ask.params, said, style)

    def _start(self, turn: TurnInfo) -> None:
        self._turn, self._anything = turn.turn, True
        copied = "copied by the fork" * turn.inherited
        facts = filter(
            None,
            [
                turn.actor,
                _time(turn.started_at),
                turn.message_id,
                copied,
                "rewound" if turn.rewound else "",
            ],
        )
        self._renderer.note(f"── Turn {turn.turn} · {' · '.join(facts)}", "cyan", joined=True)

    def _end(self, turn: TurnInfo) -> None:
        words, style = describe.stop(turn.stop_reason, turn.error, turn.interrupted)
        took = [duration(turn.ended_at - turn.started_at)] if turn.ended_at else []
        facts = [words, *took, *usage.usage_phrases(turn)]
        self._renderer.note(f"── {' · '.join(facts)} · event {turn.last_seq}", style)


def follow(database: Database, subject: Subject, output: Output) -> None:
    """Print what follows the history, as any process commits it."""
    seen, never = subject.info.head, threading.Event()
    while True:
        output.flush()
        if (head := subject.head_now()) > seen:
            output.print_entries(subject.entries(seen, head))
            seen = head
        else:
            database.changes(_FOLLOW_TIMEOUT, never)
            _check_reader()


def _item_json(item: Item) -> Json:
    if isinstance(item, Entity):
        place = {"seq": item.seq, "turn": item.turn, "at": rfc3339(item.at), "id": item.id}
        text = {"text": item.text} if item.type in MESSAGE_TYPES else {}
        child = {"subagent": item.subagent} if item.subagent else {}
        call = _call_json(item) if item.type == "tool_call" else {}
        return {"type": item.type, **place, **child, **text, **call, "update": item.update}
    if isinstance(item, Act):
        return {"type": "act", **record(item)}
    if isinstance(item, Ask):
        return {
            "type": "permission" if item.is_permission else "elicitation",
            "seq": item.seq,
            "turn": item.turn,
            "at": rfc3339(item.at),
            "title": item.title,
            "outcome": item.outcome,
            "decided_by": item.decided_by,
            "decided_at": item.answer and rfc3339(item.answer.at),
            "request": item.params,
            "result": item.answer and item.answer.update["result"],
        }
    turn = record(item.info) | {"adopted": item.info.adopted}
    turn["models"] = item.info.models and loads(item.info.models)
    if isinstance(item, TurnEnd):
        estimate = next(iter(spending_of(item.info).estimated_cost.values()), None)
        return {"type": "turn_end", "seq": item.seq, **turn, "estimated_cost": estimate}
    known = {name: turn[name] for name in ("turn", "message_id", "actor", "started_at", "adopted")}
    return {"type": "turn_start", "seq": item.seq, **known}


def _call_json(call: Entity) -> Json:
    audit, lines = call.audit, changed_lines(tool_parts(call.update))
    return {
        "status": status_of(call),
        "permission": audit.get("permission"),
        "decided_by": audit.get("by"),
        "decided_at": rfc3339(audit.get("at", 0)),
        "mode": audit.get("mode"),
        **(dict(zip(("lines_added", "lines_removed"), lines, strict=True)) if lines else {}),
    }


def _time(at: int) -> str:
    return local_time(known_time(at), "%Y-%m-%d %H:%M:%S")


def _goes_to_a_file() -> bool:
    return sys.stderr.isatty() and stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)


def _check_reader() -> None:
    """Notice a closed pipe even while the session is quiet."""
    if sys.platform != "win32":
        from select import poll

        watch = poll()
        watch.register(sys.stdout, 0)
        if watch.poll(0):
            raise BrokenPipeError
