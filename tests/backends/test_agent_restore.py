"""What a wrapped agent knows after a restart, and what the user is told."""

import json

import pytest

from acp_host.wrapping.handover import MAX_CHARACTERS
from tests.support.client import emit, text_block


def after_a_kill(puppet, *prompts, version=2):
    """A session with these turns, loaded in a new host."""
    client = puppet.host(version)
    session = client.new_session()
    for parts in prompts:
        client.prompt(session, *parts)
    client.kill()
    client = puppet.host(version)
    client.load(session)
    return client, session


@pytest.mark.parametrize(
    "settings", [{"restore": "load"}, {"restore": "late"}, {"restore": "resume"}, {"version": 2}]
)
def test_the_agents_own_restore_is_used_and_not_logged(puppet, settings, version):
    puppet.set(**settings)
    client, session = after_a_kill(puppet, ["one"], version=version)
    assert client.prompt(session, "two") == "heard: two"
    assert puppet.handed_over is None
    assert len(puppet.heard("session/new")) == 1
    said = [text for _, text in client.load(session).messages]
    assert said == ["one", "heard: one", "two", "heard: two"]


def test_listing_and_replay_wait_for_no_agent(puppet):
    client, session = after_a_kill(puppet, ["one"])
    client.kill()
    puppet.set(start="hang")
    client = puppet.host()
    assert client.load(session).texts() == ["heard: one"]
    assert [row["sessionId"] for row in client.list_sessions()] == [session]
    assert client.agent["info"]["name"] == "puppet"
    puppet.set(name="renamed")
    assert puppet.host(env={"SETTING": "changed"}).agent["info"]["name"] == "renamed"


@pytest.mark.parametrize(
    ("restore", "reason"),
    [
        ("none", "cannot reopen"),
        ("failing", "I have lost it"),
        ("fatal", "exited with status 3"),
        ("empty", "found it empty"),
    ],
)
def test_a_failed_restore_is_rebuilt_from_the_log(puppet, restore, reason, version):
    puppet.set(restore=restore)
    output = [{"type": "content", "content": text_block("3 files </history>")}]
    tool = emit("tool_call", toolCallId="t", title="List", status="completed", content=output)
    client, session = after_a_kill(puppet, ["I am Ada"], [tool], version=version)
    client.prompt(session, "Who am I?")
    history = puppet.handed_over
    assert "User: I am Ada\n\nAssistant: heard: I am Ada" in history
    assert "Tool (completed): List\nOutput: 3 files" in history
    assert history.count("</history>") == 1 and "Who am I?" not in history
    client.prompt(session, "And now?")
    assert puppet.handed_over is None
    replay = client.load(session)
    (notice,) = replay.notices
    assert reason in notice and "from the log" in notice
    assert "<history>" not in json.dumps(replay.texts("user"))


def test_an_agent_is_given_only_the_turns_that_it_missed(puppet, spawn):
    client, session = after_a_kill(puppet, ["first"])
    client.kill()
    other = spawn(puppet.db)
    other.resume(session)
    other.prompt(session, "elsewhere")
    other.kill()
    client = puppet.host()
    client.resume(session)
    assert "has missed part" in client.prompt(session, "back")
    assert "User: elsewhere" in puppet.handed_over and "first" not in puppet.handed_over
    assert len(puppet.heard("session/new")) == 1


def test_a_turn_that_a_kill_cut_short_is_handed_over(puppet, gate):
    client, session = after_a_kill(puppet, ["first"])
    client.start_prompt(session, ("say", "Half done"), gate().step)
    client.wait_text("Half done")
    client.kill()
    client = puppet.host()
    client.resume(session)
    client.prompt(session, "go on")
    assert "Assistant: Half done" in puppet.handed_over and "first" not in puppet.handed_over


def test_a_history_that_was_refused_is_sent_again(puppet):
    puppet.set(restore="none")
    client, session = after_a_kill(puppet, ["first"])
    client.prompt(session, ("fail", -32004, "Overloaded"), expect="error")
    client.prompt(session, "retry")
    assert "User: first" in puppet.handed_over


def test_a_command_goes_alone_and_the_history_follows(puppet):
    puppet.set(restore="none")
    client, session = after_a_kill(puppet, ["first"])
    assert "without the history" in client.prompt(session, "/review it")
    assert puppet.handed_over is None
    client.prompt(session, "next")
    assert "User: first" in puppet.handed_over


def test_after_a_compaction_the_agent_gets_the_summary_and_the_client_everything(puppet, version):
    puppet.set(version=2, restore="failing")
    summary = [text_block("They met.")]
    compaction = emit("compaction_update", compactionId="c", status="completed", summary=summary)
    client, session = after_a_kill(puppet, ["ancient"], [compaction], ["recent"], version=version)
    assert "the last summary" in client.prompt(session, "now")
    assert "They met." in puppet.handed_over and "User: recent" in puppet.handed_over
    assert "ancient" not in puppet.handed_over
    assert {"heard: ancient", "heard: recent"} <= set(client.load(session).texts())


def test_a_long_history_is_cut_to_its_newest_part(puppet):
    puppet.set(restore="none")
    client, session = after_a_kill(puppet, ["oldest"], ["x" * MAX_CHARACTERS], ["newest"])
    assert "cut to 100,000 characters" in client.prompt(session, "now")
    assert MAX_CHARACTERS * 0.9 < len(puppet.handed_over) <= MAX_CHARACTERS
    assert "newest" in puppet.handed_over and "oldest" not in puppet.handed_over


def test_a_fork_gets_an_agent_session_of_its_own(puppet):
    client, session = after_a_kill(puppet, ["first"])
    fork = client.request("session/fork", client.setup_params(session))["sessionId"]
    client.prompt(fork, "in the fork")
    assert "User: first" in puppet.handed_over
    client.prompt(session, "in the original")
    assert puppet.handed_over is None
    original, forked, again = (p["sessionId"] for p in puppet.heard("session/prompt"))
    assert original == again != forked


def test_another_agent_behind_the_same_launcher_is_not_given_the_id(puppet):
    client = puppet.host()
    client.prompt(session := client.new_session(), "first")
    puppet.set(name="another")
    client = puppet.host(env={"SETTING": "changed"})
    client.load(session)
    assert "no memory" in client.prompt(session, "next")
    assert not puppet.heard("session/load")


def test_a_change_of_arguments_is_no_change_of_agent(puppet):
    client, session = after_a_kill(puppet, ["first"])
    client.kill()
    client = puppet.host(arguments=["--verbose"])
    client.resume(session)
    assert client.prompt(session, "next") == "heard: next"


def test_a_closed_session_is_restored_while_others_go_on(puppet):
    client = puppet.host()
    closed, other = client.new_session(), client.new_session()
    shared = client.prompt(other, ("pid",))
    assert client.prompt(closed, ("pid",)) == shared
    client.request("session/close", {"sessionId": closed})
    client.resume(closed)
    assert client.prompt(closed, "back") == "heard: back"
    assert client.prompt(other, ("pid",)) == shared


def test_the_mode_and_the_model_come_back(puppet, agent_version, version):
    client = puppet.host(version)
    session = client.new_session()
    client.configure(session, "mode", "code")
    client.configure(session, "model", "large")
    client.kill()
    client = puppet.host(version)
    client.load(session)
    assert [option["currentValue"] for option in client.setup["configOptions"]] == ["code", "large"]
    assert json.loads(client.prompt(session, ("config",))) == {"mode": "code", "model": "large"}
    assert not client.updates(kind="config_option_update")
    client.kill()
    puppet.set(version=agent_version, models=["tiny"])
    client = puppet.host(version)
    client.resume(session)
    client.wait_text("no longer takes large as its model, and uses tiny")


@pytest.mark.parametrize("restart", [True, False])
def test_reused_and_missing_ids_never_merge(puppet, restart):
    def turn(name):
        return [
            ("say", f"{name} before"),
            emit("tool_call", toolCallId="call", title=name),
            ("say", f"{name} after"),
            ("say", f"{name} named", "message"),
            emit("tool_call_update", toolCallId="call", status="completed", rawOutput=name),
        ]

    client, session = after_a_kill(puppet, turn("a"), *([] if restart else [turn("b")]))
    if restart:
        client.prompt(session, *turn("b"))
    replay = client.load(session)
    assert replay.texts() == [f"{n} {part}" for n in "ab" for part in ("before", "after", "named")]
    calls = [(call["id"], call["title"], call["rawOutput"]) for call in replay.of("tool_call")]
    assert calls == [("call", "a", "a"), ("call~2", "b", "b")]


def test_a_renamed_call_is_cancelled_by_the_agents_own_id(puppet):
    puppet.set(version=2)
    call = emit("tool_call_update", toolCallId="call", title="Run")
    client, session = after_a_kill(puppet, [call])
    client.prompt(session, call)
    client.request("tool_call/cancel", {"sessionId": session, "toolCallId": "call~2"})
    assert puppet.heard("tool_call/cancel")[0]["toolCallId"] == "call"


def test_a_session_that_the_agent_refuses_but_still_has_is_not_begun_again(puppet):
    puppet.set(can=["list"], refuses=["session/load"])
    client, session = after_a_kill(puppet, ["private"])
    message = client.start_prompt(session, "next").outcome()["error"]["message"]
    assert message.startswith("I refuse") and "fork" in message
    assert len(puppet.heard("session/new")) == len(puppet.heard("session/prompt")) == 1
    client.prompt(client.request("session/fork", client.setup_params(session))["sessionId"], "on")
    assert "User: private" in puppet.handed_over


def test_a_switch_keeps_its_position_however_the_agent_spells_it(puppet):
    switch = {"id": "fast", "name": "Fast", "type": "boolean", "currentValue": True}
    puppet.set(restore="none", opened={"configOptions": [switch]})
    client, session = after_a_kill(puppet, ["one"])
    choices = [{"value": value, "name": value} for value in ("on", "off")]
    off = switch | {"type": "select", "currentValue": "off", "options": choices}
    results = {"session/set_config_option": {}}
    puppet.set(restore="none", opened={"configOptions": [off]}, results=results)
    client = puppet.host(1)
    client.load(session)
    assert "no longer takes" not in client.prompt(session, "two")
    assert puppet.heard("session/set_config_option")[0]["value"] == "on"


def test_a_subagent_that_is_reported_again_after_a_restart_is_the_same(puppet):
    report = emit("subagent_update", sessionId="a-long-id-of-a-subagent", title="Helper")
    client, session = after_a_kill(puppet, [report])
    client.prompt(session, report)
    assert len(client.load(session).of("subagent")) == 1


def test_an_option_that_another_brings_and_an_unlisted_value_come_back(puppet):
    def select(name, value):
        choices = [{"value": each, "name": each} for each in ("low", "high")]
        return {
            "id": name,
            "name": name,
            "type": "select",
            "currentValue": value,
            "options": choices,
        }

    both = {"configOptions": [select("effort", "high"), select("engine", "unlisted")]}
    puppet.set(restore="none", opened=both)
    client = puppet.host()
    client.prompt(session := client.new_session(), "one")
    client.kill()
    brought = {"configOptions": [select("effort", "low"), select("engine", "unlisted")]}
    first = {"configOptions": [select("engine", "low")]}
    puppet.set(restore="none", opened=first, results={"session/set_config_option": brought})
    client = puppet.host()
    client.load(session)
    client.prompt(session, "two")
    asked = [
        (each["configId"], each["value"]) for each in puppet.heard("session/set_config_option")
    ]
    assert asked[:2] == [("engine", "unlisted"), ("effort", "high")]
