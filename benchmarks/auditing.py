"""Each audit view, command and page, on a usual database and on one ten times its size."""

import asyncio
import time
from contextlib import closing
from http.client import HTTPConnection
from itertools import chain

from acp_host import Store
from benchmarks import workload
from tests.support.databases import connect, sql

STEPS = 5  # of the mix, in each turn
TURNS = 200  # in the usual database: half in one long session, and the rest in short ones
VIEWS = ("sessions", "turns", "messages", "tool_calls", "permissions", "files", "usage", "events")


async def _populate(db, turns):
    async def converse(session_id, turns):
        await store.create("/project", session_id=session_id)
        for turn in range(turns):
            prompt = workload.text_update(f"Question {turn}", "user_message_chunk")
            idle = {"sessionUpdate": "state_update", "state": "idle", "stopReason": "end_turn"}
            await store.append(session_id, *chain([prompt], workload.mix(STEPS, turn), [idle]))

    async with Store(db) as store:
        short = (converse(f"short-{number}", 10) for number in range(turns // 20))
        await asyncio.gather(converse("long", turns // 2), *short)


def _view_seconds(db, view):
    with closing(connect(db)) as connection:
        start = time.perf_counter()
        connection.execute(f"SELECT * FROM acp_{view}").fetchall()
        return time.perf_counter() - start


def _page_seconds(server, path, expected):
    with closing(HTTPConnection(server.address)) as connection:
        start = time.perf_counter()
        connection.request("GET", path, headers=server.headers)
        assert expected in connection.getresponse().read()
        return time.perf_counter() - start


def _times(rig, db, empty_db, turns):
    asyncio.run(_populate(db, turns))
    calls = sql(db, "SELECT count(*) FROM acp_tool_calls WHERE status = 'completed'")
    assert calls == [(turns * STEPS,)]
    times = {f"all of `acp_{v}`": rig.median(lambda v=v: _view_seconds(db, v)) for v in VIEWS}
    pages = {
        "viewer: the list": ("/", b"id=long"),
        "viewer: the long session": ("/session?id=long", b"Question"),
        "viewer: usage": ("/usage", b"Total"),
        "viewer: a search": ("/?q=Question+3", b"Question"),
    }
    with rig.serve(db) as server:
        for work, page in pages.items():
            times[work] = rig.median(lambda page=page: _page_seconds(server, *page))
    export = str(rig.folder / "export.jsonl")
    commands = {
        "`list`": (db, ["list"], b"long"),
        "`show`": (db, ["show", "long"], b"Question"),
        "`search`": (db, ["search", "Question 3"], b"Question"),
        "`usage`": (db, ["usage", "--by", "project"], b"/project"),
        "`events`": (db, ["events"], b"Question"),
        "`export --format html`": (db, ["export", "long", "--format", "html"], b"Question"),
        "`export --all`": (db, ["export", "--all", "-o", export], b""),
        "`import`": (empty_db, ["import", export], b""),
        "`verify`": (empty_db, ["verify"], b""),
        "`purge`": (db, ["purge", "long", "--yes"], b""),
    }
    for work, (database, arguments, expected) in commands.items():
        times[work], output = rig.run(*arguments, "--db", database)
        assert expected in output
    assert sql(empty_db, "SELECT count(*) FROM acp_tool_calls") == calls
    assert sql(db, "SELECT session_id FROM acp_purges") == [("long",)]
    return times


def audit(rig):
    turns = max(20, rig.size(TURNS) // 20 * 20)
    results = {
        name: [_times(rig, make(), make(), size) for size in (turns, turns * 10)]
        for name, make in (("SQLite", rig.sqlite), ("PostgreSQL", rig.postgres))
    }
    events = turns * (STEPS * 20 + 2)
    for work in results["SQLite"][0]:
        pairs = {name: (usual[work], large[work]) for name, (usual, large) in results.items()}
        result = "; ".join(
            f"{n} {a * 1000:,.1f} and {b * 1000:,.1f} ms" for n, (a, b) in pairs.items()
        )
        rig.report(f"{work}, {events:,} and {events * 10:,} events", result)
