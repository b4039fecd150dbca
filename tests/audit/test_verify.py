"""Verify and rebuild."""

import json

import pytest

from acp_host.store import tables
from acp_host.store.maintenance.verify import verify
from tests.support.databases import is_postgres, sql
from tests.support.logs import exported, found, problems, random_commits, transcript, unguard, write
from tests.support.updates import chunk, tool, turn


def three_turns(db, name="s"):
    """Turn 2 is events 8 to 13: its prompt, running, two chunks, a tool call, and idle."""
    work = (turn(f"ask{n}", chunk(f"a{n} "), chunk(f"b{n}"), tool(f"t{n}")) for n in (1, 2, 3))
    return write(db, name, *work)


def at(seq):
    return f"key = {tables.position(1, seq)}"


def rebuild(database):
    return [problem for v in verify(database, ["s"], repair=True) for problem in v.problems]


TAMPERING = {
    "chunk": (
        [f"UPDATE events SET text = replace(text, 'b', 'x') WHERE {at(11)}"],
        "from 8 to 13 was edited",
    ),
    "update": ([f"UPDATE events SET body = replace(body, 'ask', 'x') WHERE {at(8)}"], "edited"),
    "actor": ([f"UPDATE events SET actor = 'bob' WHERE {at(8)}"], "edited"),
    "time": ([f"UPDATE events SET at = at + 1 WHERE {at(12)}"], "edited"),
    "label": ([f"UPDATE events SET kind = 'notice' WHERE {at(12)}"], "kind or text of event 12"),
    "garbage": ([f"UPDATE events SET body = '[' WHERE {at(12)}"], "cannot be read"),
    "removal": ([f"DELETE FROM events WHERE {at(12)}"], "event 12 was removed"),
    "first chunk": ([f"DELETE FROM events WHERE {at(10)}"], "Event 10 is missing"),
    "reordering": (
        [
            f"UPDATE events SET key = 0 WHERE {at(8)}",
            f"UPDATE events SET {at(8)} WHERE {at(9)}",
            f"UPDATE events SET {at(9)} WHERE key = 0",
        ],
        "edited or moved",
    ),
}


@pytest.mark.parametrize("name", TAMPERING)
def test_tampering_is_traced_to_its_turn_and_rebuild_leaves_the_evidence(db, database, name):
    statements, expected = TAMPERING[name]
    three_turns(db)
    three_turns(db, "innocent")
    unguard(db)
    for statement in statements:
        sql(db, statement)
    (problem,) = problems(db)
    assert (problem.session_id, problem.turn) == ("s", 2)
    assert expected in problem.description
    assert rebuild(database) == problems(db) == [problem]


def test_the_database_itself_refuses_to_change_events(db):
    three_turns(db)
    for statement in ("UPDATE events SET actor = 'x'", "DELETE FROM events"):
        with pytest.raises(Exception, match="append-only"):
            sql(db, statement)


DAMAGE = [
    "UPDATE entities SET text = 'forged' WHERE text = 'ask2'",
    "UPDATE entities SET status = 'completed' WHERE id = 't2'",
    "UPDATE entities SET body = 'garbage' WHERE id = 't2'",
    "UPDATE entities SET text = 'forged', last_seq = 999 WHERE text = 'ask2'",
    "UPDATE entities SET key = key + 900 WHERE text = 'ask2'",
    "DELETE FROM entities WHERE turn = 2",
    "UPDATE turns SET actor = 'bob' WHERE turn = 2",
    "DELETE FROM turns WHERE turn = 2",
    "INSERT INTO permissions (session, ask_id, seq, turn, asked_at) VALUES (1, 'a', 9, 2, 0)",
    "UPDATE sessions SET owner = 'bob'",
    "UPDATE states SET body = replace(body, 'shop', 'shed')",
]


def test_a_projection_that_differs_from_the_log_is_found_and_rebuilt(db, database):
    before = transcript(db, three_turns(db))
    for statement in DAMAGE:
        sql(db, statement)
        named = {(problem.turn, problem.repairable) for problem in problems(db)}
        assert named == {(None if "s SET owner" in statement or "states" in statement else 2, True)}
        assert rebuild(database) == problems(db) == [], statement
        assert transcript(db, "s") == before
        assert len(found(db, "ask2")) == 1


def test_all_projections_and_the_index_can_be_dropped_and_rebuilt(db, cli):
    sessions = [write(db, f"s{seed}", *random_commits(seed)) for seed in range(4)]
    before = [transcript(db, session) for session in sessions], found(db, "word", limit=999)
    empty_index = "INSERT INTO search (search) VALUES ('delete-all')"
    for dropped in ([], tables.PROJECTIONS):
        sql(db, "DELETE FROM search" if is_postgres(db) else empty_index)
        for table in dropped:
            sql(db, f"DELETE FROM {table.name}")
        assert "acp-host rebuild" in cli("verify", "--db", db, status=1).stdout
        assert cli("rebuild", "--db", db).stdout == "Checked 4 sessions, and rebuilt 4\n"
        assert ([transcript(db, s) for s in sessions], found(db, "word", limit=999)) == before
    write(db, "s1", turn("and on"), new=False)
    assert problems(db) == []


def test_verify_passes_while_a_host_streams_and_rebuild_waits_for_it(db, database, spawn, gate):
    client, streaming = spawn(db), gate()
    session = client.new_session()
    asking = client.start_prompt(session, ("tool", "Build"), ("approve", "Go?"))
    client.choose(client.asked(), "reject_once")
    asking.end()
    running = client.start_prompt(session, ("count_until", str(streaming.path)))
    client.wait_text("10 ", running.since)
    assert [problems(db) for _ in range(3)] == [[]] * 3

    sql(db, "UPDATE permissions SET outcome = 'allow_once'")
    (verdict,) = verify(database, [session], repair=True)
    assert "not rebuilt" in str(verdict.problems)
    streaming.open()
    assert running.stop_reason() == "end_turn"
    (verdict,) = verify(database, [session], repair=True)
    assert (verdict.problems, verdict.repaired) == ([], 1)
    assert sql(db, "SELECT outcome FROM acp_permissions") == [("reject_once",)]
    assert client.prompt(session, "on") == "heard: on"
    assert problems(db) == []


def test_heads_kept_elsewhere_show_what_the_database_alone_cannot(db, cli, tmp_path):
    heads = tmp_path / "heads.jsonl"
    for name in ("grown", "rewritten", "shortened", "removed", "purged"):
        three_turns(db, name)
    write(db, "grown", [chunk("mid"), chunk("run")], new=False)
    cli("verify", "--db", db, "--save-heads", heads)
    saved = heads.read_text()
    write(db, "grown", turn("more"), new=False)
    cli("purge", "rewritten", "shortened", "removed", "--yes", "--db", db)
    sql(db, "DELETE FROM purges")
    cli("purge", "purged", "--yes", "--db", db)
    three_turns(db, "rewritten")
    write(db, "shortened", turn("only"))

    cli("verify", "--db", db)
    done = cli("verify", "--db", db, "--heads", heads, "--save-heads", heads, "--json", status=1)
    report = json.loads(done.stdout)
    assert {each["session_id"]: each["description"] for each in report["problems"]} == {
        "rewritten": "events 1 to 19 are not those that the heads file records",
        "shortened": "events 5 to 19 were removed from the end",
        "removed": "it was removed, and not by a purge",
    }
    assert [note.split(" by ")[0] for note in report["notes"]] == ["purged was purged"]
    assert heads.read_text() == saved
    cli("verify", "--db", db, "--heads", "-", input=exported(db))
    assert "no chain head" in cli("verify", "--db", db, "--heads", "-", status=1).stderr


def test_a_log_cut_short_or_left_without_its_session_is_found(db, cli):
    three_turns(db)
    three_turns(db, "other")
    unguard(db)
    sql(db, f"DELETE FROM events WHERE {at(18)} OR {at(19)}")
    sql(db, "DELETE FROM sessions WHERE session_id = 'other'")
    assert cli("verify", "--db", db, status=1).stdout.splitlines() == [
        "s, turn 3: events 18 to 19 were removed",
        "unknown session: the log under key 2 has lost its session",
        "Checked 1 session, and found 2 problems",
    ]
