"""Tool calls: from real MCP servers, and from an embedder's own agent."""

import json
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.test import TestModel as CannedModel

from acp_host import Turn
from acp_host.backends.model import ModelBackend
from acp_host.backends.model.content import identifier
from acp_host.host.api.secrets import Redactor
from tests.support.client import PERMISSION
from tests.support.model_provider import Reply
from tests.support.models import KEY, KIT, MODELS, TOKEN, error_of, unasked
from tests.support.needs import ROOT
from tests.support.processes import ACP_HOST
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire

pytest_plugins = ["tests.support.models"]

CHAT = MODELS["chat"]
STUCK = {**KIT, "args": ["-c", "import time; open('started', 'w'); time.sleep(600)"]}


def add(a, b):
    return "kit__add", {"a": a, "b": b}


def statuses(client, session):
    return [call["status"] for call in client.view(session).of("tool_call")]


def test_each_call_asks_until_it_is_always_allowed(hosted, provider, version, tmp_path):
    kit = {name: value for name, value in KIT.items() if version == 2 or name != "type"}
    client = hosted(CHAT, version)
    session = client.new_session(mcpServers=[kit])
    for number, choice in enumerate(["reject_once", None, "allow_once", "allow_always"]):
        twice = choice == "allow_always"
        provider.script(Reply(calls=[add(number, 0)] * (1 + twice)), "done")
        turn = client.start_prompt(session, "Add")
        request = client.asked()
        assert f"{number}+0" not in "".join(map(Path.read_text, tmp_path.glob("runs")))
        client.choose(request, choice)
        assert turn.stop_reason() == "end_turn"

    assert statuses(client, session) == ["failed"] * 2 + ["completed"] * 3
    call = client.view(session).of("tool_call")[2]
    assert (call["title"], call["rawInput"]) == ("kit: add", {"a": 2, "b": 0})
    assert call["content"][0]["content"]["text"] == call["rawOutput"] == "sum 2"
    assert "did not allow" in provider.last.results[0]
    assert len(client.received(PERMISSION)) == 4
    client.close()

    client = hosted(CHAT, version)
    client.load(session, mcpServers=[kit])
    provider.script(Reply(calls=[add(4, 0), ("kit__fail", {})]))
    turn = client.start_prompt(session, "Again")
    client.choose(client.asked(), "reject_once")
    assert turn.stop_reason() == "end_turn"
    assert len(client.received(PERMISSION)) == 1
    assert (tmp_path / "runs").read_text().split() == ["2+0", "3+0", "3+0", "4+0"]


def test_a_cancel_mid_question_or_mid_tool_leaves_a_valid_context(
    hosted, provider, model, tmp_path
):
    client = hosted(model)
    session = client.new_session(mcpServers=[KIT])
    for allowed in (False, True):
        provider.script(Reply(thought="Wait.", calls=[("kit__hang", {})]))
        turn = client.start_prompt(session, "Hang")
        request = client.asked()
        if allowed:
            client.choose(request, "allow_once")
            eventually((tmp_path / "hung").exists)
        client.cancel(session)
        assert turn.stop_reason() == "cancelled"

    client.configure(session, "mode", "auto")
    provider.script(Reply(calls=[add(1, 1)]))
    client.prompt(session, "Add")
    assert statuses(client, session) == ["cancelled", "cancelled", "completed"]
    assert ["no result" in text for text in provider.last.results] == [True, True, False]


def test_failing_tools_and_servers_do_not_end_the_session(hosted, provider):
    client = hosted(CHAT)
    missing = {**KIT, "name": "gone", "command": "/nonexistent/server"}
    session = unasked(client, mcpServers=[missing, KIT])
    calls = [("kit__fail", {}), ("made_up", {}), ("kit__add", {"a": "one"}), ("kit__die", {})]
    provider.script(*(Reply(calls=[call]) for call in calls), "done", Reply(calls=[add(1, 1)]))
    client.prompt(session, "Break things")
    client.prompt(session, "Add")

    assert statuses(client, session) == ["failed"] * 4 + ["completed"]
    failed, unknown, _, died, added = provider.last.results
    assert "out of paper" in failed and "made_up" in unknown and "dying with" in died
    assert added == "sum 2"
    (notice,) = client.view(session).notices
    assert "gone did not start" in notice


def test_no_credential_is_stored_logged_or_shown(spawn, provider, http_kit, sqlite_db, tmp_path):
    code = "import os, sys; sys.exit('bad token ' + os.environ['KIT_TOKEN'])"
    broken = {**KIT, "name": "broken", "args": ["-c", code]}
    client = spawn(sqlite_db, backend=f"model:{','.join(MODELS.values())}")
    session = unasked(client, mcpServers=[KIT, http_kit, broken])
    for server, received in (("kit", TOKEN), ("web", f"Bearer {TOKEN}")):
        provider.script(Reply(calls=[(f"{server}__credentials", {})]))
        client.prompt(session, "Show them")
        assert (tmp_path / "credentials").read_text() == received
        assert provider.last.results[-1] == "mine is [hidden]; the provider's is None"
    provider.script(Reply(calls=[("kit__die", {})]))
    client.prompt(session, "Die")
    for model in MODELS.values():
        client.configure(session, "model", model)
        for status, echo in ((401, f"{KEY}, or {KEY[:14]}***"), (403, KEY)):
            provider.script(Reply(status=status, error=f"Incorrect API key: {echo}"))
            assert "refused the key" in error_of(client.start_prompt(session, "Hi"))["message"]
            provider.replies.clear()
    client.kill()

    assert "bad token [hidden]" in client.view(session).notices[0]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("sessions.db*") if path.is_file())
    assert b"Show them" in stored and b"planted" not in stored
    assert "planted" not in json.dumps(client.frames)
    assert client.wire.stderr == ""


def test_ordinary_settings_are_not_taken_for_credentials():
    secrets = Redactor()
    plain = {"MODE": "production", "ROOT": "/home/me/a/long/path", "SITE": "https://a.example/b"}
    hidden = {"PASS": "hunter2", "X": "0123456789abcdef", "DB": "postgresql://me:p%40ssword@db/x"}
    secrets.add_credentials([*plain.items(), *hidden.items()])
    assert secrets.clean(plain) == plain
    assert secrets.clean("hunter2 0123456789abcdef p@ssword") == " ".join(["[hidden]"] * 3)


def test_tool_names_suit_every_provider_and_stay_apart():
    names = [identifier(name) for name in ("a.b", "a b", "a_b", "x" * 70, "x" * 71, "")]
    assert len(set(names)) == 6
    assert all(name.isidentifier() and len(name) <= 64 for name in names)


@pytest.fixture
def agent():
    agent = Agent(deps_type=Turn, system_prompt="Be brief.", instructions="Be kind.")

    @agent.tool
    def where(context: RunContext[Turn]) -> dict:
        return {"cwd": context.deps.cwd}

    @agent.tool_plain(requires_approval=True)
    def launch() -> str:
        return "launched"

    @agent.tool_plain
    def dump() -> str:
        return "line " * 1500

    @agent.tool_plain
    def crash() -> str:
        raise RuntimeError(f"oops {KEY}")

    return agent


def embedding(agent, **settings):
    return ModelBackend(agent, models=[CHAT], deps=lambda turn: turn, **settings)


def test_an_agent_keeps_its_prompts_tools_and_approvals(hosted, provider, agent):
    client = hosted(embedding(agent, trusted_tools=["where"]))
    session = client.new_session()
    provider.script(Reply(calls=[("where", {})]))
    client.prompt(session, "Where?")
    assert client.view(session).of("tool_call")[0]["rawOutput"] == {"cwd": client.cwd}

    for mode, choice in (("ask", "allow_once"), ("auto", "reject_once"), ("auto", "allow_once")):
        client.configure(session, "mode", mode)
        provider.script(Reply(calls=[("launch", {})]))
        turn = client.start_prompt(session, "Launch")
        client.choose(client.asked(), choice)
        assert turn.stop_reason() == "end_turn"
    assert statuses(client, session) == ["completed", "completed", "failed", "completed"]
    for request in provider.requests:
        assert request.system.count("Be brief.") == request.system.count("Be kind.") == 1


def test_a_tool_that_raises_ends_only_its_turn(hosted, provider, agent, caplog):
    client = hosted(embedding(agent))
    session = unasked(client)
    provider.script(Reply(calls=[("crash", {})]))
    assert error_of(client.start_prompt(session, "Go"))["message"] == "RuntimeError: oops [hidden]"
    assert "in crash" in caplog.text and KEY not in caplog.text
    assert client.prompt(session, "Again") == "ok"


def test_a_loop_of_calls_is_stopped(hosted, provider, agent):
    client = hosted(embedding(agent, max_requests=3))
    provider.script(*[Reply(calls=[("where", {})])] * 5)
    client.prompt(unasked(client), "Loop", expect="max_turn_requests")
    assert len(provider.requests) == 3


def test_a_turn_that_fills_the_context_is_compacted_and_goes_on(hosted, provider, agent):
    provider.window = 2000
    client = hosted(embedding(agent, context_window=2000))
    session = unasked(client)
    provider.script(*[Reply(calls=[("dump", {})])] * 2, "done")

    assert client.prompt(session, "Dump twice") == "done"
    first, second = (text for _, text in provider.last.said)
    assert f"SUMMARY-{len(provider.summaries)}" in first and second == "Dump twice"
    view = client.view(session)
    assert len(view.of("compaction")) == 2
    assert [call["rawOutput"] for call in view.of("tool_call")] == ["line " * 1500] * 2


def test_an_embedder_offers_models_of_their_own(hosted):
    models = [CannedModel(custom_output_text=name, model_name=name) for name in ("one", "two")]
    client = hosted(ModelBackend(Agent(), models=models))
    session = client.new_session()
    assert client.prompt(session, "Which?") == "one"
    client.configure(session, "model", "test:two")
    assert client.prompt(session, "Which?") == "two"


def test_a_server_that_never_answers_can_be_cancelled_and_is_ended(hosted, offspring, tmp_path):
    client = hosted(CHAT)
    session = client.new_session(mcpServers=[STUCK])
    turn = client.start_prompt(session, "Hi")
    eventually((tmp_path / "started").exists)
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"
    client.request("session/close", {"sessionId": session})
    eventually(lambda: not offspring.alive())


def test_a_stuck_server_does_not_outlive_a_killed_host(spawn, provider, sqlite_db, offspring):
    client = spawn(sqlite_db, backend=f"model:{CHAT}")
    client.start_prompt(client.new_session(mcpServers=[STUCK]), "Hi")
    eventually(Path(client.cwd, "started").exists)
    client.kill()
    eventually(lambda: not offspring.alive())


def test_the_background_host_uses_each_editors_key(connect, provider, sqlite_db, cli):
    command = [*ACP_HOST, "stdio", "--db", sqlite_db, "--backend", f"model:{CHAT}"]
    for key in ("the-first-key", "the-second-key"):
        client = connect(ProcessWire(command, {"OPENAI_API_KEY": key}))
        client.prompt(client.new_session(), "Hi")
        assert provider.last.headers["authorization"] == f"Bearer {key}"
    cli("stop", "--db", sqlite_db)


class City(BaseModel):
    name: str


def test_structured_output_is_said_as_json(hosted, provider):
    client = hosted(ModelBackend(Agent(output_type=City), models=[CHAT]))
    session = client.new_session()
    provider.script(*[Reply("Here:", calls=[("final_result", {"name": "Paris"})])] * 2)
    for _ in range(2):
        client.prompt(session, "Which?")
    assert client.view(session).texts() == ["Here:", '{"name":"Paris"}'] * 2
    assert ("assistant", '{"name":"Paris"}') in provider.last.said


def test_the_example(connect, provider, tmp_path):
    (tmp_path / "notes.txt").touch()
    command = [sys.executable, ROOT / "examples/pydantic_ai_agent.py"]
    client = connect(ProcessWire(command, cwd=tmp_path))
    provider.script(Reply(calls=[("list_files", {}), ("add_note", {"text": "milk"})]), "Noted")
    turn = client.start_prompt(client.new_session(), "Remember the milk")
    client.choose(client.asked(), "allow_once")

    assert turn.text() == "Noted"
    assert "notes.txt" in provider.last.results[0]
    assert (tmp_path / "notes.txt").read_text() == "milk\n"
    assert client.wire.stderr == ""


def test_a_steer_is_in_the_next_request_after_the_tools_result(hosted, provider, model):
    client = hosted(model)
    session = client.new_session(mcpServers=[KIT])
    provider.script(Reply(calls=[add(1, 2)]), "done")
    turn = client.start_prompt(session, "Add")
    request = client.asked()
    assert client.steer(session, "In French") == "injected"
    client.choose(request, "allow_once")
    assert turn.text() == "done" and len(provider.requests) == 2
    assert [item[0] for item in provider.last.items][-2:] == ["result", "user"]
    assert provider.last.said[-1] == ("user", "In French")
