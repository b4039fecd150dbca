"""Turns that outlive the editor, and the life of the host that runs them."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes.helpers import (
    host_pid,
    is_unbroken_count,
    paused_between_commits,
    quit_editor,
)
from tests.support.client import initialize_params, text_block
from tests.support.databases import sql
from tests.support.processes import ACP_HOST
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire


def socket_folder():
    return Path(os.environ["XDG_RUNTIME_DIR"], "acp-host")


def line(id, method, params):
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}) + "\n"


def test_an_answer_is_still_arriving_when_the_editor_is_back(editor, gate, version):
    first, end = editor(version), gate()
    session = first.new_session()
    first.start_prompt(session, ("count_until", str(end.path)), ("say", "done"))
    first.wait_text("9 ")
    quit_editor(first)

    second = editor(version)
    second.load(session)
    second.wait_update("agent_message_chunk", since=second.mark())
    end.open()
    second.wait_text("done")
    (text,) = second.view(session).texts()
    assert is_unbroken_count(text.removesuffix("done"))


def test_a_pending_permission_is_asked_again(editor, version):
    first = editor(version)
    session = first.new_session()
    first.start_prompt(session, ("approve", "Run it?"))
    first.asked()
    quit_editor(first)

    second = editor(version)
    second.load(session)
    second.choose(second.asked(), "allow_once")
    second.wait_text("true")
    assert second.prompt(session, "next") == "heard: next"


def test_an_editor_with_new_settings_follows_the_old_hosts_turn(editor, gate):
    first, end = editor(env={"A_KEY": "old"}), gate()
    session = first.new_session()
    first.start_prompt(session, end.step, ("variable", "A_KEY"))
    end.wait_until_reached()
    quit_editor(first)

    second = editor(env={"A_KEY": "new"})
    second.load(session)
    held = second.start_prompt(session, ("variable", "A_KEY"))
    end.open()
    assert held.text() == '["old", "old"]["new", "new"]'


@pytest.mark.parametrize("death", ["pipes close", "relay is killed"])
def test_the_host_notices_a_dead_editor_with_a_v1_prompt_open(editor, status, gate, death):
    owner, held = editor(1), gate()
    session = owner.new_session()
    with subprocess.Popen(
        owner.wire.process.args, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=owner.cwd
    ) as relay:
        prompt = {"sessionId": session, "prompt": [text_block(json.dumps([held.step]))]}
        relay.stdin.write(line(1, "initialize", initialize_params(1)).encode())
        relay.stdin.write(line(2, "session/resume", owner.setup_params(session)).encode())
        relay.stdin.write(line(3, "session/prompt", prompt).encode())
        relay.stdin.close()
        held.wait_until_reached()
        assert status()["hosts"][0]["clients"] == 2
        relay.stdout.close() if death == "pipes close" else relay.kill()
        eventually(lambda: status()["hosts"][0]["clients"] == 1, "the host to notice")
    assert status()["sessions"][0]["state"] == "running"


def test_piped_requests_are_answered_after_the_input_ends(editor, gate):
    client, held = editor(1), gate()
    turn = client.start_prompt(client.new_session(), held.step, ("say", "late"))
    client.wire.end_input()
    held.wait_until_reached()
    held.open()
    assert turn.text() == "late"
    assert client.wire.wait() == 0
    assert client.wire.stderr == ""


def test_large_messages_pass_both_ways(editor):
    editor()
    client = editor()
    text = "é😀 " * 3_000_000
    assert client.prompt(client.new_session(), text) == f"heard: {text}"


def test_a_backends_output_goes_to_the_log(editor, status):
    client = editor()
    assert client.prompt(client.new_session(), ("noise",), ("say", "clean")) == "clean"
    log = Path(status()["hosts"][0]["log"])
    assert all(f"noise from {s}" in log.read_text() for s in ("print", "descriptor", "a child"))
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_a_long_log_is_set_aside(editor, tmp_path):
    log = tmp_path / "long.log"
    log.write_bytes(b"x" * 9_000_000)
    editor(2, "--log-file", log.name)
    eventually(lambda: log.stat().st_size < 1000, "the log to be cut")
    assert (tmp_path / "long.log.1").stat().st_size > 9_000_000


def test_no_process_is_left_after_the_work_and_the_idle_time(editor, gate, offspring, sqlite_db):
    client, held = editor(1, "--idle", 0), gate()
    client.start_prompt(client.new_session(), held.step, ("say", "finished alone"))
    held.wait_until_reached()
    quit_editor(client)
    held.open()
    eventually(lambda: not offspring.alive(), "the host to exit")
    assert sql(sqlite_db, "SELECT stop_reason FROM acp_turns") == [("end_turn",)]
    assert list(socket_folder().iterdir()) == []


def test_an_abandoned_turn_does_not_keep_the_host(editor, offspring, sqlite_db):
    client = editor(1, "--idle", 0.1, "--wait", 0.1)
    client.start_prompt(client.new_session(), ("approve", "Anyone?"), ("hang",))
    client.asked()
    quit_editor(client)
    eventually(lambda: not offspring.alive(), "the host to exit")
    assert sql(sqlite_db, "SELECT stop_reason FROM acp_turns") == [("cancelled",)]


def test_editors_that_come_as_hosts_go_are_all_served(editor):
    for _ in range(6):
        client = editor(2, "--idle", 0)
        assert client.prompt(client.new_session(), "hi") == "heard: hi"
        quit_editor(client)


def test_racing_starts_give_one_host(editor, status):
    clients = [editor(None) for _ in range(6)]
    assert len({host_pid(client.initialize(2)) for client in clients}) == 1
    assert [host["clients"] for host in status()["hosts"]] == [6]


def test_a_killed_host_is_reported_and_replaced(editor, gate):
    first, held = editor(), gate()
    session = first.new_session()
    killed = host_pid(first, session)
    first.start_prompt(session, ("tool", "Build", held.step))
    held.wait_until_reached()
    os.kill(killed, signal.SIGKILL)
    assert first.wire.wait() == 1
    assert "ended unexpectedly" in first.wire.stderr and "host.log" in first.wire.stderr

    second = editor()
    assert [call["status"] for call in second.load(session).of("tool_call")] == ["failed"]
    assert host_pid(second, session) != killed
    assert len(list(socket_folder().glob("*.host"))) == 1


def test_a_frozen_host_is_passed_over(editor, cli, sqlite_db, status):
    frozen = host_pid(editor())
    with paused_between_commits(frozen, sqlite_db):
        assert host_pid(editor()) != frozen
        assert [host["answering"] for host in status()["hosts"]] == [False, True]
        assert f"process {frozen}" in cli("stop", "--db", sqlite_db, status=1).stderr


def test_the_host_is_outside_the_editors_process_tree(editor):
    client = editor()
    pid, relay = host_pid(client), client.wire.process.pid
    parent = subprocess.check_output(["ps", "-o", "ppid=", "-p", str(pid)])
    assert relay not in (int(parent), os.getsid(pid), os.getpgid(pid))


def test_the_socket_is_the_users_alone(editor):
    editor()
    (socket,) = socket_folder().glob("*.host")
    assert [stat.S_IMODE(p.stat().st_mode) for p in (socket, socket.parent)] == [0o600, 0o700]

    socket_folder().chmod(0o755)
    error = editor(None).start("initialize", initialize_params(1)).error()
    socket_folder().chmod(0o700)
    assert "nobody else can enter" in error["message"]


def test_secrets_reach_neither_the_hosts_arguments_nor_a_file(editor, postgres_db, home, offspring):
    db = postgres_db.replace("postgres@", "postgres:hunter2@")
    host_pid(editor(db=db, env={"A_KEY": "hunter2"}))
    files = [p for top in (home, socket_folder()) for p in top.rglob("*") if p.is_file()]
    assert any(file.name == "host.log" for file in files)
    assert not any(b"hunter2" in file.read_bytes() for file in files)
    assert not any("hunter2" in command for command in offspring.alive().values())


@pytest.mark.parametrize(
    ("source", "reason", "exit_code"),
    [
        ("import no_such_library", "No module named 'no_such_library'", 2),
        ("1 / 0", "ZeroDivisionError", 1),
        ("import os; os.write(2, b'last words'); os._exit(3)", "last words", 1),
        ("async def reply(turn): ...", "is not a database", 1),
    ],
)
def test_the_editor_is_told_why_a_host_cannot_start(editor, tmp_path, source, reason, exit_code):
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    client = editor(None, backend="mine:reply", db="notes.txt")
    assert reason in client.start("initialize", initialize_params(1)).error()["message"]
    assert client.wire.wait() == exit_code
    assert reason in client.wire.stderr


def test_reaching_a_running_host_imports_next_to_nothing(editor, tmp_path):
    first = editor()

    def imports(*arguments):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *arguments],
            input=line(1, "initialize", initialize_params(1)),
            capture_output=True,
            text=True,
            cwd=tmp_path,
            check=True,
        )
        return done.stdout, {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}

    script = "from acp_host.__main__ import main; main()"
    output, loaded = imports("-c", script, *first.wire.process.args[len(ACP_HOST) :])
    assert json.loads(output)["result"]["protocolVersion"] == 1
    foreign = {name for name in loaded - imports("-c", "")[1] if not name.startswith("acp_host")}
    assert foreign <= {"_blake2", "_socket", "select"}


def test_in_process_leaves_no_background_host(connect, sqlite_db, status):
    wire = ProcessWire([*ACP_HOST, "stdio", "--db", sqlite_db], {"ACP_HOST_IN_PROCESS": "1"})
    connect(wire)
    assert [host["pid"] for host in status()["hosts"]] == [wire.process.pid]
