"""What people do around a wrapped agent: keep old threads, go back, fork, steer, walk away."""

import json
from pathlib import Path

import pytest

from tests.real_agents.model import TITLE
from tests.real_agents.sandbox import NAMES, command_of
from tests.support.databases import sql
from tests.support.waiting import eventually


def heard(sandbox):
    return json.dumps(sandbox.last_request["said"])


def turns(sandbox, session):
    query = "SELECT adopted, started_at IS NULL, actor IS NULL FROM acp_turns WHERE session_id = ?"
    return sql(sandbox.db, f"{query} ORDER BY turn", session)


@pytest.mark.parametrize("agent", NAMES)
def test_threads_go_in_and_out_of_the_host(editor, sandbox, agent):
    adopted, made_here = (1, 1, 1), (0, 0, 0)
    bare = editor(agent, wrapped=False)
    opened, imported = bare.begin(), bare.begin()
    bare.do(opened, "build")
    bare.do(imported, "other")
    bare.quit()

    hosted = editor(agent)
    listed = [row["sessionId"] for row in hosted.list_sessions(cwd=hosted.cwd)]
    assert sorted(listed) == sorted([opened, imported])
    assert hosted.load(opened).texts()[-1] == "Done with build."
    hosted.do(opened, "wrapped")
    assert "second okapi" in heard(sandbox) and "<history>" not in heard(sandbox)
    hosted.quit()
    sandbox.cli("stop")

    bare = editor(agent, wrapped=False)
    bare.load(opened)
    bare.do(opened, "outside")
    bare.quit()
    report = sandbox.cli("import", "--", *command_of(agent), cwd=bare.cwd)
    assert sorted(report.splitlines()) == ["1 session adopted", "1 session extended"]
    assert sandbox.cli("import", "--", *command_of(agent), cwd=bare.cwd) == "2 sessions unchanged\n"
    assert turns(sandbox, opened) == [adopted, made_here, adopted]
    assert turns(sandbox, imported) == [adopted]

    hosted = editor(agent)
    fork = hosted.request("session/fork", hosted.setup_params(opened))["sessionId"]
    hosted.do(fork, "forked")
    assert "#outside" in heard(sandbox) and "<history>" not in heard(sandbox)
    hosted.request("session/delete", {"sessionId": imported})
    assert {row["sessionId"] for row in hosted.list_sessions(cwd=hosted.cwd)} == {opened, fork}
    kept = {row["sessionId"] for row in editor(agent, wrapped=False).list_sessions(cwd=hosted.cwd)}
    assert kept == {opened, fork} | ({imported} if agent == "opencode" else set())  # it cannot


def test_a_thread_is_handed_to_another_agent_and_back(editor, sandbox):
    claude = editor("claude")
    session = claude.begin()
    claude.do(session, "build")
    eventually(lambda: sql(sandbox.db, "SELECT title FROM acp_sessions") == [(TITLE,)])
    codex = editor("codex")
    assert codex.list_sessions() == []
    codex.load(session)
    codex.do(session, "second")
    assert "/responses" in sandbox.last_request["path"] and "Exit code: 3" in heard(sandbox)
    claude.do(session, "third")
    assert ["tool", "second okapi"] in [
        [role, "second okapi" if "second okapi" in text else ""]
        for role, text in sandbox.last_request["said"]
    ]
    options = claude.updates(session, kind="config_option_update")[-1]["configOptions"]
    assert {o["id"]: o["currentValue"] for o in options}["mode"] == "default"
    claude.quit()
    assert "Done with fourth." in sandbox.cli("chat", "-c", cwd=claude.cwd, input="#fourth!\n")


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_rewind_is_the_agents_own_and_keeps_its_thread(editor, sandbox, agent, version):
    hosted = editor(agent, version)
    session = hosted.begin()
    for plan in ("kept", "build", "dropped"):
        hosted.do(session, plan)
    assert hosted.rewind(session, back=2)["_meta"]["acp_host/dropped"]["files"] == [
        f"{hosted.cwd}/greeting.txt"
    ]
    hosted.do(session, "instead")
    assert "#kept" in heard(sandbox)
    assert not [
        gone for gone in ("#build", "okapi", "#dropped", "<history>") if gone in heard(sandbox)
    ]
    hosted.quit()
    sandbox.cli("stop")
    assert sandbox.cli("import", "--", *command_of(agent)) == "1 session unchanged\n"
    bare = editor(agent, wrapped=False)
    assert bare.load(session).texts() == ["Done with kept.", "Done with instead."]


def test_an_agent_with_no_rewind_goes_on_from_the_cut_history(editor, sandbox):
    hosted = editor("opencode")
    session = hosted.begin()
    for plan in ("kept", "dropped"):
        hosted.do(session, plan)
    hosted.rewind(session)
    hosted.do(session, "instead")
    assert "#kept" in heard(sandbox) and "#dropped" not in heard(sandbox)


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_steer_is_in_the_log_once(editor, sandbox, agent, version):
    hosted = editor(agent, version)
    session = hosted.begin()
    turn = hosted.start_plan(session, "wait")
    eventually(Path(hosted.cwd, "waiting").exists)
    if version == 1:
        assert hosted.steer(session, "Rather #steered!") == "injected"
    else:
        hosted.start_prompt(session, "Rather #steered!")
    eventually(lambda: sql(sandbox.db, "SELECT 1 FROM acp_events WHERE kind = '_host/prompt_held'"))
    Path(hosted.cwd, "go").touch()
    assert turn.text().endswith("Done with steered.")
    hosted.quit()
    sandbox.cli("stop")
    assert sandbox.cli("import", "--", *command_of(agent)) == "1 session unchanged\n"
    said = sql(sandbox.db, "SELECT turn, text FROM acp_messages WHERE role = 'user' ORDER BY seq")
    assert said[1:] == [(1, "Rather #steered!")]


def test_what_follows_a_background_task_survives_the_editor(editor, sandbox, version):
    hosted = editor("claude", version)
    session = hosted.begin()
    hosted.do(session, "background")
    hosted.quit()
    eventually(lambda: not sql(sandbox.db, "SELECT * FROM presence"))
    assert sql(sandbox.db, "SELECT busy FROM acp_sessions") == [(1,)]
    Path(hosted.cwd, "go").touch()
    eventually(lambda: sql(sandbox.db, "SELECT * FROM acp_permissions WHERE outcome IS NULL"))
    back = editor("claude", version)
    back.load(session)
    back.wait_text("Done with woken.")
    assert Path(hosted.cwd, "woken.txt").exists()
    ended = "SELECT turn, actor IS NULL, stop_reason FROM acp_turns WHERE ended_at IS NOT NULL"
    assert eventually(lambda: sql(sandbox.db, ended)[1:]) == [(2, 1, "end_turn")]


def test_a_thread_is_not_sent_to_the_default_provider_when_its_own_is_missing(editor, sandbox):
    gateway = {"providerId": "openai", "apiType": "openai", "baseUrl": f"{sandbox.url}/gateway"}
    hosted = editor("codex")
    hosted.request("providers/set", gateway)
    hosted.do(session := hosted.begin(), "private")
    hosted.quit()
    sandbox.cli("stop")
    hosted = editor("codex")
    hosted.load(session)
    assert "not configured" in hosted.do(session, "second")["error"]["message"]
    assert "#second" not in heard(sandbox)
    hosted.request("providers/set", gateway)
    assert hosted.do(session, "third")["stopReason"] == "end_turn"
    assert sandbox.last_request["path"].startswith("/gateway") and "#private" in heard(sandbox)
