"""Nodes on PostgreSQL, through lost connections and restarts of the server."""

from contextlib import closing

import pytest

from tests.processes.backends import SPEC
from tests.processes.helpers import is_unbroken_count, let_pass, paused, stop_reasons
from tests.support import databases
from tests.support.databases import Cluster, sql
from tests.support.servers import WIRES
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def server():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def url(server):
    with server.database() as url:
        yield url


def drop_connections(url):
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    assert sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")


@pytest.mark.parametrize("mishap", ["dropped connections", "restart"])
def test_a_waiting_turn_survives(sharing, server, url, mishap):
    session, owner, other = sharing(url, 2, 2)
    turn = owner.start_prompt(session, ("approve", "Run it?"))
    question = other.asked()
    owner.choose(owner.asked(), None)
    server.restart(crash=True) if mishap == "restart" else drop_connections(url)
    let_pass(3)  # longer than a host without its lock is given
    other.choose(question, "allow_once")
    assert (turn.text(), turn.stop_reason()) == ("true", "end_turn")


def test_an_answer_and_a_cancel_given_during_an_outage_arrive(sharing, server, url):
    session, owner, other = sharing(url, 2, 2)
    second = owner.new_session()
    other.load(second)
    hanging = owner.start_prompt(second, ("say", "go"), ("hang",))
    asking = owner.start_prompt(session, ("approve", "Run it?"))
    other.wait_text("go")
    question = other.asked()
    server.stop()
    try:
        other.choose(question, "allow_once")
        other.cancel(second)
        assert "database failed" in other.start("session/list").error()["message"]
    finally:
        server.start()
    assert asking.text() == "true"
    assert hanging.stop_reason() == "cancelled"


def test_a_crash_mid_stream_loses_nothing_that_was_sent(sharing, server, url, gate):
    session, owner, other = sharing(url, 1, 2)
    turn = owner.start_prompt(session, ("count_until", str(gate().path)))
    other.wait_text("9 ")
    server.stop(crash=True)
    try:
        assert "could not be saved" in turn.error()["message"]
    finally:
        server.start()
    other.wait_update("state_update", state="idle", stopReason="error")
    assert other.prompt(session, "again") == "heard: again"
    owner.wait_text("heard: again")
    logged = sql(url, "SELECT text FROM acp_messages WHERE role = 'agent' ORDER BY turn")
    assert owner.view(session).texts() == other.view(session).texts() == [t for (t,) in logged]
    assert is_unbroken_count(logged[0][0])


def test_a_transaction_left_open_by_a_paused_owner_is_ended(sharing, url):
    session, owner, other = sharing(url, 2, 2, options=("--lease", 1))
    owner.start_prompt(session, ("say", "go"), ("hang",))
    other.wait_text("go")
    with paused(owner.wire.process.pid), closing(databases.connect(url)) as its_transaction:
        its_transaction.execute("BEGIN; UPDATE sessions SET head = head")
        assert other.prompt(session, "mine now") == "heard: mine now"


def test_three_nodes_through_a_kill_a_pause_and_a_restart(
    serve, connect, server, url, gate, tmp_path
):
    effects = tmp_path / "effects"
    nodes = [serve(url, "--lease", 2, backend=SPEC) for _ in range(3)]
    token = nodes[0].token()
    first, second, third = clients = [
        connect(WIRES["websocket"](node.url, token), version)
        for node, version in zip(nodes, (2, 1, 2), strict=True)
    ]
    session = first.new_session()
    second.load(session), third.load(session)

    def stream_from(client, name):
        since, forever = third.mark(), ("count_until", str(gate().path))
        turn = client.start_prompt(session, ("tool", name, ("record", str(effects), name), forever))
        third.wait_text("9 ", since)
        return turn, since

    def wait_for_failure(since):
        third.wait_update("state_update", since, state="idle", stopReason="error")

    _, since = stream_from(first, "killed")
    nodes[0].process.kill()
    wait_for_failure(since)

    turn, since = stream_from(second, "paused")
    with paused(nodes[1].process.pid):
        wait_for_failure(since)
    assert turn.stop_reason() == "error"

    turn, since = stream_from(third, "restarted")
    server.restart(crash=True)
    wait_for_failure(since)
    eventually(lambda: stop_reasons(url) == ["error"] * 3, "the turn's end to be recorded")

    assert second.start_prompt(session, "last").stop_reason() == "end_turn"
    third.wait_text("heard: last")
    chunks = "SELECT text FROM acp_messages WHERE role = 'agent' ORDER BY turn"
    log = [text for (text,) in sql(url, chunks)]
    assert len(log) == 4 and all(map(is_unbroken_count, log[:3]))
    assert second.view(session).answers == third.view(session).answers == log
    for client in clients:
        assert "".join(log).startswith("".join(client.view(session).answers))
    assert effects.read_text().split() == ["killed", "paused", "restarted"]
    assert sql(url, "SELECT status FROM acp_tool_calls") == [("interrupted",)] * 3
