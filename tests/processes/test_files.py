"""The database's files and the host's socket, when people move, replace or remove them."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from acp_host.store.opening import open_database
from tests.processes.helpers import host_pid, quit_editor
from tests.support import logs, processes
from tests.support.databases import sql
from tests.support.needs import require
from tests.support.updates import chunk
from tests.support.waiting import eventually


def prompts(db):
    return [text for (text,) in sql(str(db), "SELECT text FROM acp_messages WHERE role = 'user'")]


@pytest.mark.parametrize("how", ["file moved", "folder moved", "deleted", "replaced"])
def test_nothing_is_acknowledged_into_a_file_that_is_gone(editor, tmp_path, how):
    db, moved = tmp_path / "data" / "s.db", tmp_path / "moved" / "s.db"
    client = editor(db=str(db))
    session = client.new_session()
    client.prompt(session, "before")
    if how == "file moved":
        moved.parent.mkdir()
        db.rename(moved)
    elif how == "folder moved":
        db.parent.rename(moved.parent)
    elif how == "deleted":
        shutil.rmtree(db.parent)
    else:
        logs.write(str(tmp_path / "other.db"), "other")
        (tmp_path / "other.db").rename(db)
    assert (
        "was moved, deleted or replaced" in client.start_prompt(session, "lost").error()["message"]
    )

    again = editor(db=str(db))
    again.prompt(again.new_session(), "after")
    assert prompts(db) == ["after"] and logs.problems(str(db)) == []
    if "moved" in how:
        assert prompts(moved) == ["before"] and logs.problems(str(moved)) == []


@pytest.mark.parametrize("put_back", [shutil.copyfile, os.replace])
def test_a_backup_is_restored_under_an_idle_host(
    editor, status, cli, sqlite_db, tmp_path, put_back
):
    client, backup = editor(), str(tmp_path / "backup.db")
    session = client.new_session()
    client.prompt(session, "kept")
    sql(sqlite_db, "VACUUM INTO ?", backup)
    client.prompt(session, "undone")
    quit_editor(client)
    eventually(lambda: not Path(f"{sqlite_db}-wal").exists(), "the idle host to let go")
    put_back(backup, sqlite_db)

    client = editor()
    assert client.load(session).texts() == ["heard: kept"]
    client.prompt(session, "new")
    assert prompts(sqlite_db) == ["kept", "new"] and logs.problems(sqlite_db) == []
    assert host_pid(client) in [host["pid"] for host in status()["hosts"]]
    assert "Stopped" in cli("stop", "--db", sqlite_db).stdout


def test_stop_finds_a_host_that_the_database_does_not_list(editor, cli, sqlite_db):
    client = editor()
    sql(sqlite_db, "DELETE FROM hosts")
    assert "Stopped 1" in cli("stop", "--db", sqlite_db).stdout
    assert client.wire.wait() == 0


def test_a_host_whose_socket_was_removed_listens_again(editor, cli, status, sqlite_db):
    editor()
    shutil.rmtree(Path(os.environ["XDG_RUNTIME_DIR"], "acp-host"))
    eventually(lambda: status()["hosts"][0]["answering"], "a new socket")
    assert "Stopped 1" in cli("stop", "--db", sqlite_db).stdout


def test_stop_fails_while_a_host_is_out_of_reach(editor, cli, sqlite_db):
    runtime = Path(os.environ["XDG_RUNTIME_DIR"], "login")
    runtime.mkdir()
    pid = host_pid(editor(env={"XDG_RUNTIME_DIR": str(runtime)}))
    runtime.rename(runtime.with_name("gone"))
    runtime.touch()
    done = cli("stop", "--db", sqlite_db, status=1)
    assert f"process {pid}" in done.stderr and "No background host" not in done.stdout
    os.kill(pid, signal.SIGTERM)


def test_only_a_writer_makes_checkpoints(sqlite_db):
    """SQLite's own would race other processes' commits, which can corrupt the file."""
    with open_database(sqlite_db) as database:
        for transaction in (database.read, database.write):
            with transaction() as conn:
                assert conn.exec_driver_sql("PRAGMA wal_autocheckpoint").scalar() == 0
        logs.write(sqlite_db, "s", *([chunk("x" * 500_000, str(n))] for n in range(40)))
        assert Path(f"{sqlite_db}-wal").stat().st_size < 8_000_000 < Path(sqlite_db).stat().st_size


FILL_AND_PURGE = """
import shutil, sys
from acp_host import StoreError
from tests.support import logs, processes, updates
db = sys.argv[1]
logs.write(db, "kept", updates.turn("innocent"))
try:
    logs.write(db, "big", *([updates.chunk("filler " * 30_000)] for _ in range(1000)))
except StoreError as error:
    print(error)
processes.run_cli("purge", "big", "--yes", "--db", db)
logs.write(db, "after", updates.turn("more"))
print(logs.problems(db), shutil.disk_usage(db).free > 15_000_000)
"""


def test_purge_frees_a_disk_that_is_full(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    require(shutil.which("unshare"), "unshare is missing")
    script = 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$1" -c "$2" "$0/s.db"'
    done = processes.run([*private, "sh", "-c", script, tmp_path, sys.executable, FILL_AND_PURGE])
    assert "disk is full" in done.stdout and done.stdout.endswith("[] True\n"), done.stderr
