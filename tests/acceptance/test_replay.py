"""Loading and resuming: what is replayed, in what order, and catching up from a number."""

import json

from tests.support.client import counted, emit, text_block
from tests.support.databases import sql

SEQ = "acp_host/seq"
NUMBERED = {"_meta": {SEQ: True}}


def rich_turn(name):
    return [
        ("think", f"about {name}"),
        ("plan", f"do {name}", "check"),
        ("say", "Looking "),
        ("say", f"at {name}."),
        ("tool", f"run {name}"),
        ("say", f"Finished {name}."),
    ]


def numbered(client, since=0, until=None):
    """(sequence number, update) for each update that carries one."""
    params = [frame.get("params", {}) for frame in client.frames[since:until]]
    return [(p["_meta"][SEQ], p["update"]) for p in params if SEQ in p.get("_meta", {})]


def after(seq):
    return {"type": "_acp_host/after", "seq": seq}


def test_after_a_restart_the_replay_equals_the_live_stream(spawn, db, version):
    client = spawn(db, version)
    session = client.new_session()
    prompts = [client.start_prompt(session, *rich_turn(name)) for name in "abc"]
    prompts[-1].end()
    client.kill()
    live = client.view(session)

    client = spawn(db, version)
    replay = client.load(session)
    shown = ("agent", "thought", "tool_call")
    assert len(live.of(*shown)) == 12
    assert replay.of(*shown) == live.of(*shown)
    assert replay.plans == live.plans != {}
    assert [entry["content"] for entry in replay.of("user")] == [
        p.params["prompt"] for p in prompts
    ]
    in_each_turn = ["user", "thought", "agent", "tool_call", "agent"]
    assert [entry["type"] for entry in replay.entries] == in_each_turn * 3
    if version == 2:
        assert replay.entries == live.entries

    history = json.loads(client.prompt(session, ("history",)))
    assert [text for type, text in history if type == "agent_message"] == live.texts()
    assert [text for type, text in history if type == "agent_thought"] == live.texts("thought")
    assert [type for type, _ in history].count("tool_call") == 3


def test_message_ids_are_the_same_live_in_replay_and_in_sql(spawn, db):
    client = spawn(db)
    session = client.new_session()
    own = emit("agent_message_chunk", messageId="own", content=text_block("named"))
    unnamed = emit("agent_thought_chunk", content=text_block("unnamed"))
    turn = client.start_prompt(session, *rich_turn("a"), own, unnamed)
    turn.end()

    def ids(view):
        return [(entry["id"], entry["type"]) for entry in view.of("user", "agent", "thought")]

    live = ids(client.view(session))
    assert ("own", "agent") in live
    assert len({id for id, _ in live}) == 6
    assert ids(spawn(db, 1).load(session)) == ids(client.load(session)) == live
    assert sorted(sql(db, "SELECT message_id, role FROM acp_messages")) == sorted(live)
    in_turn = "SELECT DISTINCT message_id FROM acp_events WHERE turn IS NOT NULL"
    assert {id for (id,) in sql(db, in_turn)} == {id for id, _ in live}
    of_tools = sql(db, f"{in_turn} AND kind = 'tool_call_update'")
    assert of_tools == [(turn.result()["messageId"],)]


def test_the_whole_replay_precedes_the_response_even_for_a_slow_reader(spawn, db, version):
    writer = spawn(db)
    session = writer.new_session()
    writer.prompt(session, ("repeat", 700, ("say", "x" * 4000), ("think", "y")))

    client = spawn(db, version)
    client.stop_reading()
    call = client.start_load(session)
    writer.load(session)  # Long enough for the other host to fill its pipe.
    client.start_reading()
    assert client.view(session, until=call.position()).entries == writer.view(session).entries
    client.sync()
    assert client.view(session, call.position()).entries == []


def test_a_replay_has_about_one_update_for_each_message(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    client.prompt(session, ("count", 0, 2000), ("tool", "build"))
    since = client.mark()
    assert client.load(session).texts() == [counted(0, 2000)]
    assert len(client.updates(session, since)) < 12


def test_v2_resume_sends_history_then_the_marker_then_the_present(spawn, db):
    client = spawn(db)
    session = client.new_session()
    notice = emit("notice", severity="info", title="Passing")
    client.prompt(session, notice, emit("usage_update", used=5, size=9), ("say", "hello"))
    client.prompt(session, ("fail", "boom"), expect="error")
    client.kill()

    client = spawn(db)
    view = client.load(session)
    kinds = [update["sessionUpdate"] for update in client.updates(session)]
    marker = kinds.index("replay_complete")
    assert set(kinds[:marker]) == {"user_message", "agent_message", "cursor_update"}
    assert sorted(kinds[marker + 1 : -1]) == ["session_info_update", "usage_update"]
    assert client.updates(session)[-1]["state"] == "idle"
    assert view.usage == {"used": 5, "size": 9}
    assert {"configOptions", "availableCommands"} <= client.setup.keys()


def test_an_empty_history_still_gets_one_marker(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    since = client.mark()
    client.load(session)
    kinds = [update["sessionUpdate"] for update in client.updates(session, since)]
    assert kinds == ["replay_complete", "state_update"]


def test_resume_without_a_cursor_replays_nothing(spawn, sqlite_db, version):
    writer = spawn(sqlite_db)
    session = writer.new_session()
    writer.prompt(session, "hello")
    writer.kill()

    client = spawn(sqlite_db, version)
    assert client.start_prompt(session, "not attached").error()["code"] == -32002
    client.resume(session)
    view = client.view(session)
    assert view.entries == []
    assert "replay_complete" not in view.latest
    assert ("state_update" in view.latest) == (version == 2)
    assert client.prompt(session, "again") == "heard: again"


def test_a_bad_replay_cursor_is_refused_with_no_fallback(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    client.prompt(session, "hello")
    client.request("session/close", {"sessionId": session})
    since = client.mark()
    malformed = [{}, "start", {"type": "end"}, {"type": "_other"}, {"type": "_acp_host/after"}]
    for cursor in [*malformed, *map(after, (-1, "1", True, 1.5, 10**6))]:
        assert client.start_load(session, replayFrom=cursor).error()["code"] == -32602, cursor
    assert client.updates(session, since) == []
    assert client.start_prompt(session, "not attached").error()["code"] == -32002


def test_resuming_an_active_session_resynchronizes_it_while_work_goes_on(spawn, db, gate):
    client = spawn(db)
    session, held = client.new_session(), gate()
    turn = client.start_prompt(session, ("count", 0, 50), held.step, ("count", 50, 99))
    client.wait_text("49 ")
    assert client.load(session).latest["state_update"]["state"] == "running"
    held.open()
    assert turn.stop_reason() == "end_turn"
    assert client.view(session).texts() == [counted(0, 99)]


def test_resume_reports_background_work(shared_host, sqlite_db):
    host = shared_host(sqlite_db)
    client = host.join()
    session = client.new_session()
    background = [{"type": "tool_call", "toolCallId": "server"}]
    client.prompt(
        session,
        emit("tool_call_update", toolCallId="server", title="Serve", status="in_progress"),
        emit("state_update", state="running", background=background),
    )
    assert client.view(session).latest["state_update"]["background"] == background

    client = host.join()
    client.resume(session)
    view = client.view(session)
    assert view.latest["state_update"]["background"] == background
    assert [(call["title"], call["status"]) for call in view.entries] == [("Serve", "in_progress")]


def test_catch_up_gives_exactly_what_followed_a_sequence_number(spawn, db):
    client = spawn(db, capabilities=NUMBERED)
    session = client.new_session()
    client.prompt(session, ("count", 0, 6), ("tool", "build"))
    client.prompt(session, *rich_turn("a"))
    client.kill()
    live = numbered(client)
    assert [seq for seq, _ in live] == sorted({seq for seq, _ in live})
    assert len(live) == len(client.updates(session))

    def history(pairs):
        kinds = ("state_update", "session_info_update", "replay_complete")
        return [(seq, update) for seq, update in pairs if update["sessionUpdate"] not in kinds]

    client = spawn(db, capabilities=NUMBERED)
    for seen, (seq, _) in enumerate(live, 1):
        call = client.start_load(session, replayFrom=after(seq))
        assert history(numbered(client, call.since, call.position())) == history(live[seen:])
        assert len(client.updates(session, call.since, kind="replay_complete")) == 1


def test_a_replay_tells_a_client_where_to_catch_up_from(spawn, sqlite_db):
    writer = spawn(sqlite_db)
    session = writer.new_session()
    writer.prompt(session, "one")
    assert numbered(writer) == []

    client = spawn(sqlite_db, capabilities=NUMBERED)
    client.load(session)
    client.request("session/close", {"sessionId": session})
    writer.prompt(session, "two")
    caught_up = client.load(session, replayFrom=after(numbered(client)[-1][0]))
    assert caught_up.messages == [("user", "two"), ("agent", "heard: two")]


def test_another_backend_can_continue_a_session_and_the_user_is_told(spawn, db, version):
    client = spawn(db, version, backend="echo")
    session = client.new_session()
    answer = client.prompt(session, "hello")
    client.kill()

    client = spawn(db, version)
    client.load(session)
    client.prompt(session, ("history",))
    history = json.loads(client.view(session).texts()[-1])
    assert [["user_message", "hello"], ["agent_message", answer]] == [
        pair for pair in history if pair[0] in ("user_message", "agent_message")
    ][:2]
    client.prompt(session, "more")
    [notice] = client.view(session).notices
    assert "echo" in notice
    assert "scripted" in notice
