"""The SQL views, and the manual's queries."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
from datetime import datetime

import pytest

from acp_host.conversation.events import Fact
from acp_host.store.sessions import load_tip
from tests.support.client import emit, text_block
from tests.support.databases import connect, is_postgres, postgres_program, sql
from tests.support.logs import (
    events,
    random_commits,
    with_store,
    write,
)
from tests.support.needs import ROOT, require
from tests.support.updates import chunk, tool, turn, update

MANUAL = (ROOT / "docs" / "auditing.md").read_text()
*QUERIES, GRANT = re.findall(r"```sql\n(.*?)```", MANUAL, re.DOTALL)
VIEWS = dict(re.findall(r"^\| `(acp_\w+)` \| `(.*)` \|$", MANUAL, re.MULTILINE))
CART = "/srv/shop/cart.py"
OPTIONS = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")]


def shell(db, query, *options):
    """The rows that plain `sqlite3` or `psql` prints."""
    if is_postgres(db):
        command = [postgres_program("psql"), "-XAtq", "-F\t", "-vON_ERROR_STOP=1", db, "-c"]
    else:
        program = require(shutil.which("sqlite3"), "the sqlite3 program is missing")
        command = [program, "-readonly", "-tabs", *options, db]
    printed = subprocess.run([*command, query], check=True, stdout=subprocess.PIPE, text=True)
    return [line.split("\t") for line in printed.stdout.splitlines()]


def call(id, **fields):
    return ("emit", tool(id, **fields))


def cost(amount):
    return emit("usage_update", used=5, size=9, cost={"amount": amount, "currency": "USD"})


def diff(operation, path, **more):
    return {"type": "diff", "changes": [{"operation": operation, "path": path, **more}]}


def test_the_manuals_queries_answer_their_questions(db, spawn):
    client = spawn(db)
    session = client.new_session()
    first = client.start_prompt(
        session,
        call("run", title="Test", kind="execute", rawInput={"command": "pytest -x"}),
        call("run", status="failed", rawOutput={"exit": 1}),
        call("look", title="Read", kind="read", status="completed", locations=[{"path": CART}]),
        call("fix", title="Edit", kind="edit", locations=[{"path": CART}]),
        ("permission", "Edit the cart?", OPTIONS, {"toolCallId": "fix"}),
        call("fix", status="completed", content=[diff("modify", CART)]),
        cost(0.25),
    )
    client.choose(client.asked(), "allow_once")
    assert first.stop_reason() == "end_turn"
    second = client.start_prompt(session, ("approve", "Push?"), cost(0.75), ("fail", "No", -32000))
    client.choose(client.asked(), "reject_once")
    assert second.stop_reason() == "error"
    client.request("session/fork", client.setup_params(session))
    client.start_prompt(session, ("say", "One "), ("say", "moment"), ("approve", "Deploy?"))
    client.asked()

    [(me,)] = sql(db, "SELECT DISTINCT actor FROM acp_turns")
    prompt_id = first.result()["messageId"]
    answers = [
        shell(db, query.replace("sess_example", session).replace("msg_example", prompt_id))
        for query in QUERIES
    ]
    commands, approvals, denied, costs, endings, said, files, failed, waiting, carried = answers

    def of_session(rows):
        assert {row[1] for row in rows} == {session}  # and none from its fork
        return [row[2:] for row in rows]

    assert of_session(commands) == [["pytest -x", "failed", "mode"]]
    assert of_session(approvals) == [["modify", "allow_once", me]]
    assert of_session(denied) == [["Push?", me]]
    assert [(*row[:2], float(row[2])) for row in costs] == [(client.cwd, "USD", 0.75)]
    assert [row[3:] for row in endings] == [["end_turn", ""], ["error", "No"], ["not ended", ""]]
    assert said[-1] == ["3", "agent", "One moment"]
    assert files == [["1", "modify", CART], ["1", "read", CART]]
    assert of_session(failed) == [["Test", '{"exit":1}']]
    assert [row[1:] for row in waiting] == [[session, client.cwd, "Deploy?"]]
    assert [(int(row[1]), row[4]) for row in carried] == [
        (e.seq, e.raw.decode()) for e in events(db, session) if e.message_id == prompt_id
    ]
    assert sql(db, "SELECT turn FROM acp_turns WHERE inherited ORDER BY turn") == [(1,), (2,)]


def test_the_manual_lists_every_column(db, database):
    assert len(VIEWS) == 9
    with contextlib.closing(connect(db)) as connection:
        for view, columns in VIEWS.items():
            described = connection.execute(f"SELECT * FROM {view}").description
            assert ", ".join(column[0] for column in described) == columns


def test_the_views_agree_with_the_log(db, monkeypatch):
    monkeypatch.setenv("PGTZ", "Asia/Tokyo")
    for seed in range(8):
        session = write(db, f"s{seed}", *random_commits(seed))
        rows = sql(
            db,
            "SELECT seq, turn, kind, message_id, CAST(at AS text), payload FROM acp_events"
            " WHERE session_id = ? ORDER BY seq",
            session,
        )
        assert [(*row[:4], datetime.fromisoformat(f"{row[4]}Z"), row[5]) for row in rows] == [
            (e.seq, e.turn, e.kind, e.message_id, e.time, e.raw.decode())
            for e in events(db, session)
        ]
        entities = with_store(db, lambda store, session=session: store.transcript(session))
        query = "SELECT message_id, text FROM acp_messages WHERE session_id = ? ORDER BY seq"
        assert sql(db, query, session) == [
            (e.id, without_nul(e.text)) for e in entities if "messageId" in e.update
        ]
        query = "SELECT title, raw_input, raw_output FROM acp_tool_calls WHERE session_id = ?"
        calls = sql(db, f"{query} ORDER BY seq", session)
        assert [[t, *(raw and json.loads(raw) for raw in raws)] for t, *raws in calls] == [
            [without_nul(e.update.get(name)) for name in ("title", "rawInput", "rawOutput")]
            for e in entities
            if e.type == "tool_call"
        ]
    assert sql(db, "SELECT * FROM acp_files") == []
    assert sql(db, "SELECT 1 FROM events WHERE ref IS NOT NULL AND body IS NOT NULL LIMIT 1")


def without_nul(value):
    if isinstance(value, dict):
        return {name: without_nul(item) for name, item in value.items()}
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value


def test_unsettled_chunks_of_subagents_and_tool_calls_are_shown(db):
    moved = diff("move", "/b", oldPath="/a")
    write(
        db, "s", turn("Go", update("tool_call_content_chunk", toolCallId="t", content=moved))[:-1]
    )
    query = "SELECT turn, tool_call_id, operation, old_path, path FROM acp_files"
    assert sql(db, query) == [(1, "t", "move", "/a", "/b")]

    async def speak_as_subagent(store):
        journal = store.journal(await store.reading(lambda conn: load_tip(conn, "s")))
        for text in ("from ", "below"):
            journal.add(chunk(text), child="helper")
        await journal.flush()

    with_store(db, speak_as_subagent)
    assert events(db, "s")[-1].kind == Fact.CHILD
    assert sql(db, "SELECT text FROM acp_messages WHERE subagent = 'helper'") == [("from below",)]


def test_a_turn_costs_what_the_running_total_grew_by(db):
    reports = [[cost(0.1)[1]], [], [cost(0.3)[1]], [cost(0.05)[1]]]
    write(db, "s", *(turn("Go", *report) for report in reports))
    costs = [
        row[0] and float(row[0]) for row in sql(db, "SELECT cost FROM acp_usage ORDER BY turn")
    ]
    assert costs == [0.1, None, 0.2, 0.05]


def test_filters_by_id_read_no_whole_table(db):
    async def fill(store):
        for number in range(30):
            await store.create("/", session_id=f"s{number}")
            work = [
                each
                for n in range(30)
                for each in turn("Go", *[chunk("x", messageId=f"m{number}.{n}")] * 9, tool(f"t{n}"))
            ]
            await store.append(f"s{number}", *work)

    with_store(db, fill)
    per_session = [view for view in VIEWS if view != "acp_purges"]
    filters = [f"{view} WHERE session_id = 's7'" for view in per_session]
    filters += [f"{view} WHERE message_id = 'm7.7'" for view in ("acp_events", "acp_messages")]
    filters += [
        "acp_turns WHERE prompt_message_id = 'm'",
        "acp_tool_calls WHERE tool_call_id = 't'",
    ]
    explain = "EXPLAIN" if is_postgres(db) else "EXPLAIN QUERY PLAN"
    whole = r"Seq Scan on (events|entities|turns)|SCAN [befnpst]\b|AUTOMATIC.*\((session|ref)"
    for analyzed in (False, True):
        if analyzed:
            sql(db, "ANALYZE")
        for source in filters:
            plan = "\n".join(row[-1] for row in sql(db, f"{explain} SELECT * FROM {source}"))
            plan = plan.replace("UNION ALL\nSCAN t\n", "")  # the tail, which is short
            assert not re.search(whole, plan), f"{source}\n{plan}"


def test_no_view_does_more_work_than_it_has_rows(tmp_path):
    queries = [f"SELECT * FROM {view}" for view in VIEWS]
    queries.append("SELECT * FROM acp_events WHERE kind = 'agent_message_chunk' AND at > '2000'")

    def instructions(turns):
        db = str(tmp_path / f"{turns}.db")
        work = (turn("Go", *[chunk("x")] * 9, tool(f"t{n}")) for n in range(turns))
        write(db, "s", list(itertools.chain.from_iterable(work)))
        with contextlib.closing(connect(db)) as connection:
            for query in queries:
                counter = itertools.count()
                connection.set_progress_handler(lambda counter=counter: next(counter) < 0, 10)
                connection.execute(query).fetchall()
                yield next(counter) + 1

    for query, few, many in zip(queries, instructions(20), instructions(200), strict=True):
        assert many < few * 12, query


def test_the_read_only_role_reads_the_views_and_nothing_else(postgres_db):
    write(postgres_db, "s", turn("Hello", update("agent_message", content=[text_block("Hi")])))
    sql(postgres_db, GRANT)
    try:
        for view in VIEWS:
            shell(postgres_db, f"SET ROLE acp_auditor; SELECT * FROM {view}")
        said = "SET ROLE acp_auditor; SELECT text FROM acp_messages ORDER BY seq"
        assert shell(postgres_db, said) == [["Hello"], ["Hi"]]
        for refused in ("SELECT * FROM acp_host_private.tokens", "DELETE FROM acp_purges"):
            with pytest.raises(Exception, match="permission denied"):
                sql(postgres_db, f"SET ROLE acp_auditor; {refused}")
    finally:
        sql(postgres_db, "DROP OWNED BY acp_auditor; DROP ROLE acp_auditor")
