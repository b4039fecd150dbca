"""Every action on a session, from a process other than the one that runs its turn."""

import json
import sys
from contextlib import ExitStack, closing

from tests.processes.helpers import (
    host_pid,
    is_unbroken_count,
    stop_reasons,
    wait_until_held,
)
from tests.support import databases
from tests.support.databases import sql
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire


def test_a_client_joins_mid_stream_and_cancels(sharing, node, db, gate, version):
    session, owner = sharing(db, 2)
    turn = owner.start_prompt(session, ("count_until", str(gate().path)))
    owner.wait_text("9 ")
    other = node(db, version)
    other.load(session)
    other.wait_update("agent_message_chunk", since=other.mark())
    other.cancel(session)
    assert turn.stop_reason() == "cancelled"
    other.wait_text(turn.text())
    assert other.view(session).texts() == [turn.text()]
    assert is_unbroken_count(turn.text())


def test_a_host_with_many_running_turns_still_hears_of_each(node, db):
    owner, other = node(db), node(db)
    turns = [owner.start_prompt(owner.new_session(), ("say", "on"), ("hang",)) for _ in range(60)]
    session = turns[-1].params["sessionId"]
    owner.wait_text("on", session=session)
    other.load(session)
    queued = other.start_prompt(session, "next")
    wait_until_held(db, 1)
    other.cancel(session)
    assert turns[-1].stop_reason() == "cancelled" and queued.was_dropped()
    assert stop_reasons(db).count(None) == 59


def test_held_prompts_run_in_order_each_in_its_senders_process(sharing, db, gate):
    session, *clients = sharing(db, 2, 1, 2)
    held = gate()
    clients[0].start_prompt(session, held.step)
    held.wait_until_reached()
    senders, turns = [clients[i] for i in (1, 2, 0, 1)], []
    for sender in senders:
        turns.append(sender.start_prompt(session, ("pid",)))
        wait_until_held(db, len(turns))
    held.open()
    assert [turn.stop_reason() for turn in turns] == ["end_turn"] * 4
    pids = [str(sender.wire.process.pid) for sender in senders]
    for client in clients:
        client.wait_until(lambda c=client: c.view(session).texts() == pids, "every answer")


def test_prompts_sent_at_once_from_three_processes_make_one_history(sharing, db):
    session, *clients = sharing(db, 2, 2, 1)
    turns = [
        client.start_prompt(session, ("say", f"{who}:{n}"), ("flush",), ("say", "."))
        for n in range(8)
        for who, client in enumerate(clients)
    ]
    assert {turn.stop_reason() for turn in turns} == {"end_turn"}
    answers = "SELECT text FROM acp_messages WHERE role = 'agent' ORDER BY turn"
    history = [text for (text,) in sql(db, answers)]
    for who in range(3):
        assert [t for t in history if t[0] == str(who)] == [f"{who}:{n}." for n in range(8)]
    for client in clients:
        client.wait_until(lambda c=client: c.view(session).texts() == history, "the same history")


def test_a_retry_from_another_process_runs_once(sharing, db, gate):
    session, owner, other = sharing(db, 2, 2)
    held = gate()
    running = owner.start_prompt(session, held.step, idempotencyKey="running")
    held.wait_until_reached()
    assert other.start_prompt(session, "x", idempotencyKey="running").result() == running.result()
    first = other.start_prompt(session, "once", idempotencyKey="held")
    wait_until_held(db, 1)
    retry = owner.start_prompt(session, "once", idempotencyKey="held")
    held.open()
    assert retry.result() == first.result()
    first.end()
    assert owner.start_prompt(session, "once", idempotencyKey="held").result() == first.result()
    assert stop_reasons(db) == ["end_turn"] * 2


def test_held_prompts_can_be_withdrawn_or_cancelled(sharing, db):
    session, owner, other = sharing(db, 1, 1)
    turn = owner.start_prompt(session, ("say", "go"), ("hang",))
    other.wait_text("go")
    withdrawn, cancelled = other.start_prompt(session, "a"), owner.start_prompt(session, "b")
    wait_until_held(db, 2)
    withdrawn.cancel()
    assert withdrawn.was_dropped() and not cancelled.done
    other.cancel(session)
    assert cancelled.was_dropped() and turn.stop_reason() == "cancelled"
    assert other.prompt(session, "next") == "heard: next"


def test_config_title_and_calls_reach_the_running_turn(sharing, db, gate):
    session, owner, other = sharing(db, 2, 1)
    held = gate()
    turn = owner.start_prompt(session, held.step, ("report", "config"))
    held.wait_until_reached()
    options = other.configure(session, "model", "large")["configOptions"]
    assert [o["currentValue"] for o in options if o["id"] == "model"] == ["large"]
    assert other.start_configure(session, "model", "huge").error()["code"] == -32602
    other.request("session/set_title", {"sessionId": session, "title": "Renamed"})
    owner.wait_update("session_info_update", title="Renamed")
    called = other.request("_test/run", {"sessionId": session, "steps": []})
    assert called == {"pid": owner.wire.process.pid}
    held.open()
    assert json.loads(turn.text())["model"] == "large"


def test_the_first_answer_wins_and_one_dismissal_decides_nothing(sharing, db):
    session, owner, second, third = sharing(db, 2, 1, 2)
    turn = owner.start_prompt(session, ("approve", "Run it?"))
    owner.choose(owner.asked(), None)
    unanswered = third.asked()
    owner.sync()
    second.choose(second.asked(), "allow_once")
    assert turn.text() == "true"
    third.wait_withdrawn(unanswered)

    turn = owner.start_prompt(session, ("approve", "And this?"))
    for client in (second, owner, third):
        client.choose(client.asked(), None)
    assert turn.text() == "false"


def test_a_dead_processs_client_no_longer_holds_up_a_dismissal(sharing, db):
    session, owner, other = sharing(db, 2, 2)
    turn = owner.start_prompt(session, ("approve", "Run it?"))
    other.asked()
    owner.choose(owner.asked(), None)
    other.kill()
    assert turn.text() == "false"


def test_files_and_terminals_come_from_a_client_of_another_process(sharing, spawn, db):
    session, owner = sharing(db, 2)
    editor = spawn(db, 1, capabilities={"fs": {"readTextFile": True}, "terminal": True})
    editor.handlers["fs/read_text_file"] = lambda params: {"content": f"in {params['path']}"}
    editor.handlers["terminal/create"] = lambda params: {"terminalId": "t"}
    editor.handlers["terminal/output"] = lambda params: {"output": "ok", "truncated": False}
    editor.load(session)
    owner.request("session/status", {"sessionId": session})

    def ask(method, **params):
        return owner.start_prompt(session, ("request", method, params))

    assert json.loads(ask("fs/read_text_file", path="/a").text()) == {"content": "in /a"}
    assert json.loads(ask("fs/write_text_file", path="/a", content="").text()) == {"error": -32601}
    assert json.loads(ask("terminal/create", command="ls").text()) == {"terminalId": "t"}
    assert json.loads(ask("terminal/output", terminalId="t").text())["output"] == "ok"
    assert len(editor.received("terminal/create")) == 1

    turn = ask("terminal/wait_for_exit", terminalId="t")
    waiting = editor.asked("terminal/wait_for_exit")
    owner.cancel(session)
    editor.wait_withdrawn(waiting)
    assert turn.stop_reason() == "cancelled"

    turn = ask("terminal/wait_for_exit", terminalId="t")
    editor.asked("terminal/wait_for_exit")
    editor.kill()
    assert json.loads(turn.text()) == {"error": -32603}
    eventually(lambda: not sql(db, "SELECT 1 FROM inbox"), "the inbox to be emptied")


def test_only_the_last_close_in_any_process_cancels(sharing, db):
    session, owner, other = sharing(db, 2, 2)
    owner.start_prompt(session, ("say", "go"), ("hang",))
    other.wait_text("go")
    owner.request("session/close", {"sessionId": session})
    assert stop_reasons(db) == [None]
    other.request("session/close", {"sessionId": session})
    assert stop_reasons(db) == ["cancelled"]
    assert host_pid(owner)


def test_a_delete_ends_the_turn_for_everyone(sharing, node, db):
    session, owner = sharing(db, 1)
    turn = owner.start_prompt(session, ("say", "go"), ("hang",))
    owner.wait_text("go")
    stranger = node(db)
    stranger.request("session/delete", {"sessionId": session})
    assert turn.stop_reason() == "cancelled"
    assert owner.start_prompt(session, "more").error()["code"] == -32002
    assert owner.list_sessions() == stranger.list_sessions() == []


def test_work_that_falls_to_a_host_with_no_client_there_is_taken_up(sharing, node, db, status):
    """As when a session is handed to a host just after its client has left."""
    session, owner, watcher = sharing(db, 2, 2)
    bystander = node(db)
    owner.start_prompt(session, ("say", "go"), ("hang",))
    watcher.wait_text("go")
    (heir,) = (h["id"] for h in status(db)["hosts"] if h["pid"] == bystander.wire.process.pid)
    bystander.start_prompt(bystander.new_session(), ("hang",))  # so that it goes on beating
    sql(db, "UPDATE sessions SET holder = ?, epoch = epoch + 1 WHERE session_id = ?", heir, session)
    watcher.wait_update("state_update", state="idle", stopReason="error")


def test_eight_processes_open_a_new_database_together(node, db):
    clients = [node(db, None) for _ in range(8)]
    sessions = {client.initialize(2).new_session() for client in clients}
    assert {row["sessionId"] for row in clients[0].list_sessions()} == sessions
    assert len(sql(db, "SELECT * FROM alembic_version")) == 1


OPENER = """
import asyncio, sys
from acp_host import Host
from tests.support.backends import scripted

async def use(db):
    async with Host(scripted, db) as host:
        await host.store.create("/")

for line in sys.stdin:
    asyncio.run(use(line.strip()))
    print("done", flush=True)
"""


def test_eight_processes_open_twenty_new_files_together(tmp_path):
    with ExitStack() as cleanup:
        wires = [ProcessWire([sys.executable, "-c", OPENER]) for _ in range(8)]
        for wire in wires:
            cleanup.callback(wire.close)
        for number in range(20):
            db = str(tmp_path / f"{number}.db")
            for wire in wires:
                wire.send(db.encode())
            for wire in wires:
                assert wire.receive() == b"done\n", wire.stderr
            assert sql(db, "SELECT count(*) FROM acp_sessions") == [(8,)]
            assert sql(db, "SELECT count(*) FROM alembic_version") == [(1,)]


def test_hosts_start_and_write_while_an_auditor_holds_a_read_open(node, sqlite_db):
    node(sqlite_db).kill()
    with closing(databases.connect(sqlite_db)) as auditor:
        auditor.execute("BEGIN")
        auditor.execute("SELECT * FROM acp_turns").fetchall()
        for client in [node(sqlite_db, None) for _ in range(3)]:
            assert client.initialize(2).prompt(client.new_session(), "hi") == "heard: hi"
    assert stop_reasons(sqlite_db) == ["end_turn"] * 3
