"""The commands in docs/auditing.md and docs/retention.md."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig

from tests.support.databases import is_postgres, postgres_program, sql
from tests.support.logs import exported, imported, problems, write
from tests.support.needs import ROOT, require
from tests.support.updates import chunk, turn
from tests.support.waiting import eventually

MANUAL = "".join((ROOT / "docs" / page).read_text() for page in ("auditing.md", "retention.md"))


def example(start):
    (line,) = re.findall(rf"^{start} .*", MANUAL, re.MULTILINE)
    return line


def test_a_backup_of_a_live_database_is_whole(db, spawn, tmp_path, request):
    def run(name, url=""):
        program, *arguments = shlex.split(example(name).replace("$ACP_HOST_DB", url))
        found = postgres_program(program) if url else shutil.which(program)
        subprocess.run([require(found, f"{name} is missing"), *arguments], cwd=tmp_path, check=True)

    client = spawn(db)
    client.prompt(client.new_session(), "Keep this")
    kept = exported(db)
    if is_postgres(db):
        run("pg_dump", db)
        with request.getfixturevalue("postgres_cluster").database() as copy:
            run("pg_restore", copy)
            assert (exported(copy), problems(copy)) == (kept, [])
    else:
        run('sqlite3 sessions.db "VACUUM')
        client.prompt(client.new_session(), "Not this")
        client.kill()  # which leaves its WAL behind
        run('sqlite3 sessions.db ".restore')
        assert (exported(db), problems(db)) == (kept, [])
        assert sql(db, "PRAGMA journal_mode") == [("wal",)]


def test_the_manuals_commands_run(sqlite_db, cli, tmp_path):
    write(sqlite_db, "sess_example", turn("Hello", chunk("Good day, key-one and key-two")))
    before, secrets = exported(sqlite_db), ["key-one", "key-two"]
    for line in re.findall(r"^acp-host (.*)", MANUAL, re.MULTILINE):
        command, *redirection = re.split(" ([<>]) ", line)
        given = secrets.pop() if "<" in redirection else ""
        env = {"ACP_HOST_DB": sqlite_db}
        done = cli(*shlex.split(command), input=given, env=env, cwd=tmp_path)
        if ">" in redirection:
            assert done.stdout == before
    assert not secrets
    for name in ("session.md", "session.html"):
        assert "Good day" in (tmp_path / name).read_text()
    assert imported(str(tmp_path / "copy.db"), before) == ["unchanged"]
    assert sql(sqlite_db, "SELECT session_id FROM acp_purges") == [("sess_example",)]


def test_the_log_is_shipped_to_a_file_across_a_restart(sqlite_db, tmp_path):
    path = f"{sysconfig.get_path('scripts')}:{os.defpath}"
    env = os.environ | {"ACP_HOST_DB": sqlite_db, "PATH": path}
    shipped, cursor = tmp_path / "events.jsonl", tmp_path / "feed.cursor"

    def lines():
        return [json.loads(line) for line in shipped.read_text().split("\n")[:-1]]

    def has_shipped(session):
        last = cursor.exists() and lines()[-1]
        return last and (last["session_id"], last["cursor"]) == (
            session,
            cursor.read_text().strip(),
        )

    for session in ("first", "second"):
        write(sqlite_db, session, turn("Hello"))
        with subprocess.Popen(example("exec"), shell=True, env=env, cwd=tmp_path) as shipper:
            try:
                eventually(lambda session=session: has_shipped(session), "the events")
            finally:
                shipper.kill()
    logged = sql(sqlite_db, "SELECT session_id, seq FROM acp_events ORDER BY session_id, seq")
    assert [(line["session_id"], line["seq"]) for line in lines()] == logged
    (shown,) = re.findall(r'^{"cursor".*', MANUAL, re.MULTILINE)
    assert json.loads(shown).keys() == lines()[0].keys()
