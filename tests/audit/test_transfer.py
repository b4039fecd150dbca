"""Export and import."""

import io
import json
import re
import subprocess
import tracemalloc

import pytest

from acp_host.codec import dumps
from acp_host.conversation.events import GENESIS, Event, Fact, extend_chain
from acp_host.store.maintenance.importing import import_lines
from acp_host.store.maintenance.records import FileError, Head, Lines, event_line
from acp_host.store.opening import open_database
from tests.support.databases import sql
from tests.support.logs import (
    events,
    exported,
    found,
    imported,
    problems,
    random_commits,
    transcript,
    unguard,
    with_store,
    write,
)
from tests.support.processes import ACP_HOST
from tests.support.updates import chunk, turn, update
from tests.support.waiting import eventually


@pytest.fixture
def source(tmp_path):
    return str(tmp_path / "source.db")


def many_turns(count=1100):
    """Too many to import in one transaction."""
    return [each for n in range(count) for each in turn(f"ask{n}", chunk("a "), chunk("b"))]


def leftovers(db):
    tables = ("sessions", "events", "entities", "turns", "states", "detached")
    return [table for table in tables if sql(db, f"SELECT 1 FROM {table} LIMIT 1")]


def test_export_then_import_gives_the_same_events_and_conversation(source, db):
    sessions = [write(source, f"s{seed}", *random_commits(seed)) for seed in range(24)]
    text = exported(source)
    assert imported(db, text) == ["imported"] * len(sessions)
    for session in sessions:
        assert events(db, session) == events(source, session), session
        assert transcript(db, session) == transcript(source, session), session
    assert exported(db) == text
    assert problems(source) == problems(db) == []
    assert imported(db, text) == ["unchanged"] * len(sessions)


def test_an_imported_session_replays_the_same_and_goes_on(source, db, spawn, cli, version):
    client = spawn(source, version)
    session = client.new_session()
    client.prompt(session, ("think", "hm"), ("count", 0, 50), ("tool", "Build"), ("plan", "Ship"))
    client.prompt(session, "\0 \x9b 日本")
    client.close()
    text = cli("export", session[5:12], "--db", source).stdout
    assert "\x9b" not in text
    assert cli("import", "-", "--db", db, input=text).stdout == "1 session imported\n"
    original, copy = spawn(source, version), spawn(db, version)
    for each in (original, copy):
        each.load(session)
        each.wait_until(lambda c=each: version > 1 or c.updates(kind="available_commands_update"))
    assert copy.updates(session) == original.updates(session) != []
    assert copy.prompt(session, "more") == "heard: more"
    assert problems(db) == []


def test_nothing_that_was_running_or_held_runs_after_an_import(source, db, spawn, gate, tmp_path):
    client, held, effects = spawn(source), gate(), tmp_path / "effects"
    session = client.new_session()
    client.start_prompt(session, ("say", "partly"), ("tool", "Build", held.step))
    client.start_prompt(session, ("record", str(effects), "ran"))
    held.wait_until_reached()
    eventually(lambda: sql(source, "SELECT 1 FROM acp_tool_calls"))
    eventually(lambda: [e.kind for e in events(source, session)].count(Fact.HELD))
    imported(db, exported(source))

    other = spawn(db)
    other.load(session)
    other.wait_text("was not run")
    assert other.prompt(session, "now") == "heard: now"
    assert not effects.exists()
    assert sql(db, "SELECT stop_reason FROM acp_turns ORDER BY turn") == [("error",), ("end_turn",)]
    assert sql(db, "SELECT status FROM acp_tool_calls") == [("interrupted",)]


@pytest.mark.parametrize("more", [3, 1100])
def test_a_later_export_extends_a_session_and_an_earlier_one_is_harmless(source, db, more):
    write(source, "s", turn("first"), [chunk("half ", messageId="m")])
    earlier = exported(source)
    write(source, "s", [chunk("whole", messageId="m")], many_turns(more), new=False)
    later = exported(source)
    assert imported(db, earlier + later + earlier) == ["imported", "extended", "unchanged"]
    assert (exported(db), problems(db)) == (later, [])
    assert len(found(db, "first")) == len(found(db, '"half whole"')) == 1
    assert sql(db, "SELECT count(*) FROM events") == sql(source, "SELECT count(*) FROM events")


def test_a_session_that_went_another_way_is_refused_and_the_rest_arrive(source, db, cli):
    write(source, "s", turn("here"))
    write(source, "t", turn("there"))
    write(db, "s", turn("elsewhere"))
    before = events(db, "s")
    done = cli("import", "-", "--db", db, input=exported(source), status=1)
    assert "Line 1: Session s is here already, with other events" in done.stderr
    assert (events(db, "s"), events(db, "t")) == (before, events(source, "t"))


def test_everything_moves_including_deletions_and_purges(source, db, cli, tmp_path):
    for name in ("kept", "hidden", "gone"):
        write(source, name, turn(name), owner="ann")
    with_store(source, lambda store: store.delete("hidden"))
    cli("purge", "gone", "--yes", "--db", source)
    file = tmp_path / "all.jsonl"
    cli("export", "--all", "-o", file, "--db", source)
    assert file.stat().st_mode & 0o077 == 0
    for _ in range(2):
        cli("import", file, "--db", db)
    query = "SELECT session_id, owner FROM acp_sessions WHERE deleted_at IS NOT NULL"
    assert sql(db, query) == [("hidden", "ann")]
    assert exported(db) == file.read_text()
    assert sql(db, "SELECT session_id FROM acp_purges") == [("gone",)]


FAULTS = {
    "edited": (lambda ls: [*ls[:4], ls[4].replace("Hi", "Ho"), *ls[5:]], "5: event 4 does not"),
    "removed": (lambda ls: ls[:3] + ls[4:], "4: event 3 was expected, not 4"),
    "cut short": (lambda ls: ls[:-1], "5: session s ends at event 4 of 5"),
    "cut in a line": (lambda ls: [*ls[:-1], ls[-1][:30]], "6: this is not a line of JSON"),
    "no head": (lambda ls: ls[1:], '1: a line with "type":"session" was expected'),
    "newer": (lambda ls: [ls[0].replace('"format":1', '"format":2')], '1: "format" must be'),
    "bad time": (lambda ls: [ls[0], ls[1].replace("Z", "")], '2: "at" must be a time'),
    "an array": (lambda ls: [ls[0], "[]"], "2: each line must be one JSON object"),
    "other chain": (
        lambda ls: [json.dumps(json.loads(ls[0]) | {"chain": "0" * 64}), *ls[1:]],
        "6: the events do not add up to the chain on line 1",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_by_its_line_and_nothing_is_kept(source, sqlite_db, name):
    spoil, message = FAULTS[name]
    write(source, "s", turn("Hello", chunk("Hi")))
    with pytest.raises(FileError, match=f"^Line {message}"):
        imported(sqlite_db, "\n".join(spoil(exported(source).splitlines())))
    assert leftovers(sqlite_db) == []


@pytest.mark.parametrize(
    ("turn_number", "bad"),
    [
        (None, update(Fact.HELD, promptId="p")),
        (None, update(Fact.CREATED, cwd="/", owner=7)),
        (None, update(Fact.CHILD, sessionId="c", update={})),
        (None, update("tool_call_update")),
        (3, update("state_update", state="running")),
    ],
)
def test_an_event_that_no_host_could_write_is_refused_despite_its_chain(
    sqlite_db, turn_number, bad
):
    lines, chain = [], GENESIS
    for seq, (number, each) in enumerate(
        [(None, update(Fact.CREATED, cwd="/")), (turn_number, bad)]
    ):
        event = Event(seq + 1, 0, number, None, None, each, dumps(each))
        lines.append(event_line(event, chain := extend_chain(chain, event)))
    with pytest.raises(FileError, match=r"^Line 3: "):
        imported(sqlite_db, b"".join([Head("s", 2, chain).line(), *lines]).decode())


def test_a_file_as_people_save_it_is_the_same_file(source, sqlite_db, cli, tmp_path):
    write(source, "s", turn("é 🙂"))
    lines = [json.dumps(json.loads(line)) for line in exported(source).splitlines()]
    (tmp_path / "saved").write_bytes(("\ufeff" + " \r\n\r\n".join(lines)).encode())
    cli("import", tmp_path / "saved", "--db", sqlite_db)
    assert exported(sqlite_db) == exported(source)


def test_the_empty_file_of_a_failed_export_is_an_error(sqlite_db, cli):
    assert "no session" in cli("import", "-", "--db", sqlite_db, status=1).stderr


def test_a_client_can_load_a_session_again_after_a_large_extension(source, sqlite_db, spawn):
    origin = spawn(source)
    session = origin.new_session()
    origin.prompt(session, "first")
    imported(sqlite_db, exported(source))
    client = spawn(sqlite_db)
    client.load(session)
    write(source, session, many_turns(), new=False)
    assert imported(sqlite_db, exported(source)) == ["extended"]
    eventually(
        lambda: "result" in client.start("session/status", {"sessionId": session}).response()
    )
    assert len(client.load(session).texts()) == 1101


def test_a_large_import_is_unseen_and_blocks_nobody_until_it_fails_or_ends(source, db, spawn):
    write(source, "s", many_turns(2000))
    text, client = exported(source), spawn(db)
    session, seen = client.new_session(), []

    def look_in(_):
        if lines.number == 9000:
            seen.append(sql(db, "SELECT count(*) FROM detached"))
            seen.append(sql(db, "SELECT * FROM acp_messages WHERE session_id = 's'"))
            seen.append(found(db, '"ask1"') + problems(db))
            seen.append(client.prompt(session, "meanwhile"))

    lines = Lines(io.StringIO(text[:-20]), look_in)
    with open_database(db) as database, pytest.raises(FileError, match="Line 10002"):
        list(import_lines(database, lines))
    assert seen == [[(1,)], [], [], "heard: meanwhile"]
    assert sql(db, "SELECT count(*) FROM events") == [(len(events(db, session)),)]
    assert imported(db, text) == ["imported"]
    assert len(found(db, '"ask1"')) == 1


def test_what_a_killed_import_wrote_is_swept_by_the_next(source, db, database):
    write(source, "s", many_turns(1500))
    with subprocess.Popen([*ACP_HOST, "import", "-", "--db", db], stdin=subprocess.PIPE) as process:
        process.stdin.write(exported(source)[:-1000].encode())
        process.stdin.flush()
        eventually(lambda: "events" in leftovers(db))
        process.kill()
    assert "sessions" not in leftovers(db)
    eventually(lambda: imported(db, "") == leftovers(db) == [])


def test_import_takes_no_more_memory_for_a_larger_session(tmp_path):
    def peak(megabytes):
        source, file = str(tmp_path / f"{megabytes}.db"), tmp_path / "export"
        write(source, "s", *(turn(f"{n} " + "-" * 250_000) for n in range(megabytes * 4)))
        file.write_text(exported(source))
        with open_database(f"{source}-copy") as database, file.open() as stream:
            tracemalloc.start()
            try:
                list(import_lines(database, Lines(stream)))
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert peak(48) < peak(16) * 1.5


def test_export_does_not_launder_an_edited_log(source, sqlite_db, cli, tmp_path):
    write(source, "s", turn("Hello", chunk("Hi")))
    unguard(source)
    sql(source, "UPDATE events SET text = 'Ho' WHERE text = 'Hi'")
    done = cli("export", "s", "--db", source, status=1)
    assert "damaged" in done.stderr
    with pytest.raises(FileError, match="do not add up"):
        imported(sqlite_db, done.stdout)
    (file := tmp_path / "earlier.jsonl").write_text("precious")
    cli("export", "--all", "-o", file, "--db", source, status=1)
    assert file.read_text() == "precious"


def test_export_guards_its_database_and_is_quiet_in_a_closed_pipe(source, cli, tmp_path):
    write(source, "s", many_turns(500))
    assert "database itself" in cli("export", "s", "-o", source, "--db", source, status=2).stderr
    cli("export", "--db", source, status=2)
    missing = cli("export", "--all", "--db", tmp_path / "typo.db", status=1)
    assert re.search("no database", missing.stderr) and not (tmp_path / "typo.db").exists()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*ACP_HOST, "export", "s", "--db", source], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
