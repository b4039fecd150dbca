import os
import signal
from pathlib import Path

import pytest

from tests.processes.helpers import host_pid, wait_until_held
from tests.support.databases import sql
from tests.support.waiting import eventually


def test_status_shows_hosts_sessions_clients_and_queues(editor, node, status, cli, db):
    first, second = editor(db=db), node(db)
    session = first.new_session()
    pid = host_pid(first, session)
    first.request("session/set_title", {"sessionId": session, "title": "Red \x1b[31m"})
    second.load(session)
    first.start_prompt(session, ("approve", "Run it?"))
    second.asked()
    second.start_prompt(session, "later")
    wait_until_held(db, 1)

    report = status(db)
    background, foreground = report["hosts"]
    assert (background["pid"], background["kind"], background["clients"]) == (pid, "background", 1)
    assert foreground["pid"] == second.wire.process.pid
    (live,) = report["sessions"]
    assert (live["sessionId"], live["owner"]) == (session, background["id"])
    assert (live["state"], live["openQuestions"], live["heldPrompts"]) == ("requires_action", 1, 1)
    assert live["clients"] == {background["id"]: 1, foreground["id"]: 1}

    text = cli("status", "--db", db).stdout
    assert f"Log: {background['log']}" in text and "\x1b" not in text
    assert text.splitlines()[-1].split()[:5] == [session, "requires_action", str(pid), "2", "1"]


def test_status_tells_a_crashed_turn_from_a_running_one(node, status, gate, db):
    client, held = node(db), gate()
    client.start_prompt(client.new_session(), held.step)
    held.wait_until_reached()
    assert status(db)["sessions"][0]["state"] == "running"
    client.kill()
    eventually(lambda: status(db)["hosts"] == [], "the host's lock to go")
    assert status(db)["sessions"][0]["state"] == "interrupted"


def test_with_no_database_there_is_nothing_to_show_or_stop(cli, home):
    assert "No host is running" in cli("status").stdout
    assert "No background host" in cli("stop").stdout
    assert not list(home.rglob("*.db"))


@pytest.mark.parametrize("how", ["stop", "SIGTERM"])
def test_stopping_ends_the_turn_and_keeps_held_prompts(editor, cli, status, gate, db, how):
    client, held = editor(1, db=db), gate()
    session = client.new_session()
    pid = host_pid(client, session)
    turn = client.start_prompt(session, ("tool", "Build", held.step))
    client.start_prompt(session, "kept")
    wait_until_held(db, 1)
    if how == "stop":
        assert cli("stop", "--db", db).stdout == "Stopped 1 background host.\n"
        assert status(db)["hosts"] == []
    else:
        os.kill(pid, signal.SIGTERM)
    assert "was stopped" in turn.error()["message"]
    assert client.wire.wait() == 0
    assert sql(db, "SELECT status FROM acp_tool_calls") == [("interrupted",)]

    again = editor(1, db=db)
    again.load(session)
    again.wait_text("heard: kept")


def test_stop_leaves_other_hosts_alone(editor, node, cli, status, sqlite_db, tmp_path):
    other_db = str(tmp_path / "other.db")
    editor(), editor(env={"A_KEY": "another"})
    kept = [editor(db=other_db), node(sqlite_db)]
    said = cli("stop", "--db", sqlite_db).stdout
    assert "Stopped 2 background hosts" in said and "Left 1 host" in said and "--all" in said
    assert all(host_pid(client) for client in kept)

    assert "Stopped 1 background host" in cli("stop", "--all").stdout
    assert status(other_db)["hosts"] == []
    assert not list(Path(os.environ["XDG_RUNTIME_DIR"], "acp-host").iterdir())


def test_stop_finds_a_host_from_a_shell_with_another_runtime_folder(editor, cli, sqlite_db):
    editor()
    elsewhere = Path(os.environ["XDG_RUNTIME_DIR"], "other")
    elsewhere.mkdir()
    said = cli("stop", "--db", sqlite_db, env={"XDG_RUNTIME_DIR": str(elsewhere)}).stdout
    assert said == "Stopped 1 background host.\n"
