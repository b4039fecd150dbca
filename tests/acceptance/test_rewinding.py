"""A rewind takes turns out of the conversation, and leaves them in the audit."""

import json

import pytest

from acp_host.render import markdown
from acp_host.viewer import export
from tests.audit.readers import document
from tests.support import logs
from tests.support.client import emit
from tests.support.databases import sql

REWINDS = {"session": {"rewind": {}}}
AIR = {
    "session": {"cursors": {}},
    "_meta": {"jetbrains": {"air": {"version": 1, "capabilities": ["sessionRewind"]}}},
}


def converse(client, *prompts):
    session = client.new_session()
    for prompt in prompts:
        client.prompt(session, prompt)
    return session


def fork(client, session, **more):
    return client.request("session/fork", client.setup_params(session, **more))["sessionId"]


def test_clients_replays_and_history_lose_the_turns_and_the_audit_keeps_them(db, spawn, cli):
    client, other, old = (
        spawn(db, capabilities=REWINDS),
        spawn(db, capabilities=REWINDS),
        spawn(db, 1),
    )
    session = converse(client, "one", "two")
    client.prompt(
        session, emit("usage_update", used=1, size=2, cost={"amount": 2, "currency": "USD"})
    )
    other.load(session)
    old.load(session)
    _, (cursor_id, cursor), _ = client.view(session).cursors.items()
    assert cursor["capabilities"] == {"fork": {}, "rewind": {}}
    call = client.start("session/rewind", {"sessionId": session, "cursorId": cursor_id})
    assert call.result()["_meta"]["acp_host/dropped"]["prompt"][0]["text"] == "two"
    assert client.updates(until=call.position(), kind="session_rewound")
    other.wait_update("session_rewound", cursorId=cursor_id)
    old.wait_text("no longer has the last 2 turns")
    kept = [("user", "one"), ("agent", "heard: one")]
    assert client.view(session).messages == other.view(session).messages == kept
    assert old.load(session).messages == kept
    assert [text for _, text in json.loads(other.prompt(session, ("history",)))] == [
        "one",
        "heard: one",
    ]

    assert sql(db, "SELECT turn FROM acp_turns WHERE rewound ORDER BY turn") == [(2,), (3,)]
    assert ("heard: two",) in sql(db, "SELECT text FROM acp_messages WHERE rewound")
    assert sql(db, "SELECT sum(cost) FROM acp_usage") == [(2,)]
    shown = cli("show", session, "--db", db).stdout
    assert shown.count("· rewound") == 2 and "Rewound to before turn 2 by" in shown
    assert "Turn 2 (rewound)" in document(markdown, db, session)
    assert document(export, db, session).count(">Rewound<") == 2
    assert all(hit.rewound for hit in logs.found(db, "two")) and logs.found(db, "two")
    assert logs.problems(db) == []


def test_it_holds_across_nesting_a_kill_forks_and_an_export(db, spawn, tmp_path):
    client = spawn(db)
    session = converse(client, "one", "two", "three")
    before = logs.events(db, session)[-1].seq
    dropped_cursor = [*client.view(session).cursors][2]
    client.rewind(session)
    client.prompt(session, "four")
    client.rewind(session, back=2)
    client.prompt(session, "five")
    client.kill()
    client = spawn(db)
    view = client.load(session)
    assert view.texts("user") == ["one", "five"]
    assert client.load(fork(client, session)).texts("user") == ["one", "five"]
    assert client.load(fork(client, session, cursorId=[*view.cursors][1])).texts("user") == ["one"]
    assert (
        client.refused("session/fork", client.setup_params(session, cursorId=dropped_cursor))
        == -32602
    )
    then = logs.with_store(db, lambda store: store.transcript(session, at_seq=before))
    assert [entity.text for entity in then][::2] == ["one", "two", "three"]
    logs.imported(copy := str(tmp_path / "copy.db"), logs.exported(db))
    assert [u["content"][0]["text"] for *_, u in logs.transcript(copy, session)][::2] == [
        "one",
        "five",
    ]


def test_plans_and_a_backends_notes_go_back_too(db, spawn):
    client = spawn(db, capabilities=REWINDS)
    session = client.new_session()

    def now():
        plans = [client.view(session).plans, spawn(db).load(session).plans]
        assert plans[0] == plans[1]
        notes = client.prompt(session, ("recall", "a"), ("recall", "b"))
        client.rewind(session)
        return notes, [step["content"] for step in plans[0].get("main", ())]

    client.prompt(session, ("remember", "a", 1))
    client.prompt(session, ("remember", "a", 2), ("remember", "b", 2), ("plan", "old"))
    client.rewind(session)
    assert now() == ("1null", [])
    client.prompt(session, ("remember", "b", 3), ("plan", "first"))
    client.prompt(session, ("remember", "b", 4), ("plan", "second"))
    client.rewind(session)
    assert now() == ("13", ["first"])
    client.rewind(session)
    assert now() == ("1null", [])


def test_the_user_is_told_what_stays_changed_and_the_backend_is_opened_anew(
    sqlite_db, spawn, tmp_path
):
    client = spawn(sqlite_db, env={"SCRIPTED_LIFECYCLE": str(tmp_path / "life")})
    session = client.new_session()

    def call(id, status="completed", **fields):
        return emit("tool_call", toolCallId=id, title=id, status=status, **fields)

    client.prompt(
        session,
        call("edit", content=logs.diff("/p/__init__.py", "a", "b")),
        call("remove", kind="delete", locations=[{"path": "/p/gone"}]),
        call("read", kind="read", locations=[{"path": "/p/read"}]),
        call("failed", "failed", kind="edit", locations=[{"path": "/p/same"}]),
        call("run", kind="execute"),
    )
    assert client.rewind(session)["_meta"]["acp_host/dropped"]["files"] == [
        "/p/__init__.py",
        "/p/gone",
    ]
    (told,) = client.view(session).notices
    assert "ran a command" in told and "\n    /p/__init__.py\n    /p/gone" in told
    assert client.prompt(session, ("history",)) == "[]"
    assert (tmp_path / "life").read_text().split() == ["open", "close", "open"]


def test_it_is_refused_while_busy_and_for_a_bad_cursor(sqlite_db, spawn):
    client, plain = spawn(sqlite_db, capabilities=REWINDS), spawn(sqlite_db)
    session = converse(client, "one", "two")
    first, second = ({"sessionId": session, "cursorId": id} for id in client.view(session).cursors)
    assert all(c["capabilities"] == {"fork": {}} for c in plain.load(session).cursors.values())
    assert plain.refused("session/rewind", first) == -32602
    turn = client.start_prompt(session, ("hang",))
    assert client.start("session/rewind", first).error()["data"] == {"reason": "busy"}
    assert plain.request("_session/rewind", first) == {"rewound": False, "reason": "busy"}
    client.cancel(session)
    turn.end()
    client.request("session/rewind", second)
    for bad in (second, first | {"cursorId": "no\0ne"}, {"sessionId": session}):
        assert client.refused("session/rewind", bad) == -32602
    assert client.load(session).texts() == ["heard: one"]


@pytest.mark.parametrize("last", [("say", "words"), ("tool", "Build")])
def test_a_v1_cursor_is_anchored_to_something_that_the_client_has(sqlite_db, spawn, last):
    client = spawn(sqlite_db, 1, capabilities=AIR)
    assert client.agent["_meta"]["jetbrains"]["air"]["capabilities"] == ["sessionRewind"]
    session = converse(client, last, "two")
    view = client.view(session)
    (cursor,) = view.cursors.values()
    assert (
        cursor["anchor"]["position"] == "after"
        and view.entries[0]["id"] in cursor["anchor"].values()
    )
    assert "rewind" in cursor["capabilities"]
    assert client.request(
        "_session/rewind", {"sessionId": session, "cursorId": cursor["cursorId"]}
    )["rewound"]
    client.prompt(session, "again")
    assert [each["anchor"] for each in client.view(session).cursors.values()] == [
        cursor["anchor"]
    ] * 2
    assert not client.view(session).notices


def test_a_further_rewind_repeats_the_files_and_takes_back_the_state(sqlite_db, spawn):
    client = spawn(sqlite_db)
    session = client.new_session()
    edit = emit("tool_call", toolCallId="e", title="Edit", content=logs.diff("/a.py", "a", "b"))
    for used, more in ((1, []), (2, []), (3, [edit])):
        client.prompt(session, emit("usage_update", used=used, size=9), *more)
    client.prompt(session, ("fail", "boom"), expect="error")
    client.rewind(session, back=2)
    client.rewind(session)
    view = client.load(session)
    assert ["/a.py" in told for told in view.notices] == [True]
    assert view.usage["used"] == 1 and "error" not in view.latest["state_update"]
