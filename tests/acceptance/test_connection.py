"""Negotiation, framing, and what a connection survives."""

import json
import signal

import pytest

from tests.support.client import initialize_params, text_block
from tests.support.databases import sql

MIB = 1024 * 1024


def error_for(client, frame):
    """Send a frame that is no valid request, and return the id and code of its answer."""
    since = client.mark()
    client.send(frame)
    answer = client.wait_for(lambda frame: "error" in frame, since)
    return answer["id"], answer["error"]["code"]


def test_the_highest_version_not_above_the_request_is_chosen(spawn, sqlite_db):
    client = spawn(sqlite_db, None)
    for requested, chosen in [(1, 1), (2, 2), (3, 2), (65535, 2), (1, 1)]:
        result = client.request("initialize", initialize_params(requested))
        assert result["protocolVersion"] == chosen
        assert ("agentCapabilities" if chosen == 1 else "capabilities") in result


@pytest.mark.parametrize(("options", "chosen"), [((), 2), (("--max-protocol", 1), 1)])
def test_a_future_version_is_answered_whatever_its_other_fields(spawn, sqlite_db, options, chosen):
    client = spawn(sqlite_db, None, *options)
    future = {"protocolVersion": 65535, "capabilities": "new", "clientCapabilities": 7, "info": []}
    assert client.request("initialize", future)["protocolVersion"] == chosen


def test_v2_can_be_turned_off(spawn, sqlite_db):
    client = spawn(sqlite_db, 2, "--max-protocol", 1)
    assert client.version == 1
    assert client.prompt(client.new_session(), "hello") == "heard: hello"


def test_unusable_versions_are_refused(spawn, sqlite_db):
    client = spawn(sqlite_db, None)
    error = client.start("initialize", initialize_params(0)).error()
    assert (error["code"], error["data"]) == (-32022, {"requested": 0, "supported": [1, 2]})
    for bad in (None, "2", 1.5, True, -1, 65536):
        assert client.refused("initialize", initialize_params(bad)) == -32602
    assert client.refused("initialize", {}) == -32602
    assert client.refused("initialize", {"protocolVersion": 2}) == -32602


def test_nothing_happens_before_initialization(spawn, sqlite_db):
    client = spawn(sqlite_db, None)
    client.cancel("anything")
    assert client.refused("session/new", client.setup_params()) == -32600
    assert client.refused("no/such_method") == -32600
    assert len(client.frames) == 2
    assert client.initialize(2).list_sessions() == []


def test_initialize_repeats_only_until_another_request_arrives(spawn, sqlite_db):
    client = spawn(sqlite_db, 2).initialize(1)
    assert client.refused("initialize", initialize_params(0)) == -32022
    session = client.new_session()
    assert client.refused("initialize", initialize_params(2)) == -32600
    assert client.start_prompt(session, "hello").result() == {"stopReason": "end_turn"}


def test_each_version_advertises_the_session_methods(spawn, sqlite_db):
    client = spawn(sqlite_db, 1)
    offered = client.agent["agentCapabilities"]
    assert offered["loadSession"] is True
    assert offered["promptCapabilities"] == {"image": True, "audio": False, "embeddedContext": True}
    for name in ("list", "resume", "close", "delete", "title", "additionalDirectories"):
        assert offered["sessionCapabilities"][name] == {}

    offered = client.initialize(2).agent["capabilities"]["session"]
    assert offered["prompt"] == {
        "image": {},
        "embeddedContext": {},
        "delivery": {"steer": {}, "queue": {}},
    }
    for name in ("delete", "title", "additionalDirectories"):
        assert offered[name] == {}


def test_bad_frames_get_their_error_and_the_connection_goes_on(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    new = {"jsonrpc": "2.0", "id": "x", "method": "session/new", "params": client.setup_params()}
    for frame, answer in [
        (b"{not json", (None, -32700)),
        (b'"\xff\xfe"', (None, -32700)),
        (b"[" * 100_000, (None, -32700)),
        (b"42", (None, -32600)),
        (b"[]", (None, -32600)),
        (json.dumps([new, new]).encode(), (None, -32600)),
        (new | {"jsonrpc": "1.0"}, ("x", -32600)),
        (new | {"method": 5}, ("x", -32600)),
        (new | {"id": {}}, (None, -32600)),
        (new | {"method": "no/such_method"}, ("x", -32601)),
        (new | {"params": []}, ("x", -32602)),
        (new | {"params": {"cwd": 5}}, ("x", -32602)),
    ]:
        assert error_for(client, frame) == answer, frame
    assert client.list_sessions() == []
    assert len(client.frames) == 14


def test_stray_frames_are_ignored(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    since = client.mark()
    client.send(b"\r")
    client.send({"id": 999, "result": {}})
    client.notify("no/such_notification", {})
    client.notify("session/cancel", {"sessionId": 5})
    client.notify("$/cancel_request", {"requestId": 999})
    client.notify("$/cancel_request", {"requestId": []})
    client.cancel("unknown")
    assert client.start("session/list", id="text id").position() == since


def test_methods_of_the_other_version_are_unknown(spawn, sqlite_db):
    client = spawn(sqlite_db, 2)
    session = client.new_session()
    assert client.refused("session/load", client.setup_params(session)) == -32601
    assert client.refused("session/set_mode", {"sessionId": session, "modeId": "code"}) == -32601


def test_nothing_that_a_backend_prints_reaches_stdout(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    assert client.prompt(session, ("noise",), ("say", "done")) == "done"
    for source in ("print", "descriptor 1", "a child"):
        assert f"noise from {source}" in client.wire.stderr
    assert client.prompt(session, "again") == "heard: again"


def test_a_20_mb_prompt_works_and_an_oversized_one_fails_alone(spawn, db):
    client = spawn(db)
    session = client.new_session()
    large = "x" * 20_000_000
    assert client.prompt(session, ("measure",), large) == "20000000"

    params = {"sessionId": session, "prompt": [text_block("x" * 64 * MIB)]}
    oversized = {"id": "big", "method": "session/prompt", "params": params}
    assert error_for(client, oversized) == (None, -32600)
    assert client.prompt(session, "next") == "heard: next"
    assert [text.endswith(large) for text in client.load(session).texts("user")] == [True, False]


def test_a_prompt_nested_too_deeply_is_refused_and_harms_nothing(spawn, sqlite_db, version):
    client = spawn(sqlite_db, version)
    session = client.new_session()
    nested = json.loads('{"a":' * 300 + "1" + "}" * 300)
    turn = client.start_prompt(session, text_block("deep") | {"_meta": nested})
    assert turn.error()["code"] == -32602
    assert client.prompt(session, "next") == "heard: next"


def test_half_a_surrogate_pair_becomes_a_replacement_character(spawn, db):
    client = spawn(db)
    session = client.new_session()
    assert client.prompt(session, "cut \ud83d") == "heard: cut \ufffd"
    assert client.prompt(session, ("say", "\ud83d"), ("say", " 😀")) == "\ufffd 😀"
    assert client.load(session).texts() == ["heard: cut \ufffd", "\ufffd 😀"]


def test_any_text_survives_a_restart(spawn, db):
    text = "nul \0 quote \" slash \\ line\r\n\u2028 %s %(x)s :name 漢字 😀 '; --"
    client = spawn(db)
    session = client.new_session()
    client.prompt(session, text)
    client.prompt(session, ("think", text), ("tool", text))
    client.kill()
    view = spawn(db).load(session)
    assert view.entries == client.view(session).entries
    assert view.texts() == [f"heard: {text}"]


def test_at_the_end_of_input_work_is_finished_and_then_the_process_exits(spawn, db, version, gate):
    client = spawn(db, version)
    session, held = client.new_session(), gate()
    first = client.start_prompt(session, held.step, ("say", "one"))
    second = client.start_prompt(session, "two")
    client.wire.end_input()
    held.wait_until_reached()
    held.open()
    assert (first.stop_reason(), second.stop_reason()) == ("end_turn", "end_turn")
    assert client.view(session).texts() == ["one", "heard: two"]
    assert client.wire.wait() == 0


def test_a_question_left_at_the_end_of_input_waits_only_so_long(spawn, sqlite_db):
    client = spawn(sqlite_db, 2, "--wait", 0.1)
    client.start_prompt(client.new_session(), ("approve", "Go?"))
    client.asked()
    client.wire.end_input()
    assert client.wire.wait() == 0
    client.wait_ended()
    assert client.view().answers == [] and "Nobody answered" in client.view().notices[0]
    assert client.view().latest["state_update"]["stopReason"] == "cancelled"


def test_sigterm_ends_the_turn_in_the_log_and_exits(spawn, db):
    client = spawn(db)
    session = client.new_session()
    client.start_prompt(session, ("tool", "build", ("say", "working"), ("hang",)))
    client.wait_text("working")
    client.wire.process.send_signal(signal.SIGTERM)
    assert client.wire.wait() == 0
    assert sql(db, "SELECT count(*) FROM acp_turns WHERE ended_at IS NOT NULL") == [(1,)]
    assert sql(db, "SELECT status FROM acp_tool_calls") == [("interrupted",)]
    assert "Traceback" not in client.wire.stderr
