"""Logs for the audit tests: written through the store, read back, and tampered with."""

import asyncio
import io
import random
from base64 import b64encode
from pathlib import Path

from acp_host import Store
from acp_host.store.maintenance.exporting import export_all
from acp_host.store.maintenance.importing import import_lines
from acp_host.store.maintenance.records import Lines
from acp_host.store.maintenance.verify import verify
from acp_host.store.maintenance.worker import all_session_ids
from acp_host.store.opening import open_database
from acp_host.store.queries.search import search
from tests.support.client import text_block
from tests.support.databases import is_postgres, sql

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


def update(kind, /, **fields):
    return {"sessionUpdate": kind, **fields}


def chunk(text, kind="agent_message_chunk", **fields):
    return update(kind, **fields, content=text_block(text))


def tool(id, **fields):
    return update("tool_call_update", toolCallId=id, **fields)


def turn(prompt, *updates):
    return [
        update("user_message", content=[text_block(prompt)]),
        update("state_update", state="running"),
        *updates,
        update("state_update", state="idle", stopReason="end_turn"),
    ]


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
        lambda: [chunk(text(), "agent_thought_chunk")],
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
