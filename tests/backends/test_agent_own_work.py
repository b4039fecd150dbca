"""Work that an agent begins by itself, or goes on with after a turn."""

import pytest

from acp_host.wrapping import own_work
from tests.support.client import emit, text_block
from tests.support.databases import sql
from tests.support.waiting import eventually

YES = [{"optionId": "yes", "name": "Yes", "kind": "allow_once"}]
WOKEN = emit("user_message_chunk", messageId="w", content=text_block("The build has ended"))
CLAUDES_END = emit("usage_update", used=1, size=9, _meta={"_claude/origin": {"kind": "task"}})


def busy(puppet):
    return sql(puppet.db, "SELECT busy FROM acp_sessions") == [(1,)]


def endings(puppet):
    return [row[0] for row in sql(puppet.db, "SELECT stop_reason FROM acp_turns ORDER BY turn")]


def job(agent_version, status):
    """The steps that leave a tool call running after the turn, or that end it."""
    kind = "tool_call" if agent_version == 1 and status == "in_progress" else "tool_call_update"
    running = [{"type": "tool_call", "toolCallId": "job"}] * (status == "in_progress")
    ending = {"stopReason": "end_turn"} | ({"background": running} if agent_version > 1 else {})
    return [emit(kind, toolCallId="job", title="Build", status=status), ("end", ending)]


def test_it_is_a_turn_that_counts_as_busy_and_that_stop_stops(puppet, agent_version, version, gate):
    client, held = puppet.host(version), gate()
    session = client.new_session()
    steps = [WOKEN, ("say", "Looking. "), ("until_cancelled",), ("say", "Stopped.")]
    client.prompt(session, ("later", str(held.path), *steps))
    held.open()
    client.wait_text("Looking.")
    assert busy(puppet) and "The build has ended" in client.view(session).texts("user")
    client.cancel(session)
    client.wait_text("Stopped.")
    eventually(lambda: endings(puppet) == ["end_turn", "cancelled"])
    said = sql(puppet.db, "SELECT role, text FROM acp_messages WHERE turn = 2 ORDER BY seq")
    assert said[0] == ("user", "The build has ended") and said[-1][1].endswith("Stopped.")
    assert not busy(puppet) and len(puppet.heard("session/cancel")) == 1


def test_stop_reaches_an_agent_that_has_shown_no_work(puppet, agent_version):
    client = puppet.host()
    client.cancel(client.new_session())
    eventually(lambda: puppet.heard("session/cancel"))


@pytest.mark.parametrize("ending", ["marked", "prompt", "quiet"])
def test_how_a_v1_agents_own_work_ends(puppet, shared_host, gate, ending):
    agent = {"command": puppet.command, "quiet": 0.5 if ending == "quiet" else 600}
    client, held = shared_host(puppet.db, agent=agent).join(2), gate()
    session = client.new_session()
    last = [CLAUDES_END] * (ending == "marked")
    client.prompt(session, ("later", str(held.path), WOKEN, ("say", "Done."), *last))
    held.open()
    client.wait_text("Done.")
    if ending == "prompt":
        assert client.prompt(session, "next") == "heard: next" and puppet.handed_over is None
    expected = "end_turn" if ending == "marked" else "_unreported"
    eventually(lambda: endings(puppet)[:2] == ["end_turn", expected])


def test_a_greeting_is_no_turn(puppet):
    puppet.set(greeting="Hello.")
    client = puppet.host()
    client.new_session()
    client.wait_text("Hello.")
    assert not busy(puppet) and endings(puppet) == []


@pytest.mark.parametrize(("text", "begins"), [("Done", True), ("", False)])
def test_text_long_after_a_turn_begins_one_unless_it_is_empty(text, begins):
    now, (_, chunk) = 100.0, emit("agent_message_chunk", content=text_block(text))
    activity = own_work.Activity(clock=lambda: now)
    activity.end_turn(cleanly=True)
    assert not activity.begins_work(chunk)
    now += 1
    assert activity.begins_work(chunk) == begins


def test_it_survives_the_editor(puppet, agent_version, shared_host, gate):
    host = shared_host(puppet.db, agent={"command": puppet.command})
    client, held = host.join(1), gate()
    session = client.new_session()
    after = [*job(agent_version, "completed"), WOKEN, ("say", "It passed."), CLAUDES_END]
    client.prompt(session, *job(agent_version, "in_progress"), ("later", str(held.path), *after))
    client.close()
    eventually(lambda: not sql(puppet.db, "SELECT * FROM presence"))
    assert busy(puppet)
    held.open()
    eventually(lambda: endings(puppet) == ["end_turn"] * 2 and not busy(puppet))
    replay = host.join(1).load(session)
    assert replay.texts() == ["It passed."] and replay.of("tool_call")[0]["status"] == "completed"


def test_a_background_tasks_question_outlives_its_turn(puppet, agent_version, version, gate):
    call = {"toolCallId": "job"}
    subject = {"title": "May I?", "subject": {"type": "tool_call", "toolCall": call}}
    about = {"toolCall": call} if agent_version == 1 else subject
    params = {"sessionId": "$SESSION", "options": YES, **about}
    ask = ("send", {"id": "q", "method": "session/request_permission", "params": params})
    client, held = puppet.host(version), gate()
    session = client.new_session()
    turn = client.start_prompt(session, *job(agent_version, "in_progress"), ask, held.step)
    question = client.asked()
    held.open()
    assert turn.stop_reason() == "end_turn"
    assert client.prompt(session, "meanwhile") == "heard: meanwhile"
    client.choose(question, "yes")
    eventually(lambda: '"optionId":"yes"' in (puppet.folder / "heard.jsonl").read_text())
    assert sql(puppet.db, "SELECT outcome FROM acp_permissions") == [("allow_once",)]


def test_a_later_turn_that_fails_leaves_a_background_call_running(puppet):
    client = puppet.host()
    session = client.new_session()
    client.prompt(session, *job(1, "in_progress"))
    client.prompt(session, ("fail", -32603, "No"), expect="error")
    assert busy(puppet)
    client.prompt(session, *job(1, "completed"))
    assert sql(puppet.db, "SELECT status FROM acp_tool_calls") == [("completed",)]
    assert not busy(puppet)
