"""Turns that outlive their host."""

import json
import signal
from collections import Counter

import pytest

from acp_host import Backend
from acp_host.backends.model import ModelBackend
from acp_host.host.session.resumption import digest
from tests.support.client import PERMISSION
from tests.support.databases import sql
from tests.support.model_provider import Reply
from tests.support.waiting import eventually
from tests.unattended.balancer import Balancer

pytest_plugins = ["tests.support.models"]

WORKER = "tests.unattended.agent:backend"


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").touch()
    return lambda: (tmp_path / "runs").read_text().split()


def script(*responses):
    return json.dumps([[call.split() for call in calls] for calls in responses])


def endings(db, count=1):
    def ended():
        ended = "SELECT stop_reason FROM acp_turns WHERE ended_at IS NOT NULL"
        closed = sql(db, "SELECT count(*) FROM sessions WHERE NOT busy") == [(count,)]
        return closed and [reason for (reason,) in sql(db, ended)]

    return eventually(ended, "a host to end the turns")


def said(db):
    return [text for (text,) in sql(db, "SELECT text FROM acp_messages WHERE role = 'agent'")]


@pytest.mark.parametrize("how", ["kill", "drain", "stop"])
def test_a_question_stays_the_same_and_no_tool_runs_twice(serve, db, cli, pending, runs, how):
    first = serve(db, backend=WORKER)
    client = first.join()
    client.start_prompt(client.new_session(), script(["quick a", "guarded b"], ["quick c"]))
    client.asked()
    client.wait_update("tool_call_update", status="completed")
    (before,) = pending("--db", db)
    client.close()
    assert first.kill() is None if how == "kill" else first.stop(drain=how == "drain") == 0

    serve(db, backend=WORKER)
    assert pending("--db", db) == [before]
    cli("answer", before["id"], "allow", "--db", db)
    assert endings(db) == ["end_turn"]
    assert runs() == ["a", "b", "c"]
    assert said(db) == ['done: ["ran a", "ran b", "ran c"]']
    assert sql(db, "SELECT outcome FROM acp_permissions") == [("allow_once",)]
    assert "Resumed by another host" in cli("show", before["session_id"], "--db", db).stdout
    cli("verify", "--db", db)


def test_the_model_is_told_of_a_tool_that_may_have_run(serve, db, runs, cli):
    first = serve(db, backend=WORKER)
    client = first.join()
    client.start_prompt(client.new_session(), script(["slow never"], ["quick b"]))
    eventually(runs)
    first.kill()
    serve(db, backend=WORKER)
    assert endings(db) == ["end_turn"]
    assert runs() == ["never", "b"] and "may or may not have taken effect" in said(db)[0]
    statuses = sql(db, "SELECT status FROM acp_tool_calls ORDER BY title DESC")
    assert statuses == [("interrupted",), ("completed",)]
    assert json.loads(cli("list", "--json", "--db", db).stdout)[0]["state"] == "idle"


def test_an_editor_sees_a_message_go_on_with_no_repeat(serve, sqlite_db, relay, version):
    first = serve(sqlite_db, backend=WORKER)
    with Balancer(first) as balancer:
        editor = relay(balancer.url, first.token(), version)
        turn = editor.start_prompt(editor.new_session(), '"talk"')
        editor.wait_text("the start, ")
        first.kill()
        balancer.servers = [serve(sqlite_db, backend=WORKER)]
        assert (turn.stop_reason(), turn.text()) == ("end_turn", "the start, the rest")


def test_a_real_providers_context_stays_valid_and_usage_is_whole(serve, sqlite_db, provider, model):
    first = serve(sqlite_db, backend=f"model:{model}")
    provider.script(Reply("Trying.", "Hm.", [("missing", {})]), Reply("Half ", cut="hang"), "more")
    client = first.join()
    client.start_prompt(client.new_session(), "Go")
    client.wait_text("Half")
    first.kill()
    serve(sqlite_db, backend=f"model:{model}")
    assert endings(sqlite_db) == ["end_turn"]
    assert provider.last.said[-2] == ("assistant", "Half ") and said(sqlite_db)[-1] == "more"
    ((counted,),) = sql(sqlite_db, "SELECT input_tokens FROM acp_usage")
    assert counted >= provider.requests[0].tokens + provider.last.tokens


def test_a_turn_that_kills_its_hosts_is_given_up(serve, sqlite_db, runs):
    server = serve(sqlite_db, backend=WORKER)
    client = server.join()
    client.start_prompt(client.new_session(), '"crash"')
    for _ in range(4):
        assert server.process.wait(60) == -signal.SIGKILL
        server = serve(sqlite_db, backend=WORKER)
    assert endings(sqlite_db) == ["error"] and len(runs()) == 4


@pytest.mark.parametrize("why", ["stale", "memory", "cancelled"])
def test_what_is_not_resumed(spawn, serve, sqlite_db, runs, why):
    client = spawn(sqlite_db, backend=WORKER)
    session = client.new_session(**{"_meta": {"secret": 1}} if why == "memory" else {})
    turn = client.start_prompt(session, script(["slow never"], ["quick b"]))
    eventually(runs)
    if why == "cancelled":
        client.cancel(session)
        turn.end()
    client.kill()
    serve(sqlite_db, "--unattended", 0 if why == "stale" else 600, backend=WORKER)
    assert endings(sqlite_db) == ["cancelled" if why == "cancelled" else "error"]
    assert runs() == ["never"]


def test_a_host_with_other_settings_leaves_the_turn_to_one_that_fits(serve, spawn, sqlite_db, runs):
    client, other = spawn(sqlite_db, backend=WORKER), spawn(sqlite_db)
    client.start_prompt(client.new_session(), script(["slow never"], ["quick b"]))
    eventually(runs)
    other.start_prompt(other.new_session(), ("say", "hi"), ("hang",))
    other.wait_text("hi")
    client.kill()
    other.kill()
    serve(sqlite_db, backend=WORKER, env={"OPENAI_BASE_URL": "http://127.0.0.1:1"})
    endings(sqlite_db)  # the other's, so it has looked at both
    assert runs() == ["never"]
    serve(sqlite_db, backend=WORKER)
    assert sorted(endings(sqlite_db, 2)) == ["end_turn", "error"]


def test_a_subclass_with_its_own_reply_does_not_inherit_the_hook():
    class Wrapping(ModelBackend):
        async def reply(self, turn):
            return await super().reply(turn)

    assert digest(ModelBackend(models=["openai:tiny"]))
    assert digest(Wrapping(models=["openai:tiny"])) is digest(Backend()) is None


@pytest.mark.backstop(400)
def test_fifty_sessions_through_a_rolling_restart_and_a_kill(
    serve, postgres_db, relay, runs, tmp_path
):
    nodes = [serve(postgres_db, backend=WORKER) for _ in range(2)]
    assert all(node.url for node in nodes)
    steps = ["quick", "slow one/", "quick", "slow two/", "guarded", "slow three/", "quick"]
    with Balancer(*nodes) as balancer:
        editors = [relay(balancer.url, nodes[0].token(), 1 + number % 2) for number in range(4)]
        allow = {"outcome": {"outcome": "selected", "optionId": "allow"}}
        turns = []
        for number in range(50):
            editor = editors[number % 4]
            editor.handlers[PERMISSION] = lambda _: allow
            calls = ([f"{s}{' ' * (' ' not in s)}{number}.{i}"] for i, s in enumerate(steps))
            turns.append(editor.start_prompt(editor.new_session(), script(*calls)))

        def reach(gate):
            eventually(lambda: sum(run.startswith(gate) for run in runs()) == 50, gate, 120)

        for index, gate in enumerate(["one", "two"]):
            reach(gate)
            nodes[index].process.terminate()
            eventually(lambda: nodes[index].request("GET", "/health").status_code == 503)  # noqa: B023
            (tmp_path / gate).touch()
            assert nodes[index].process.wait(60) == 0
            nodes[index] = serve(postgres_db, backend=WORKER)
            assert nodes[index].url
            balancer.servers = nodes[:]
        reach("three")
        nodes[0].kill()
        balancer.servers = nodes[1:]
        (tmp_path / "three").touch()
        assert {turn.stop_reason() for turn in turns} == {"end_turn"}
        assert all(turn.text().count("done: ") == 1 for turn in turns)
        assert sum(len(editor.received(PERMISSION)) for editor in editors) == 50

    assert set(Counter(runs()).values()) == {1} and len(runs()) == 50 * len(steps)
    cut = sql(postgres_db, "SELECT raw_input FROM acp_tool_calls WHERE status <> 'completed'")
    assert cut and all("three/" in str(given) for (given,) in cut)
