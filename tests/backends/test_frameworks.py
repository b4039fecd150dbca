"""LangGraph and the OpenAI Agents SDK, behind the host."""

import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest

from acp_host import Backend, testing
from acp_host.backends.spec import load_backend
from tests.support.client import PERMISSION
from tests.support.databases import sql
from tests.support.waiting import eventually

GRAPH, AGENT = (f"tests.backends.agents.on_{name}:agent" for name in ("langgraph", "openai_agents"))
both = pytest.mark.parametrize("backend", [GRAPH, AGENT], ids=["langgraph", "openai"])


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").touch()
    return lambda: (tmp_path / "runs").read_text().split()


def heard(client, session, text):
    client.prompt(session, text)
    return json.loads(client.view(session).answers[-1])


@both
def test_it_streams_asks_and_is_cancelled(spawn, sqlite_db, backend, version, runs):
    client = spawn(sqlite_db, version, backend=backend)
    session = client.new_session()
    for choice in ("reject_once", "allow_once"):
        turn = client.start_prompt(session, "call guarded")
        question = client.asked()
        assert runs() == []
        client.choose(question, choice)
        assert turn.outcome()["usage"]["inputTokens"] == 40
    turn = client.start_prompt(session, "call hang")
    eventually(lambda: "hang" in runs())
    client.cancel(session)
    assert turn.stop_reason() == "cancelled"
    assert heard(client, session, "and?")[-3:-1] == [
        "call hang",
        "This call ended with no result, as when ",
    ]

    view = client.view(session)
    assert [entry["type"] for entry in view.entries if entry["type"] != "user"][:4] == [
        *("thought", "tool_call", "thought", "agent")
    ]
    calls = "SELECT title, status, permission FROM acp_tool_calls ORDER BY turn"
    assert sql(sqlite_db, calls) == [
        ("guarded", "failed", "reject_once"),
        ("guarded", "completed", "allow_once"),
        ("hang", "cancelled", None),
    ]
    assert runs() == ["guarded", "hang"]
    assert sql(sqlite_db, "SELECT sum(input_tokens) FROM acp_usage") == [(120,)]


@both
def test_its_memory_is_the_log(spawn, db, cli, backend):
    other = spawn(db)
    other.prompt(session := other.new_session(), "before")
    other.close()
    client = spawn(db, backend=backend)
    client.load(session)
    assert heard(client, session, "key hunter2") == ["before", "key hunter2"]
    client.prompt(session, "dropped")
    fork = client.request("session/fork", client.setup_params(session))["sessionId"]
    client.rewind(session)
    assert heard(client, session, "kept") == ["before", "key hunter2", "kept"]
    assert heard(client, fork, "forked") == ["before", "key hunter2", "dropped", "forked"]
    client.kill()

    cli("redact", session, "--yes", "--db", db, input="hunter2")
    assert "hunter2" not in cli("export", "--all", "--db", db).stdout
    client = spawn(db, backend=backend)
    client.load(session)
    assert heard(client, session, "last") == ["before", "key [redacted]", "kept", "last"]


@pytest.mark.parametrize("tool", ["guarded", "asking"])
def test_an_interrupt_survives_a_restart(spawn, sqlite_db, runs, tool):
    client = spawn(sqlite_db, backend=GRAPH)
    client.start_prompt(session := client.new_session(), f"call {tool}")
    client.asked()
    client.kill()
    client = spawn(sqlite_db, backend=GRAPH)
    client.load(session)
    client.choose(client.asked(), "allow_once")
    client.wait_update("state_update", stopReason="end_turn")
    assert runs() == [tool] and len(client.received(PERMISSION)) == 1
    assert sql(sqlite_db, "SELECT status, permission FROM acp_tool_calls") == [
        ("completed", "allow_once")
    ]


def test_a_node_that_was_running_is_not_run_again_and_a_form_is_a_form(spawn, sqlite_db, runs):
    client = spawn(sqlite_db, backend=GRAPH)
    client.start_prompt(session := client.new_session(), "call hang")
    eventually(runs)
    client.kill()
    client = spawn(sqlite_db, backend=GRAPH, capabilities={"elicitation": {"form": {}}})
    client.load(session)
    client.wait_update("state_update", stopReason="error")
    assert runs() == ["hang"] and sql(sqlite_db, "SELECT status FROM acp_tool_calls") == [
        ("interrupted",)
    ]
    turn = client.start_prompt(session, "call named")
    client.answer(
        client.asked("elicitation/create"), {"action": "accept", "content": {"answer": "Ada"}}
    )
    assert json.loads(turn.text())[-1] == "Ada"


def test_a_call_that_finished_beside_a_cancelled_one_keeps_its_result(spawn, sqlite_db):
    client = spawn(sqlite_db, backend=GRAPH)
    turn = client.start_prompt(session := client.new_session(), "call nested hang")
    client.wait_update("tool_call_update", status="completed")
    eventually(
        lambda: sql(sqlite_db, "SELECT 1 FROM events WHERE body LIKE '%tool_call_id%nested%'")
    )
    client.cancel(session)
    turn.end()
    _, finished, cut, _ = heard(client, session, "and?")
    assert finished == '["inner"]' and "no result" in cut


@pytest.mark.anyio
async def test_parallel_nodes_stream_a_message_each():
    from langchain_core.language_models import GenericFakeChatModel
    from langgraph.graph import START, MessagesState, StateGraph

    from acp_host.backends.langgraph import LangGraphBackend

    graph, texts = StateGraph(MessagesState), ["a b c d e f", "1 2 3 4 5 6"]
    for text in texts:

        async def node(state, text=text):
            return {"messages": [await GenericFakeChatModel(messages=iter([text])).ainvoke("")]}

        graph.add_node(text, node).add_edge(START, text)
    async with testing.connect(LangGraphBackend(graph)) as client:
        said = [e.text for e in (await client.prompt("go")).entities if e.type == "agent_message"]
    assert sorted(said) == sorted(texts)


@pytest.mark.anyio
async def test_the_checkpointer_passes_langgraphs_conformance_tests():
    from langgraph.checkpoint.conformance import checkpointer_test, validate

    from acp_host.backends.langgraph.saver import LogSaver

    class Reloading(LogSaver):
        """Reads from the log alone."""

        async def aget_tuple(self, config):
            return await (await LogSaver.load(self._turn)).aget_tuple(config)

    async def reply(turn):
        async def make():
            yield await Reloading.load(turn)

        results = (await validate(checkpointer_test("log")(make))).results
        await turn.say(
            json.dumps({n: [r.tests_passed, r.failures] for n, r in results.items() if r.detected})
        )

    async with testing.connect(reply) as client:
        results = json.loads((await client.prompt("go")).text)
    assert len(results) == 5 and all(passed for passed, _ in results.values())
    assert [failure for _, failures in results.values() for failure in failures] == []


@dataclass
class Point:
    x: float


def test_values_come_back_and_a_log_cannot_name_a_function(tmp_path):
    from acp_host.backends.langgraph import values

    value = {"$": [Point(float("inf")), {1: b"\xff"}, {2}, datetime.now(UTC)], "blob": "text"}
    assert values.decode(json.loads(json.dumps(values.encode(value)))) == value
    values.decode({"$": 0, "of": ["os", "mkdir", str(tmp_path / "made")]})
    assert not (tmp_path / "made").exists()


@pytest.mark.anyio
async def test_the_log_grows_with_the_conversation_and_not_its_square(sqlite_db):
    from langgraph.graph import START, MessagesState, StateGraph

    from acp_host.backends.langgraph import LangGraphBackend

    graph = StateGraph(MessagesState).add_node("say", lambda _: {"messages": [("ai", "x" * 500)]})
    backend = LangGraphBackend(graph.add_edge(START, "say"))
    assert isinstance(backend, Backend)
    async with testing.connect(backend, db=sqlite_db) as client:
        for _ in range(40):
            assert (await client.prompt("y" * 500)).text == "x" * 500
    sizes = dict(sql(sqlite_db, "SELECT turn, sum(length(body)) FROM events GROUP BY turn"))
    assert sizes[40] < 1.2 * sizes[4]


def test_an_unnamed_graph_is_named_after_where_it_is_served():
    from acp_host.backends.langgraph import LangGraphBackend
    from tests.backends.agents.on_langgraph import agent

    assert load_backend(GRAPH).name == GRAPH
    assert LangGraphBackend(agent).name == "test_frameworks"
    assert load_backend("examples.counting_graph:graph").name == "counter"


@pytest.mark.anyio
async def test_no_turn_is_traced_unless_that_is_asked_for(request):
    import agents

    from acp_host.backends.openai_agents import OpenAIAgentsBackend
    from tests.backends.agents.on_openai_agents import agent

    agents.set_trace_processors([recorder := Mock()])  # in place of the one that uploads
    agents.set_tracing_disabled(False)
    request.addfinalizer(lambda: agents.set_tracing_disabled(True))
    for config, is_traced in [(None, False), (agents.RunConfig(), True)]:
        async with testing.connect(OpenAIAgentsBackend(agent, run_config=config)) as client:
            assert (await client.prompt("hi")).text == '["hi"]'
        assert bool(recorder.method_calls) == is_traced


def test_no_framework_is_imported_unless_it_is_used(sqlite_db):
    program = (
        "import sys; from acp_host.cli.options import make_host; "
        f"make_host({sqlite_db!r}, 'model:openai:m', ()); "
        "print(sys.modules.keys() & {'langgraph', 'langchain_core', 'agents', 'pydantic_ai'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
