"""Agents written on the official SDKs, in both versions, against clients of both."""

import sys
from itertools import pairwise

import pytest

from acp_host.backends.agent import SdkAgent, WrappedAgent
from acp_host.testing import connect as connect_in_memory
from tests.support.needs import ROOT
from tests.support.processes import stdio_command
from tests.support.wires import ProcessWire

MODULES = {1: "tests.backends.agents.on_sdk", 2: "tests.backends.agents.on_sdk_v2"}


def agent_command(sdk, version, request):
    if sdk == "typescript":
        return ["node", str(request.getfixturevalue("node_dir") / "agent.mjs"), str(version)]
    return [sys.executable, "-m", MODULES[version]]


def converse(client):
    session = client.new_session()
    client.configure(session, "model", "large")
    turn = client.start_prompt(session, "work")
    client.choose(client.asked(), "allow_once")
    assert turn.text() == "You said yes"
    turn = client.start_prompt(session, "wait")
    client.wait_text("waiting")
    client.cancel(session)
    assert (turn.stop_reason(), turn.text()) == ("cancelled", "waiting, stopped")
    assert client.prompt(session, "hello") == "large heard: hello"
    return session


@pytest.mark.parametrize("agent_version", [1, 2], ids=["agent-v1", "agent-v2"])
@pytest.mark.parametrize("sdk", ["python", "typescript", "in-process"])
def test_a_conversation_outlives_a_kill(sdk, agent_version, version, spawn, sqlite_db, request):
    def start():
        if sdk == "in-process":
            return spawn(sqlite_db, version, backend=f"{MODULES[agent_version]}:Agent")
        command = agent_command(sdk, agent_version, request)
        return spawn(sqlite_db, version, "--", *command, backend=None)

    client = start()
    session = converse(client)
    client.kill()

    client = start()
    replay = client.load(session)
    assert replay.messages == [
        *[("user", "work"), ("thought", "Hmm"), ("agent", "You said yes")],
        *[("user", "wait"), ("agent", "waiting, stopped")],
        *[("user", "hello"), ("agent", "large heard: hello")],
    ]
    assert [(c["title"], c["status"]) for c in replay.of("tool_call")] == [
        ("Edit a.txt", "completed")
    ]
    assert replay.plans["main"][0]["content"] == "Edit"
    answer = client.prompt(session, "again")
    assert "large heard: " in answer
    assert "User: work" in answer and "Assistant: You said yes" in answer
    assert len(client.load(session).notices) == 1


@pytest.mark.parametrize("sdk", ["python", "typescript"])
def test_a_v1_client_shows_the_same_with_and_without_the_host(sdk, connect, sqlite_db, request):
    command = agent_command(sdk, 1, request)
    shown = []
    for each in (command, stdio_command(sqlite_db, "--", *command, backend=None)):
        client = connect(ProcessWire(each), 1)
        session = converse(client)
        view = client.view(session)
        # An editor shows its own prompt after each response, which ends the message before it.
        ends = [0, *(at for at, frame in enumerate(client.frames) if "result" in frame)]
        messages = [client.view(session, *span).messages for span in pairwise(ends)]
        (question,) = client.received("session/request_permission")
        del question["params"]["sessionId"]
        calls = view.of("tool_call")
        options = client.setup["configOptions"]
        shown.append((messages, calls, view.plans, question["params"], options))
    assert shown[0] == shown[1]


@pytest.mark.parametrize("example", ["sdk_agent", "wrapped_agent"])
def test_the_examples_keep_their_sessions(example, connect, tmp_path):
    wrapped = [sys.executable, "-m", MODULES[1]] if example == "wrapped_agent" else []
    command = [sys.executable, ROOT / "examples" / f"{example}.py", *wrapped]
    client = connect(ProcessWire(command, cwd=tmp_path))
    session = client.new_session()
    answer = client.prompt(session, "hello")
    assert answer == ("small heard: hello" if wrapped else "HELLO")
    client.kill()
    assert connect(ProcessWire(command, cwd=tmp_path)).load(session).texts() == [answer]


def test_the_manuals_example_runs(connect, tmp_path):
    manual = (ROOT / "docs" / "agents.md").read_text()
    program = manual.split("```python\n")[1].split("```")[0]
    env = {"PYTHONPATH": str(ROOT / "examples")}
    client = connect(ProcessWire([sys.executable, "-c", program], env, cwd=tmp_path))
    assert client.prompt(client.new_session(), "hello") == "HELLO"


@pytest.mark.anyio
async def test_an_agent_that_cannot_be_made_gives_its_reason():
    def make():
        raise KeyError("no model")

    async with connect_in_memory(SdkAgent(make)) as client:
        with pytest.raises(Exception, match=r"make could not be started: .*no model"):
            await client.new_session()


def test_the_wrong_kind_of_argument_is_refused():
    with pytest.raises(TypeError, match="class"):
        SdkAgent(object())
    with pytest.raises(ValueError, match="list"):
        WrappedAgent("agent --acp")
