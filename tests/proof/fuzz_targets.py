"""What the fuzzer calls. A target takes bytes, and raises only if it has found a fault."""

import asyncio
import contextlib
import io
import json
import uuid
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

from acp_host import Host, RpcError, testing
from acp_host.cli import show_formats
from acp_host.cli.reading import make_filter
from acp_host.cli.show import show
from acp_host.codec import dumps, dumps_text, loads
from acp_host.conversation.events import GENESIS, Event, extend_chain, to_datetime, wrap
from acp_host.conversation.fold import fold, is_id
from acp_host.conversation.state import State
from acp_host.host.api.caller import Caller
from acp_host.host.api.secrets import Redactor
from acp_host.host.policy import file
from acp_host.host.policy.rules import PermissionRequest, deciding
from acp_host.protocol import jsonrpc, requests, to_v1
from acp_host.protocol.capabilities import Client, negotiate
from acp_host.protocol.dialect import Dialect
from acp_host.protocol.dialect_v1 import V1Dialect
from acp_host.render import markdown
from acp_host.render.cards import card_of
from acp_host.store import delta, history
from acp_host.store.database import execute
from acp_host.store.errors import StoreError
from acp_host.store.feed import CursorError, FeedReader
from acp_host.store.journal import checked
from acp_host.store.log import LogReader
from acp_host.store.maintenance import records
from acp_host.store.maintenance.exporting import export_session
from acp_host.store.maintenance.importing import import_lines
from acp_host.store.maintenance.verify import verify
from acp_host.store.opening import open_database
from acp_host.store.queries.search import search
from acp_host.store.queries.transcript import HIDDEN_TYPES
from acp_host.store.sessions import list_page, load_tip
from acp_host.viewer import export, pages
from tests.proof.fuzz_inputs import FACTS, ODD, PARAMS, PATTERNS, UPDATES, Choices, policy_file
from tests.support.backends import scripted
from tests.support.updates import chunk
from tests.support.waiting import PATIENCE

VIEWS = ("sessions", "turns", "usage", "permissions", "events", "messages", "tool_calls", "files")
FEATURES = frozenset({"seq", "subagents", "plans", "compaction", "notices", "booleans", "form"})
CREATED = {"sessionUpdate": "_host/created", "cwd": "/w"}
TIMES = [
    "0001-01-01T00:00:00+23:00",
    "9999-12-31T23:59:59.999Z",
    "1970-01-01T00:00:00Z",
    "9900-01-01T00:00:00Z",
]
FRAGMENTS = [
    *(b'{"jsonrpc":"2.0","id":1,', b'"method":"m"}\n', b'"error":', b'"result":', b"}\n", b"\r\n"),
    *(b'{"code":', b'"\\ud800"', b"\xef\xbb\xbf", b"[", b"]", b"}", b"1e999", b"NaN", b",", b"1"),
]


class Targets:
    """`db` takes what is written, and `copy_db` the import of its export."""

    def __init__(self, db, copy_db):
        self._locations = db, copy_db

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._run = stack.enter_context(asyncio.Runner()).run
            self._host = self._run(Host(scripted, self._locations[0]).__aenter__())
            self._store = self._host.store
            stack.callback(lambda: self._run(self._host.__aexit__()))
            self._copy = stack.enter_context(open_database(self._locations[1]))
            self._stack = stack.pop_all()
        self._database = self._store.database
        self._show_defaults = show.make_context("show", []).params
        return self

    def __exit__(self, *_):
        self._stack.close()

    def framing(self, data):
        """However a stream is cut, it gives the same messages, and each can be answered."""
        stream = b"".join(FRAGMENTS[b % 16] if b > 159 else bytes([b]) for b in data[1:])
        outcomes = []
        for size in (len(stream) + 1, 1 + Choices(data).below(40)):
            decoder, messages = jsonrpc.LineDecoder(limit=200), []
            for start in range(0, len(stream), size):
                messages += decoder.feed(stream[start : start + size])
            outcomes.append(list(map(repr, messages := messages + decoder.finish())))
        assert outcomes[0] == outcomes[1]
        for message in messages:
            if error := getattr(message, "error", None):
                json.loads(jsonrpc.error_frame(message.id, error))

    def requests(self, data):
        """Params are read or refused, and what uses them relies on nothing unchecked."""
        try:
            params = loads(json.dumps(Choices(data).bent(PARAMS)))
        except ValueError:
            return  # refused as a frame
        with contextlib.suppress(RpcError):
            version = negotiate(params, 2)
            Client.read(version, *requests.introduction(params, version), params).as_params(1)
        for name in ("Prompt", "ListSessions", "SetConfigOption", "SetTitle", "ForkSession"):
            try:
                request = getattr(requests, name).read(params)
            except RpcError as error:
                jsonrpc.error_frame(1, error)
            else:
                servers = getattr(request, "mcp_servers", None) or []
                Redactor().add_servers(map(to_v1.mcp_server, servers))

    def dialects(self, data):
        """The part of `updates` that needs no database, and so runs far more often."""
        state, events = State(), []
        for seq, (child, update) in enumerate(_accepted(Choices(data)), 1):
            if update["sessionUpdate"].split("_")[0] in ("user", "agent"):
                update.setdefault("messageId", "minted")
            update = wrap(child, update)
            events.append(Event(seq, 0, None, None, None, update, dumps(update)))
            state.apply(events[-1])
        entities = fold(events)
        _send(events, entities, state)
        for entity in entities:
            if entity.type not in HIDDEN_TYPES:
                card_of(entity)

    def differences(self, data):
        """A difference gives back the very text that it was made from."""
        choices, base = Choices(data), None
        update = {"a": choices.text() * 20, "b": [choices.text() * 20]}
        for seq in range(8):
            name = choices.pick(["a", "b", "é\0"])
            old, cut = str(update.get(name, "")), choices.below(256)
            update = update | {name: old[:cut] + choices.text() + old[cut + choices.below(9) :]}
            if choices.below(4) == 3:
                update = dict(reversed(update.items()))
            version = delta.Version(seq, update)
            if base and (difference := version.difference_from(base)):
                assert delta.apply(dumps_text(base.update), difference) == dumps_text(update)
            base = version

    def cursors(self, data):
        """A cursor gives a page or a plain refusal."""
        cursor = "".join("0123456789."[b % 11] if b > 31 else "\0 -٣\n\"*'"[b % 8] for b in data)
        with self._database.read() as conn:
            for given in (cursor[:26], cursor[:12], data.decode(errors="replace")):
                try:
                    list_page(conn, cursor=given)
                except ValueError as error:
                    assert "cursor is not one" in str(error)

    def feed(self, data):
        """A cursor of the feed is refused, or leads to all the later events and no others."""
        choices, cursors = Choices(data), self._feed_cursors
        parts = choices.pick(cursors).split("-")
        for _ in range(choices.below(3)):
            numbers = [str(choices.below(12)), "9" * choices.below(24), "4294967296", "", "٣", "\0"]
            parts[choices.below(4)] = choices.pick(numbers)
        for cursor in ("-".join(parts), data.decode(errors="replace")):
            try:
                later = _cursors_after(self._database, cursor)
            except CursorError:
                assert cursor not in cursors
            else:
                plain = "-".join(str(int(part)) for part in cursor.split("-"))
                assert later == cursors[cursors.index(plain) + 1 :]

    @cached_property
    def _feed_cursors(self):
        async def write():
            sessions = [await self._store.create("/w") for _ in range(3)]
            for session in sessions * 2:
                await self._store.append(session, chunk("a"), chunk("b"))

        self._run(write())
        return _cursors_after(self._database, None)

    def policies(self, data):
        """A policy file is refused by line. Otherwise it decides, and allows no chained command."""
        choices, path = Choices(data), Path(self._locations[1]).with_name("policy.toml")
        path.write_bytes(policy_file(choices))
        try:
            rules = file.read(path).rules
        except file.PolicyError as error:
            assert str(error).startswith((f"{path}, line ", f"{path}: a value is nested")), error
            return
        words, cwd = [choices.pick(PATTERNS) for _ in range(3)], str(path.parent)
        for command in (None, " ".join(words), f"{words[0]}; {words[1]}"):
            subject = "T", choices.pick(["execute", "edit", None]), "Bash", command, (words[2],)
            rule = deciding(rules, PermissionRequest(*subject, None, "s", cwd, "ada", {}))
            assert not (rule and rule.action == "allow" and ";" in (command or ""))

    def updates(self, data):
        """Whatever `checked` accepts is committed, and everything that reads a log can read it."""
        choices = Choices(data)

        async def write():
            session = await self._store.create("/w")
            tip = await self._store.reading(lambda conn: load_tip(conn, session))
            journal = self._store.journal(tip)
            for child, update in _accepted(choices):
                journal.add(update, child=child)
                if choices.below(3) == 2:
                    await journal.flush()
            await journal.flush()
            return session

        self._read_everywhere(self._run(write()))

    def imports(self, data):
        """The same for a forged export with a correct chain, unless it is refused by line."""
        choices, session = Choices(data), uuid.uuid4().hex
        chain, turn, lines = GENESIS, 0, []
        for seq, update in enumerate([CREATED, *choices.several(UPDATES + FACTS * 3, most=6)], 1):
            update = wrap("a" * (seq > 1 and choices.below(8) == 7), update)
            turn += seq > 1 and choices.below(6) == 5
            time = choices.pick(TIMES) if choices.below(64) == 63 else "2026-01-31T09:30:00Z"
            at = (datetime.fromisoformat(time) - to_datetime(0)) // timedelta(milliseconds=1)
            message = choices.pick([*"aaabbbb", None])
            number = turn if turn and choices.below(8) < 7 else None
            try:
                raw = dumps(loads(json.dumps(update)))
            except TypeError, ValueError:
                return  # too deep to be written at all
            chain = extend_chain(chain, Event(seq, at, number, message, None, CREATED, raw))
            line = {"seq": seq, "at": time, "turn": number, "messageId": message}
            line |= {"check": records.check_of(chain), "update": update}
            lines.append(json.dumps(choices.bent(line) if choices.below(64) == 63 else line))
        text = records.Head(session, len(lines), chain).line().decode() + "\n".join(lines)
        try:
            _import(self._database, text)
        except records.FileError as error:
            assert str(error).startswith("Line ")
        except StoreError as error:
            assert "unique" in str(error).lower(), error  # an ID or key that is used twice
        else:
            self._read_everywhere(session)

    def _read_everywhere(self, session):
        database = self._database
        with database.read() as conn:
            tip = load_tip(conn, session)
            entries = list(LogReader(tip.key).entries(conn))
            entities = list(history.transcript(conn, tip.key, tip.state.head))
            assert [e.update for e in entities] == [e.update for e in fold(entries)]
            _send(entries, entities, tip.state)
            home = "public." * (database.engine.name == "postgresql")
            for view in VIEWS:
                query = f"SELECT * FROM {home}acp_{view} WHERE session_id = '{session}'"
                execute(conn, query).fetchall()
            search(database, conn, "hi", limit=2)
            "".join(
                [*markdown.render(database, conn, session), *export.render(database, conn, session)]
            ).encode()
            visit = pages.Visit(database, conn, Caller("ada", role="admin"), {"id": session})
            pages.session(visit).encode()
            list_page(conn, limit=1)
            self._show(database, conn, session)
        problems = [problem for v in verify(database, [session]) for problem in v.problems]
        assert not problems, (problems, entries)
        if (tip.state.cwd, tip.state.deleted_at, tip.state.archived_at) == ("/w", None, None):
            self._run(asyncio.wait_for(self._take_a_turn(session), PATIENCE))
        _import(self._copy, b"".join(export_session(database, session)).decode())

    async def _take_a_turn(self, session):
        async with testing.connect(self._host, cwd="/w") as client:
            await client.resume(session)
            answer = await client.prompt("next")
            assert answer.stop_reason == "end_turn", answer.error

    def _show(self, database, conn, session):
        own = ("prefix", "db", "as_json", "follow", "raw", "at")
        wanted = make_filter(**{k: v for k, v in self._show_defaults.items() if k not in own})
        subject = show_formats.Subject.find(database, conn, session, wanted, None)
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
            for form in (
                show_formats.Transcript,
                show_formats.JsonDocument,
                show_formats.EventLines,
            ):
                output = form(subject)
                output.print_history()
                output.finish()


def _cursors_after(database, cursor):
    return [item.cursor for page in iter(FeedReader(database, cursor).page, []) for item in page]


def _accepted(choices):
    options = []
    for update in choices.several(UPDATES):
        child = choices.pick(ODD) if choices.below(4) == 3 else ""
        try:
            update = checked(update, options)
        except ValueError:
            continue
        if update["sessionUpdate"] == "config_option_update":
            options = [o for o in update["configOptions"] if is_id(o.get("configId"))]
        yield child if is_id(child) else "", update


def _send(entries, entities, state):
    """Write a session in both dialects, live and as a replay."""
    for kind in (Dialect, V1Dialect):
        for features in (frozenset(), FEATURES):
            dialect = kind("s", Client(features=features))
            frames = [dialect.live(entry, {}) for entry in entries]
            dialect.restart()
            frames += [*map(dialect.replay, entities), dialect.current(state)]
            frames += [jsonrpc.result_frame(1, dialect.setup(state)), dialect.after_setup(state)]
            for ask_id, ask in state.asked.items():
                frames.append(jsonrpc.request_frame(1, ask["method"], dialect.ask(ask_id, ask)))
            for frame in b"".join(frames).splitlines():
                loads(frame)


def _import(database, text):
    outcomes = import_lines(database, records.Lines(io.StringIO(text)))
    assert [outcome.result for outcome in outcomes] == ["imported"]
