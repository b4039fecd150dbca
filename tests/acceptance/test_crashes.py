"""A host that is killed, and a database that stops taking writes."""

import contextlib
import resource
from pathlib import Path

import pytest

from tests.support.client import PERMISSION, counted
from tests.support.databases import is_postgres, sql, tables
from tests.support.needs import require
from tests.support.waiting import eventually


def recover(client, session, db):
    """Load a session whose host was killed, and wait until its last turn has been ended."""
    client.load(session)
    unfinished = "SELECT 1 FROM acp_turns WHERE session_id = ? AND ended_at IS NULL"
    eventually(lambda: not sql(db, unfinished, session))


def wait_until_logged(db, text):
    eventually(lambda: text in repr(sql(db, "SELECT * FROM acp_events")))


def tool_turn(effects, pause, pause_at):
    """A turn with two tools, which stops for good at the pause of this number."""
    pauses = iter([[("flush",), pause] if number == pause_at else [] for number in range(7)])

    def tool(name):
        return ("tool", name, *next(pauses), ("record", str(effects), name), *next(pauses))

    start = [*next(pauses), ("think", "hmm"), ("say", "Starting."), *next(pauses)]
    return [*start, tool("one"), *next(pauses), tool("two"), ("say", "never reached")]


def test_a_kill_after_each_event_loses_nothing_and_repeats_nothing(spawn, db, gate, tmp_path):
    client = spawn(db)
    expected = [  # Tools that have run, and the status of each call afterwards.
        ([], []),
        ([], []),
        ([], ["failed"]),
        (["one"], ["failed"]),
        (["one"], ["completed"]),
        (["one"], ["completed", "failed"]),
        (["one", "two"], ["completed", "failed"]),
    ]
    for pause_at, (ran, statuses) in enumerate(expected):
        session, pause, effects = client.new_session(), gate(), tmp_path / f"effects-{pause_at}"
        effects.touch()
        client.start_prompt(session, *tool_turn(effects, pause.step, pause_at))
        pause.wait_until_reached()
        client.kill()
        seen = client.view(session)
        pause.open()

        client = spawn(db)
        recover(client, session, db)
        assert client.prompt(session, "go on") == "heard: go on"
        view = client.view(session)
        assert view.messages[: len(seen.messages)] == seen.messages
        assert view.texts()[:-1] == ["Starting."] * (pause_at > 0)
        assert [call["status"] for call in view.of("tool_call")] == statuses
        assert client.load(session).entries == view.entries
        assert effects.read_text().split() == ran
        turns = sql(
            db, "SELECT stop_reason FROM acp_turns WHERE session_id = ? ORDER BY turn", session
        )
        assert turns == [("error",), ("end_turn",)]


def test_a_kill_at_full_speed_loses_no_chunk_that_a_client_saw(spawn, db, version):
    client = spawn(db, version)
    session = client.new_session()
    for frames in (10, 3000, 20000):
        turn = client.start_prompt(session, ("count", 0, 10**12))
        client.find(lambda _: True, turn.since + frames)
        client.kill()
        [seen] = client.view(session, turn.since).texts()

        client = spawn(db, version)
        saved = client.load(session).answers[-1]
        assert saved.startswith(seen)
        assert saved == counted(0, len(saved.split()))
        assert client.prompt(session, "go on").endswith("heard: go on")


def test_an_interrupted_turn_is_closed_once_however_often_it_is_loaded(spawn, db):
    client = spawn(db)
    session = client.new_session()
    client.start_prompt(session, ("tool", "build", ("approve", "Go?")))
    client.asked()
    client.kill()

    client = spawn(db)
    client.load(session)
    ended = client.wait_update("state_update", state="idle")
    assert ended["stopReason"] == "error"
    assert ended["error"]["message"]
    client.kill()

    client = spawn(db)
    assert [call["status"] for call in client.load(session).of("tool_call")] == ["failed"]
    client.prompt(session, "go on")
    assert client.received(PERMISSION) == []
    events = sql(db, "SELECT * FROM acp_events WHERE kind = 'tool_call_update'")
    assert sum("failed" in repr(event) for event in events) == 1


def kill_with_a_held_prompt(client, db):
    session = client.new_session()
    client.start_prompt(session, ("hang",)).result()
    client.start_prompt(session, "still wanted", idempotencyKey="key")
    wait_until_logged(db, "still wanted")
    client.kill()
    return session


def test_a_replay_tells_v1_of_a_crash_with_no_number_to_resume_from(spawn, sqlite_db):
    client = spawn(sqlite_db)
    session = client.new_session()
    client.start_prompt(session, ("say", "half"), ("hang",))
    client.wait_text("half")
    client.kill()
    client = spawn(sqlite_db, 1, capabilities={"_meta": {"acp_host/seq": True}})
    assert client.load(session).notices[0].startswith("Interrupted")
    assert not [frame for frame in client.received("session/update") if "_meta" in frame["params"]]


def test_a_recent_held_prompt_runs_once_after_a_kill(spawn, db):
    session = kill_with_a_held_prompt(spawn(db), db)
    client = spawn(db)
    client.load(session)
    retry = client.start_prompt(session, "still wanted", idempotencyKey="key")
    client.prompt(session, "last")
    view = client.view(session)
    assert view.texts() == ["heard: still wanted", "heard: last"]
    assert view.of("user")[1]["id"] == retry.result()["messageId"]


def test_an_old_held_prompt_expires_and_its_text_is_shown(spawn, db, version):
    session = kill_with_a_held_prompt(spawn(db), db)
    client = spawn(db, version, "--unattended", 0.001)
    client.load(session)
    client.wait_text("still wanted")
    client.prompt(session, "last")
    view = client.load(session)
    assert len(view.notices) == 1 + (version == 1) and "still wanted" in view.notices[-1]
    assert view.answers == ["heard: last"]


@contextlib.contextmanager
def full_disk(db, client):
    """No write succeeds: by a file size limit on SQLite, by a trigger on PostgreSQL."""
    if is_postgres(db):
        body = "BEGIN RAISE disk_full USING MESSAGE = 'the disk is full'; END"
        function = "FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS"
        sql(db, f"CREATE {function} $${body}$$")
        for table in tables(db):
            sql(db, f"CREATE TRIGGER no_room BEFORE INSERT ON {table} EXECUTE FUNCTION refuse()")
        yield
        # Dropping the triggers would lock every table, and could deadlock with the host.
        sql(db, f"CREATE OR REPLACE {function} $$BEGIN RETURN NULL; END$$")
    else:
        prlimit = require(getattr(resource, "prlimit", None), "this system has no prlimit")
        pid, size = client.wire.process.pid, 4096  # less than one frame of the WAL
        before = prlimit(pid, resource.RLIMIT_FSIZE)
        prlimit(pid, resource.RLIMIT_FSIZE, (size, before[1]))
        yield
        prlimit(pid, resource.RLIMIT_FSIZE, before)


def test_a_full_disk_fails_the_turn_and_writing_resumes_with_room(spawn, db, version, gate):
    client = spawn(db, version)
    session, held = client.new_session(), gate()
    steps = [("say", "saved"), held.step, ("say", " unsaved"), ("hang",)]
    turn = client.start_prompt(session, ("tool", "build", *steps))
    client.wait_text("saved")
    with full_disk(db, client):
        held.open()
        assert turn.stop_reason() == "error"
        assert "disk" in turn.outcome()["error"]["message"]
        assert "disk" in client.start_prompt(session, "refused").error()["message"]
        assert "disk" in client.start("session/new", client.setup_params()).error()["message"]
        assert len(client.list_sessions()) == 1

    assert client.prompt(session, "again") == "heard: again"
    client.kill()
    replay = spawn(db, version).load(session)
    assert replay.answers == client.view(session).answers == ["saved", "heard: again"]
    assert replay.texts("user")[1:] == ["again"]
    assert [call["status"] for call in replay.of("tool_call")] == ["failed"]
    numbers = [seq for (seq,) in sql(db, "SELECT seq FROM acp_events ORDER BY seq")]
    assert numbers == list(range(1, len(numbers) + 1))


@pytest.mark.parametrize("contents", [b"just some notes\n" * 100, None], ids=["text", "sqlite"])
def test_a_file_that_is_not_ours_is_refused_untouched(cli, sqlite_db, contents):
    path = Path(sqlite_db)
    if contents:
        path.write_bytes(contents)
    else:
        sql(sqlite_db, "CREATE TABLE recipes (name TEXT)")
    before = path.read_bytes()
    done = cli("stdio", "--in-process", "--db", path, status=1)
    assert path.name in done.stderr
    assert "Traceback" not in done.stderr
    assert path.read_bytes() == before


def test_a_database_from_a_newer_release_is_refused(spawn, cli, db):
    spawn(db).kill()
    sql(db, "UPDATE alembic_version SET version_num = '9999'")
    assert "newer" in cli("stdio", "--in-process", "--db", db, status=1).stderr
    assert sql(db, "SELECT version_num FROM alembic_version") == [("9999",)]
