"""SIGTERM, and the relay that hides it from an editor."""

import itertools
import random

import pytest

from tests.processes.helpers import is_unbroken_count, let_pass, wait_until_held
from tests.support.client import PERMISSION, counted
from tests.support.databases import sql
from tests.support.waiting import eventually
from tests.unattended.balancer import Balancer


def begin_to_drain(server):
    server.process.terminate()
    eventually(lambda: server.request("GET", "/health").status_code == 503)


def test_a_turn_finishes_and_the_next_runs_elsewhere(serve, db, relay, version, gate):
    old, new, held = serve(db), serve(db), gate()
    with Balancer(old) as balancer:
        editor = relay(balancer.url, old.token(), version)
        session = editor.new_session()
        first = editor.start_prompt(session, ("say", "one "), held.step, ("pid",))
        held.wait_until_reached()
        balancer.servers = [old, new]
        begin_to_drain(old)
        second = editor.start_prompt(session, ("pid",))
        wait_until_held(db, 1)
        held.open()
        assert (first.stop_reason(), first.text()) == ("end_turn", f"one {old.process.pid}")
        assert second.stop_reason() == "end_turn" and old.process.wait(60) == 0
        assert editor.view(session).texts() == [f"one {old.process.pid}", str(new.process.pid)]
        assert len(editor.view(session).texts("user")) == (2 if version == 2 else 0)
        assert editor.prompt(session, "still here") == "heard: still here"


def test_a_turn_that_cannot_finish_ends_as_the_time_runs_out(serve, sqlite_db):
    server = serve(sqlite_db, "--drain", 8)
    client, idle = server.join(), server.join()
    turn = client.start_prompt(client.new_session(), ("say", "hi"), ("hang",))
    client.wait_text("hi")
    begin_to_drain(server)
    idle.wait_ended()
    assert "was stopped" in turn.outcome()["error"]["message"]
    assert server.process.wait(60) == 0


def test_it_exits_even_if_the_backend_will_not_stop(serve, sqlite_db, gate):
    server, held = serve(sqlite_db, "--drain", 1), gate()
    client = server.join()
    client.start_prompt(client.new_session(), held.stubborn_step)
    held.wait_until_reached()
    assert server.stop(drain=True) == 1


@pytest.mark.parametrize("seed", [1, 2])
def test_cuts_at_any_byte_leave_no_gap_or_repeat(serve, sqlite_db, relay, version, seed):
    server, chance = serve(sqlite_db), random.Random(seed)
    with Balancer(server) as balancer:
        editor = relay(balancer.url, server.token(), version)
        editor.handlers[PERMISSION] = lambda _: {
            "outcome": {"outcome": "selected", "optionId": "allow"}
        }
        session = editor.new_session()
        budgets = (chance.randrange(200, 6000) for _ in range(14))
        balancer.budgets = itertools.chain.from_iterable([each, 9000] for each in budgets)
        balancer.cut()
        steps = [("count", 0, 5), ("tool", "T", ("approve", "Go?")), ("count", 5, 9), ("flush",)]
        for _ in range(6):
            turns = [editor.start_prompt(session, *steps) for _ in range(2)]
            assert [turn.stop_reason() for turn in turns] == ["end_turn"] * 2
        assert balancer.connections > 4
        view = editor.view(session)
        assert "".join(view.texts()) == f"{counted(0, 5)}true{counted(5, 9)}" * 12
        assert [call["status"] for call in view.of("tool_call")] == ["completed"] * 12
        assert len(editor.received(PERMISSION)) == 12
        assert len(editor.updates(session, kind="tool_call")) == (12 if version == 1 else 0)
        assert len(view.texts("user")) == (12 if version == 2 else 0)


def test_what_the_editor_does_while_the_host_is_away_takes_effect(
    serve, sqlite_db, relay, version, gate
):
    server, held = serve(sqlite_db), gate()
    with Balancer(server) as balancer:
        editor = relay(balancer.url, server.token(), version)
        asking, moot, counting = (editor.new_session() for _ in range(3))
        turn = editor.start_prompt(asking, ("approve", "Go?"))
        question = editor.asked()
        editor.start_prompt(moot, ("approve", "And this?"))
        other = editor.asked()
        endless = editor.start_prompt(counting, ("count_until", str(held.path)))
        editor.wait_text("10 ", session=counting)
        balancer.servers = []
        balancer.cut()
        editor.choose(question, "allow_once")
        editor.cancel(counting)
        colleague = server.join()
        colleague.resume(moot)
        colleague.choose(colleague.asked(), "reject_once")
        colleague.wait_text("false")
        balancer.servers = [server]
        assert turn.text() == "true" and endless.stop_reason() == "cancelled"
        assert is_unbroken_count(endless.text())
        editor.wait_withdrawn(other)
        assert len(editor.received(PERMISSION)) == 2


def test_the_relay_gives_up_in_the_end(serve, sqlite_db, relay):
    server = serve(sqlite_db)
    editor = relay(server.url, server.token(), 1, "--reconnect", "0.3")
    turn = editor.start_prompt(editor.new_session(), ("say", "hi"), ("hang",))
    editor.wait_text("hi")
    server.kill()
    assert "Cannot connect" in turn.error()["message"] and editor.wire.wait() == 1


def test_waiting_for_a_person_is_not_unattended_work(serve, sqlite_db, cli, pending):
    server = serve(sqlite_db, "--unattended", 0.2)
    client = server.join()
    client.start_prompt(client.new_session(), ("approve", "Go?"), ("hang",))
    client.asked()
    client.close()
    let_pass(1.5)
    cli("answer", pending("--db", sqlite_db)[0]["id"], "allow", "--db", sqlite_db)
    eventually(lambda: sql(sqlite_db, "SELECT 1 FROM acp_turns WHERE stop_reason = 'cancelled'"))
    assert sql(sqlite_db, "SELECT outcome FROM acp_permissions") == [("allow_once",)]


def test_but_it_has_a_limit_of_its_own(serve, sqlite_db):
    client = serve(sqlite_db, "--wait", 0.2).join()
    client.start_prompt(client.new_session(), ("approve", "Go?"))
    client.asked()
    client.close()
    eventually(lambda: sql(sqlite_db, "SELECT 1 FROM acp_turns WHERE stop_reason = 'cancelled'"))
