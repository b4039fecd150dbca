"""Logs for tests: written with chosen times or through the store, read back, and tampered with."""

import asyncio
import io
import random
from base64 import b64encode
from itertools import count
from pathlib import Path

from acp_host import Store
from acp_host.codec import dumps
from acp_host.conversation.asks import PERMISSION
from acp_host.conversation.events import Event, Fact
from acp_host.protocol.from_v1 import upgrade
from acp_host.store.append import Tip
from acp_host.store.copy import write_entries
from acp_host.store.maintenance.exporting import export_all
from acp_host.store.maintenance.importing import import_lines
from acp_host.store.maintenance.records import Lines
from acp_host.store.maintenance.verify import verify
from acp_host.store.maintenance.worker import all_session_ids
from acp_host.store.opening import open_database
from acp_host.store.queries.search import search
from tests.support.client import text_block
from tests.support.databases import is_postgres, sql
from tests.support.updates import chunk, tool, turn, update

AWKWARD = [
    "a",
    "word ",
    "\n",
    '"',
    "\\",
    "\\u0000",
    "\0",
    "\x1b[2J",
    "\x9b",
    "\u2028",
    "é",
    "日本",
    "🙂",
]


START = 1_790_000_000_000  # 2026-09-21 14:13:20 UTC
OPTIONS = [
    {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
    {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
]


def output(text):
    return [{"type": "content", "content": text_block(text)}]


def diff(path, old, new):
    return [{"type": "diff", "path": path, "oldText": old, "newText": new}]


class Log:
    def __init__(self, session_id, *, title=None, owner=None, cwd="/srv/shop", at=START):
        self.id, self.now, self.events = session_id, at, []
        self._turns, self._prompt_id, self._numbers = 0, None, count(1)
        self.add(Fact.CREATED, cwd=cwd, owner=owner)
        if title:
            self.add("session_info_update", title=title)

    def add(self, kind, /, actor=None, **fields):
        """Returns the event's sequence number."""
        update = upgrade({"sessionUpdate": kind, **fields}, [])
        turn = self._turns if self._prompt_id else None
        message_id = fields.get("messageId") or fields.get("promptId") or self._prompt_id
        place = len(self.events) + 1, self.now, turn, message_id
        self.events.append(Event(*place, actor, update, dumps(update)))
        return len(self.events)

    def wait(self, seconds):
        self.now += round(seconds * 1000)

    def new_id(self, prefix):
        return f"{prefix}_{self.id}_{next(self._numbers)}"

    def prompt(self, *blocks, actor=None):
        self._turns, self._prompt_id = self._turns + 1, self.new_id("msg")
        self.add(Fact.INSERTED, actor, promptId=self._prompt_id)
        content = [text_block(block) if isinstance(block, str) else block for block in blocks]
        return self.add("user_message", actor, messageId=self._prompt_id, content=content)

    def say(self, text, seconds=0, kind="agent_message_chunk", message_id=None):
        message_id = message_id or self.new_id("msg")
        seq = self.add(kind, messageId=message_id, content=text_block(text[:1]))
        self.wait(seconds)
        self.add(kind, messageId=message_id, content=text_block(text[1:]))
        return seq

    def think(self, text, seconds=0):
        return self.say(text, seconds, "agent_thought_chunk")

    def plan(self, **steps_by_status):
        entries = [
            {"content": step, "status": status, "priority": "medium"}
            for status, steps in steps_by_status.items()
            for step in steps
        ]
        return self.add("plan", entries=entries)

    def start_tool(self, title, kind="execute", **fields):
        call = self.new_id("call")
        self.add("tool_call", toolCallId=call, title=title, kind=kind, **fields)
        return call

    def finish_tool(self, call, seconds=0, status="completed", **fields):
        self.wait(seconds)
        self.add("tool_call_update", toolCallId=call, status=status, **fields)

    def ask(self, title, **params):
        ask, params = self.new_id("ask"), {"title": title, "options": OPTIONS, **params}
        self.add(Fact.ASKED, askId=ask, method=PERMISSION, params=params)
        return ask

    def answer(self, ask, choice, actor, seconds=0):
        self.wait(seconds)
        result = {"outcome": {"outcome": "selected", "optionId": choice}}
        return self.add(Fact.ANSWERED, actor, askId=ask, result=result)

    def end(self, reason="end_turn", *, tokens=None, cost=None, **fields):
        if tokens:
            fields["usage"] = {"inputTokens": tokens[0], "outputTokens": tokens[1]}
            total = {"amount": cost, "currency": "USD"}
            self.add("usage_update", used=sum(tokens), size=200_000, cost=total)
        self.add("state_update", state="idle", stopReason=reason, **fields)
        self._prompt_id = None

    def save(self, db):
        with open_database(db) as database, database.write() as conn:
            write_entries(database, conn, Tip(self.id), self.events)
        return self


def with_store(db, work):
    async def run():
        async with Store(db) as store:
            return await work(store)

    return asyncio.run(run())


def write(db, session, *commits, cwd="/srv/shop", owner=None, new=True):
    """Append each list of updates in a commit of its own."""

    async def work(store):
        if new:
            await store.create(cwd, session_id=session, owner=owner)
        for updates in commits:
            await store.append(session, *updates)

    with_store(db, work)
    return session


def events(db, session):
    return with_store(db, lambda store: store.read(session))


def transcript(db, session):
    found = with_store(db, lambda store: store.transcript(session))
    return [(e.key, e.seq, e.last_seq, e.turn, e.at, e.updated_at, e.update) for e in found]


def exported(db):
    with open_database(db) as database:
        return b"".join(export_all(database)).decode()


def imported(db, text):
    with open_database(db) as database:
        return [outcome.result for outcome in import_lines(database, Lines(io.StringIO(text)))]


def problems(db):
    with open_database(db) as database:
        verdicts = verify(database, all_session_ids(database))
        return [problem for verdict in verdicts for problem in verdict.problems]


def found(db, text, **filters):
    with open_database(db) as database, database.read() as conn:
        return search(database, conn, text, **filters)


def stored_bytes(sqlite_db):
    """All that is on disk, the WAL included. No connection may be open in this process."""
    files = Path(sqlite_db).parent.glob(Path(sqlite_db).name + "*")
    return b"".join(file.read_bytes() for file in files if file.is_file())


def unguard(db):
    """Remove what keeps events append-only, as someone who can write to the database could."""
    for trigger in ("events_are_never_updated", "events_go_only_with_their_session"):
        sql(db, f"DROP TRIGGER {trigger}" + " ON events" * is_postgres(db))


def random_commits(seed):
    """Turns with every form of row and awkward text. The last may be left running."""
    rng = random.Random(seed)
    output = {name: "".join(rng.choices(AWKWARD, k=400)) for name in ("t0", "t1")}

    def text():
        return "".join(rng.choices(AWKWARD, k=rng.randrange(4)))

    def grown(name):
        output[name] += text()
        return tool(name, title="Build", rawOutput={"log": output[name]})

    image = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
    makers = [
        lambda: [chunk(text()) for _ in range(rng.randrange(1, 9))],
        lambda: [chunk(text(), messageId=rng.choice(["m1", 'm"2'])) for _ in range(3)],
        lambda: [chunk(text(), kind="agent_thought_chunk")],
        lambda: [chunk(text(), _meta={"n": rng.random(), "big": 2**63, "none": None})],
        lambda: [update("agent_message_chunk", content=image)],
        lambda: [update("agent_message", messageId="m1", content=[text_block(text())])],
        lambda: [grown(rng.choice(["t0", "t1"])) for _ in range(4)],
        lambda: [tool(f"c{rng.randrange(4)}", status=rng.choice(["completed", "in_progress"]))],
        lambda: [tool("c0", title=rng.choice([None, text()]), rawInput=rng.choice([True, text()]))],
        lambda: [tool("c1", locations=rng.choice([7, ["x", {"path": 1}]]), content=["x"])],
        lambda: [
            update(
                "tool_call_content_chunk",
                toolCallId="c2",
                content={"type": "content", "content": text_block(text())},
            )
        ],
        lambda: [
            update(
                "terminal_output_chunk", terminalId="x", data=b64encode(rng.randbytes(5)).decode()
            )
        ],
        lambda: [update("usage_update", used=9, cost={"amount": rng.random(), "currency": "USD"})],
        lambda: [update("session_info_update", title=text())],
        lambda: [update("_vendor/unknown", value=[1.5e300, text()])],
    ]
    updates = []
    for _ in range(rng.randrange(1, 4)):
        updates += turn(text(), *(u for _ in range(20) for u in rng.choice(makers)()))
    if seed % 2:
        updates[-1:] = [chunk("still "), chunk("going\0"), chunk("on")]
    cuts = sorted(rng.sample(range(1, len(updates)), 6))
    return [updates[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
