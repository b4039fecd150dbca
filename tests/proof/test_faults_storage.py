"""Files that are full, read-only, damaged or locked, jobs that are killed, and a wrong clock."""

import itertools
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.processes.helpers import wait_until_held, writes_locked
from tests.support import processes
from tests.support.databases import is_postgres, sql, tables
from tests.support.logs import exported, found, imported, problems, stored_bytes, write
from tests.support.needs import require
from tests.support.processes import ACP_HOST, stdio_command
from tests.support.updates import chunk, turn
from tests.support.waiting import eventually
from tests.support.wires import ProcessWire

FAULTY = [sys.executable, "-m", "tests.proof.faults_command"]
SECRET = "zq7classified"
YEAR = 365 * 24 * 3600


def run(program, *args, **variables):
    """It may fail, but only with an explanation."""
    env = {name: str(value) for name, value in variables.items()}
    done = processes.run([*program, *args], env=env)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def host(program, db, *options):
    return [*program, *stdio_command(db, *options)[len(ACP_HOST) :]]


def turns(count, word):
    return [each for n in range(count) for each in turn(f"{word} {n}", chunk("a "), chunk("b"))]


def sessions_in(db):
    return dict(sql(db, "SELECT session_id, head FROM sessions"))


def is_swept(db):
    total = sum(sessions_in(db).values())
    rows = "SELECT chunks FROM events UNION ALL SELECT chunks FROM tail"
    stored = sum(chunks or 1 for (chunks,) in sql(db, rows))
    return stored == total and not sql(db, "SELECT 1 FROM detached")


@pytest.fixture(params=["sqlite, killed", "postgres, killed", "sqlite, full"])
def mishap(request):
    """A database, the variable that chooses the moment, and the exit status that shows it came."""
    database, fault = request.param.split(", ")
    db = request.getfixturevalue(f"{database}_db")
    return (db, "KILL_AT", -signal.SIGKILL) if fault == "killed" else (db, "NO_ROOM_AT", 1)


@pytest.mark.parametrize(
    "after", ["CREATE TABLE events", "CREATE VIEW acp_turns", "INSERT INTO alembic"]
)
def test_a_kill_during_migration_leaves_nothing_and_the_next_start_migrates(db, spawn, after):
    assert run(host(FAULTY, db), KILL_AFTER=after).returncode == -signal.SIGKILL
    assert tables(db) == []
    client = spawn(db)
    assert client.prompt(client.new_session(), "hello") == "heard: hello"
    assert problems(db) == []


def test_a_disk_that_fills_during_migration_is_reported_and_the_next_start_migrates(
    sqlite_db, spawn
):
    done = run(host(FAULTY, sqlite_db), NO_ROOM_AT=1)
    assert done.returncode == 1 and "disk" in done.stderr
    client = spawn(sqlite_db)
    assert client.prompt(client.new_session(), "hello") == "heard: hello"


def test_an_import_cut_short_at_any_commit_keeps_each_session_whole(mishap, tmp_path):
    db, variable, status = mishap
    source, file = str(tmp_path / "source.db"), tmp_path / "export.jsonl"
    write(source, "extended", turns(2, "old"))
    imported(db, exported(source))
    before = sessions_in(db)
    write(source, "extended", turns(1100, "new"), new=False)  # too many for one transaction
    write(source, "small", turns(2, "small"))
    file.write_text(exported(source))
    whole = [*before.items(), *sessions_in(source).items()]
    # Each attempt also has to clear up after the last, so the moments are spread out.
    for chance in (1, 2, 3, 6, 9, 14, 21, 10**6):
        done = run(FAULTY, "import", file, "--db", db, **{variable: chance})
        assert done.returncode in (status, 0 if chance > 3 else status), done.stderr
        assert "extended" in sessions_in(db) and set(sessions_in(db).items()) <= set(whole)
        assert problems(db) == []
        if not done.returncode:
            break
    assert sessions_in(db) == sessions_in(source)
    eventually(lambda: imported(db, "") == [] and is_swept(db))


def test_a_purge_cut_short_at_any_commit_is_all_or_nothing_and_can_be_finished(mishap, cli):
    db, variable, status = mishap
    write(db, "kept", turns(3, "innocent"))
    for chance in itertools.count(1):
        doomed = f"doomed-{chance}-"
        write(db, doomed, turns(3, SECRET))
        done = run(FAULTY, "purge", doomed, "--yes", "--db", db, **{variable: chance})
        assert done.returncode in (status, 0), done.stderr
        recorded = sql(db, "SELECT 1 FROM acp_purges WHERE session_id = ?", doomed)
        assert len(recorded) == (doomed not in sessions_in(db)) == (chance > 1)
        assert problems(db) == []
        assert bool(found(db, SECRET, deleted=True)) == (not recorded)

        cli("purge", *(["--finish"] if recorded else [doomed, "--yes"]), "--db", db)
        assert is_swept(db) and len(found(db, "innocent")) == 3
        assert is_postgres(db) or b"classified" not in stored_bytes(db)
        if not done.returncode:
            break
    assert chance > 6


@pytest.fixture
def ordinary_user():
    """The command, for a user whom permissions bind. Root gives up its right to ignore them."""
    if os.geteuid():
        return ACP_HOST
    setpriv = require(shutil.which("setpriv"), "root needs setpriv to be bound by permissions")
    return [setpriv, "--bounding-set=-dac_override", "--inh-caps=-dac_override", *ACP_HOST]


@pytest.mark.parametrize("locked", ["file", "folder"])
@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_a_read_only_database_is_replayed_and_audited_and_refuses_work(
    ordinary_user, spawn, connect, tmp_path, locked, ending
):
    folder = tmp_path / "archive"
    db = str(folder / "sessions.db")
    client = spawn(db)
    session = client.new_session()
    client.prompt(session, "remember")
    if ending == "stopped":
        client.wire.end_input()
        client.wire.wait()
    client.kill()
    paths = [Path(db)] if locked == "file" else [folder, *folder.rglob("*")]
    before, modes = Path(db).read_bytes(), {path: path.stat().st_mode for path in paths}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)

    for command in (["list"], ["show", session], ["search", "remember"], ["export", session]):
        done = run(ordinary_user, *command, "--db", db)
        assert "remember" in done.stdout, done.stderr
    assert "all is well" in run(ordinary_user, "verify", "--db", db).stdout
    for command in (["delete", session], ["purge", session, "--yes"]):
        done = run(ordinary_user, *command, "--db", db)
        assert done.returncode == 1 and "sessions.db" in done.stderr
    client = connect(ProcessWire(host(ordinary_user, db)))
    assert client.load(session).texts() == ["heard: remember"]
    assert "sessions.db" in client.start_prompt(session, "refused").error()["message"]
    client.kill()
    assert Path(db).read_bytes() == before

    for path, mode in modes.items():
        path.chmod(mode)
    client = connect(ProcessWire(host(ordinary_user, db)))
    client.load(session)
    assert client.prompt(session, "again") == "heard: again"


def test_a_reader_without_locks_notices_that_the_file_has_changed(ordinary_user, tmp_path):
    db = str(tmp_path / "archive" / "sessions.db")
    write(db, "s", turns(1, "first"))
    Path(db).parent.chmod(0o500)
    program = (
        "import sys; from acp_host.store.opening import open_database\n"
        "with open_database(sys.argv[1]).read(): print(flush=True); input()"
    )
    reader = ProcessWire([*ordinary_user[:-2], "-c", program, db])
    assert reader.receive()
    Path(db).parent.chmod(0o700)
    write(db, "s", turns(1, "second"), new=False)
    reader.send(b"")
    assert reader.wait() == 1 and "changed while it was open" in reader.stderr


def overwrite(path, old, new):
    data = Path(path).read_bytes()
    assert old in data and len(old) == len(new)
    Path(path).write_bytes(data.replace(old, new))


def wipe_page_with(path, text):
    data = bytearray(Path(path).read_bytes())
    for match in re.finditer(text, bytes(data)):
        start = match.start() // 4096 * 4096
        data[start : start + 4096] = b"\xa5" * 4096
    Path(path).write_bytes(data)


DAMAGE = {
    "cut short": lambda path: os.truncate(path, os.path.getsize(path) // 8192 * 4096),
    "a lost page": lambda path: wipe_page_with(path, b"landmark"),
    "broken JSON": lambda path: overwrite(path, b'"landmark 0"', b'"landmark 0\\'),
    "broken UTF-8": lambda path: overwrite(path, b"landmark", b"land\xff\xffrk"),
    "a changed name": lambda path: overwrite(path, b'"cwd":"/srv/dam', b'"cwe":"/srv/dam'),
    "a broken state": lambda path: overwrite(path, b'"/srv/damaged"', b'"/srv/damaged\\'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_gives_clear_errors_and_no_false_history(sqlite_db, spawn, tmp_path, damage):
    write(sqlite_db, "sound", turns(200, "fine"), cwd=str(tmp_path))
    broken = [*turns(100, "x"), *turns(1, "landmark"), *turns(100, "y")]
    write(sqlite_db, "damaged", broken, cwd="/srv/damaged")
    DAMAGE[damage](sqlite_db)

    assert run(ACP_HOST, "verify", "--db", sqlite_db).returncode == 1
    for command in (["list"], ["show", "damaged"], ["search", "landmark"], ["export", "--all"]):
        done = run(ACP_HOST, *command, "--db", sqlite_db)
        assert done.returncode == 0 or "sessions.db" in done.stderr or "damaged" in done.stderr
    if damage == "cut short":
        done = run(host(ACP_HOST, sqlite_db))
        assert done.returncode == 1 and "malformed" in done.stderr
        return
    client = spawn(sqlite_db)
    load = client.start_load("damaged", cwd="/srv/damaged")
    if damage == "broken JSON":  # only the event is damaged, and a replay reads its projection
        assert load.result() and "landmark 0" in client.view("damaged").texts("user")
    else:
        assert re.search("sessions.db|is damaged", load.error()["message"])
    assert len(client.load("sound").texts()) == 200


def test_nothing_is_sent_or_run_while_another_program_holds_the_lock(db, spawn, gate, tmp_path):
    client, pause, effects = spawn(db), gate(), tmp_path / "effects"
    session, other = client.new_session(), client.new_session()
    steps = [pause.step, ("say", "late"), ("tool", "build", ("record", str(effects), "ran"))]
    running = client.start_prompt(session, *steps)
    pause.wait_until_reached()
    with writes_locked(db):
        pause.open()
        waiting = client.start_prompt(other, "waiting")
        assert run(ACP_HOST, "verify", "--db", db).returncode == 0
        assert len(client.list_sessions()) >= 1
        assert not (client.view().texts() or waiting.done or effects.exists())
    assert (running.text(), waiting.text()) == ("late", "heard: waiting")
    assert effects.read_text() == "ran\n"


def test_a_lock_that_outlasts_the_wait_fails_the_turn_and_jams_nothing(sqlite_db, connect, gate):
    program = "import acp_host.store.sqlite as s, acp_host.cli as c; s.BUSY_TIMEOUT = 0.3; c.main()"
    client, pause = connect(ProcessWire(host([sys.executable, "-c", program], sqlite_db))), gate()
    session = client.new_session()
    running = client.start_prompt(session, ("say", "saved"), pause.step, ("say", " unsaved"))
    client.wait_text("saved")
    with writes_locked(sqlite_db):
        pause.open()
        assert "locked" in running.outcome()["error"]["message"]
        assert "locked" in client.start_prompt(session, "refused").error()["message"]
    assert client.prompt(session, "again") == "heard: again"
    assert client.load(session).texts() == ["saved", "heard: again"]
    assert problems(sqlite_db) == []


@pytest.fixture
def clock(tmp_path, monkeypatch):
    """`clock(seconds)` puts every faulty host's clock off by that much."""

    def shift(seconds):
        (tmp_path / "draft").write_text(str(seconds))
        (tmp_path / "draft").replace(tmp_path / "clock")

    monkeypatch.setenv("CLOCK", str(tmp_path / "clock"))
    shift(0)
    return shift


def test_a_clock_that_jumps_back_keeps_order_ownership_and_takeover(db, connect, clock, gate):
    wires = [ProcessWire(host(FAULTY, db)) for _ in range(2)]
    owner, other = map(connect, wires)
    session, pause = owner.new_session(), gate()
    other.load(session)
    first = owner.start_prompt(session, ("count", 0, 3), pause.step, ("count", 3, 6))
    pause.wait_until_reached()
    clock(-YEAR)
    second = other.start_prompt(session, "held")
    wait_until_held(db, 1)
    pause.open()
    assert first.stop_reason() == second.stop_reason() == "end_turn"

    owner.start_prompt(session, ("hang",)).result()
    clock(-2 * YEAR)
    owner.kill()
    other.prompt(session, "taken over")
    assert other.load(session).texts() == ["0 1 2 3 4 5 ", "heard: held", "heard: taken over"]
    times = sql(db, "SELECT at FROM acp_events ORDER BY seq")
    assert times == sorted(times)
    assert problems(db) == []


def test_an_abandoned_turn_is_cancelled_though_the_clock_jumps_back(sqlite_db, connect, clock):
    client = connect(ProcessWire(host(FAULTY, sqlite_db, "--unattended", 0.5)))
    client.start_prompt(client.new_session(), ("hang",)).result()
    client.wire.end_input()
    clock(-YEAR)
    assert client.wire.wait() == 0
    assert sql(sqlite_db, "SELECT stop_reason FROM acp_turns") == [("cancelled",)]


def test_a_held_prompt_whose_age_a_clock_has_hidden_is_not_run(sqlite_db, connect, clock):
    client = connect(ProcessWire(host(FAULTY, sqlite_db)))
    session = client.new_session()
    client.start_prompt(session, ("hang",)).result()
    client.start_prompt(session, "from who knows when")
    wait_until_held(sqlite_db, 1)
    client.kill()
    clock(-YEAR)
    client = connect(ProcessWire(host(FAULTY, sqlite_db)))
    client.load(session)
    client.prompt(session, "last")
    view = client.load(session)
    assert view.texts() == [*view.notices, "heard: last"]
    assert "from who knows when" in view.notices[0]
