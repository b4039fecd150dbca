"""What an editor and a lenient agent put up with from each other, the host puts up with too."""

import json

import pytest

from acp_host import Backend
from acp_host.backends.agent import WrappedAgent
from tests.support.client import emit, text_block
from tests.support.databases import sql
from tests.support.waiting import eventually

RESOURCE = {"type": "resource", "resource": {"uri": "file:///a", "text": "a"}}
ODD = {
    "servers": {"mcpServers": [{"name": "a", "command": "/a", "env": {"A": "1"}}, "text", {}]},
    "transport": {"mcpServers": [{"type": "acp", "name": "a", "serverId": "1"}]},
    "windows": {"cwd": "D:\\work\\shop"},
    "directories": {"additionalDirectories": ["/unadvertised"]},
}


def test_stray_output_is_skipped(puppet):
    puppet.set(start="junk")
    client = puppet.host()
    assert client.prompt(client.new_session(), ("junk", "debug: 1"), ("say", "fine")) == "fine"
    assert "agent: Welcome!" in client.wire.stderr


@pytest.mark.parametrize("odd", ODD.values(), ids=ODD)
def test_the_agent_judges_a_request_to_open(puppet, spawn, odd):
    client = puppet.host(1)
    session = client.new_session(**odd)
    assert puppet.heard("session/new")[0].items() >= odd.items()
    assert client.prompt(session, "hi") == "heard: hi"
    assert len(client.list_sessions(cwd=odd.get("cwd"))) == 1
    if "additionalDirectories" not in odd:
        own = spawn(puppet.db, 1)
        assert own.refused("session/new", own.setup_params(**odd)) == -32602


def test_the_agent_judges_a_prompt_and_an_option(puppet):
    client = puppet.host(1)
    client.validates = False
    session, sent = client.new_session(), [RESOURCE, {"type": "future"}, text_block("hi")]
    assert client.prompt(session, *sent) == "heard: hi"
    assert puppet.heard("session/prompt")[0]["prompt"] == sent
    assert (
        client.configure(session, "model", "an-alias")["configOptions"][1]["currentValue"]
        == "an-alias"
    )
    assert [block["type"] for block in client.load(session).of("user")[0]["content"]] == [
        block["type"] for block in sent
    ]


def test_an_unknown_stop_reason_is_kept(puppet, agent_version, version, cli):
    client = puppet.host(version)
    client.validates = False
    client.prompt(
        session := client.new_session(), ("end", {"stopReason": "unknown"}), expect="unknown"
    )
    assert sql(puppet.db, "SELECT stop_reason FROM acp_turns") == [("unknown",)]
    assert "Stopped (unknown)" in cli("show", session, "--db", puppet.db).stdout


def test_two_calls_with_one_id_are_two_but_one_announced_twice_is_one(puppet, agent_version):
    def call(title, status):
        kind = "tool_call" if agent_version == 1 else "tool_call_update"
        return emit(kind, toolCallId="shell", title=title, status=status)

    def ends(status):
        return emit("tool_call_update", toolCallId="shell", status=status)

    client = puppet.host()
    client.prompt(
        client.new_session(),
        *(call("rm", "pending"), call("rm", "in_progress"), ends("completed")),
        *(call("rm", "completed"), call("make", "in_progress"), ends("failed")),
    )
    calls = sql(puppet.db, "SELECT title, status FROM acp_tool_calls ORDER BY seq")
    assert calls == [("rm", "completed"), ("make", "failed")]


def test_an_emoji_that_is_cut_in_two_is_whole(puppet, agent_version):
    client = puppet.host()
    pieces = ["Go \ud83d", "\ude80\ud83d", "\ude80 now", " \ude80"]
    said = client.prompt(client.new_session(), *(("say", piece, "m") for piece in pieces))
    assert said == "Go 🚀🚀 now \ufffd"


def test_an_agent_is_given_time_to_start_and_to_stop(puppet, gate):
    agent = WrappedAgent(puppet.command)
    assert agent.start_timeout >= 300 and agent.cancel_deadline >= 10 * Backend.cancel_deadline
    client, held = puppet.host(1), gate()
    session = client.new_session()
    turn = client.start_prompt(
        session, ("say", "Going. "), ("until_cancelled",), held.step, ("say", "Undone.")
    )
    client.wait_text("Going.")
    client.notify("session/cancel", {"sessionId": session, "_meta": {"why": 1}})
    held.wait_until_reached()
    held.open()
    assert (turn.stop_reason(), turn.text()) == ("cancelled", "Going. Undone.")
    assert [heard["_meta"] for heard in puppet.heard("session/cancel")] == [{"why": 1}]


@pytest.mark.parametrize("between", ["tool_call", "agent_thought_chunk"])
def test_a_replay_has_the_order_that_was_seen(puppet, version, between):
    step = emit(between, toolCallId="t", title="Run")
    if between != "tool_call":
        step = emit(between, messageId="m", content=text_block("Hmm"))
    client = puppet.host(version)
    session = client.new_session()
    client.prompt(session, ("say", "Be", "m"), ("say", "fore", "m"), step, ("say", "After", "m"))
    replay = client.load(session)
    assert [entry["type"] == "agent" for entry in replay.entries[1:]] == [True, False, True]
    assert replay.texts() == ["Before", "After"]


def test_a_project_is_listed_however_it_is_spelled(spawn, cli, db, tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.mkdir()
    link.symlink_to(real)
    client = spawn(db)
    made = {client.new_session(cwd=str(path)) for path in (real, link)}
    client.new_session()
    for path in (real, link):
        rows = client.list_sessions(cwd=f"{path}/")
        assert {(row["sessionId"], row["cwd"]) for row in rows} == {(s, str(path)) for s in made}
        assert len(json.loads(cli("list", "--json", "--cwd", path, "--db", db).stdout)) == 2


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_session_follows_its_renamed_project(puppet, spawn, cli, tmp_path, wrapped):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    client = puppet.host() if wrapped else spawn(puppet.db)
    client.prompt(session := client.new_session(cwd=str(old)), "hi")
    if not wrapped:
        assert "fork" in client.start_load(session).error()["message"]
    old.rename(new)
    assert client.load(session, cwd=str(new)).texts() == ["heard: hi"]
    assert client.prompt(session, "there") == "heard: there"
    assert [row["sessionId"] for row in client.list_sessions(cwd=str(new))] == [session]
    assert f"Moved ({new})" in cli("show", session, "--db", puppet.db).stdout
    if wrapped:
        assert eventually(lambda: puppet.heard("session/load"))[-1]["cwd"] == str(new)


def test_a_v2_call_id_that_comes_again_in_a_later_turn_is_another_call(puppet):
    puppet.set(version=2)
    client = puppet.host()
    session = client.new_session()
    for title in ("first", "second"):
        client.prompt(
            session, emit("tool_call_update", toolCallId="t", title=title, status="completed")
        )
    client.prompt(session, emit("tool_call_update", toolCallId="t", title="renamed"))
    calls = sql(puppet.db, "SELECT turn, title FROM acp_tool_calls ORDER BY seq")
    assert calls == [(1, "first"), (2, "renamed")]
