"""Delete, restore and purge."""

import contextlib
import os
import random
import subprocess

import pytest

from acp_host.store.errors import StoreError
from acp_host.store.maintenance.purge import choose, purge
from acp_host.store.opening import open_database
from tests.support.databases import connect, sql, tables
from tests.support.logs import Log, events, found, problems, stored_bytes, with_store, write
from tests.support.updates import chunk, tool, turn

SECRET = "zq7classified"


def remaining(db):
    return [name for (name,) in sql(db, "SELECT session_id FROM acp_sessions ORDER BY 1")]


def purged(db, *names, **options):
    with open_database(db) as database:
        with database.read() as conn:
            chosen = choose(conn, session_ids=names)
        return purge(database, chosen, "ann", **options)


def test_delete_hides_and_restore_brings_back(db, spawn, cli):
    client = spawn(db)
    session = client.new_session()
    client.prompt(session, "findable")
    assert cli("delete", session[5:11], "--db", db).stdout == f"Deleted {session}\n"
    assert "already deleted" in cli("delete", session, "--db", db).stdout
    assert client.list_sessions() == found(db, "findable") == []
    assert found(db, "findable", deleted=True)
    assert cli("restore", session, "--db", db).stdout == f"Restored {session}\n"
    assert client.load(session).texts() == ["heard: findable"]
    facts = [(e.kind, bool(e.actor)) for e in events(db, session)[-2:]]
    assert facts == [("_host/deleted", True), ("_host/restored", True)]


def test_purge_erases_a_large_session_and_returns_its_space_beside_a_live_host(
    sqlite_db, spawn, cli, gate
):
    client, streaming = spawn(sqlite_db), gate()
    kept, doomed = client.new_session(), client.new_session()
    client.prompt(kept, "innocent")
    client.prompt(doomed, ("say", f"{SECRET} "), ("count", 0, 100_000), f"{SECRET} prompt")
    log = [f"{SECRET} line {number}\n" for number in range(1000)]
    growing = [tool("t", title=SECRET, rawOutput="".join(log[:size])) for size in range(1001)]
    write(sqlite_db, doomed, turn(SECRET, *growing, tool("t", status="completed")), new=False)
    head = len(events(sqlite_db, doomed))
    before = stored_bytes(sqlite_db)
    assert SECRET.encode() in before and len(before) > 3_000_000

    running = client.start_prompt(kept, ("say", "working"), streaming.step)
    streaming.wait_until_reached()
    assert cli("purge", doomed, "--yes", "--db", sqlite_db).stdout == "Purged 1 session\n"
    assert os.path.exists(f"{sqlite_db}-wal")
    after = stored_bytes(sqlite_db)
    assert b"classified" not in after and b"99999 " not in after
    assert len(after) < 300_000

    streaming.open()
    assert running.stop_reason() == "end_turn"
    assert client.start_prompt(doomed, "anyone?").error()
    assert sql(sqlite_db, "SELECT session_id, events FROM acp_purges") == [(doomed, head)]
    assert problems(sqlite_db) == [] and found(sqlite_db, "innocent")


@pytest.mark.parametrize("rewritten", [True, False], ids=["rewritten", "in place"])
def test_no_word_stays_in_the_index_or_among_other_sessions_rows(sqlite_db, rewritten):
    rng = random.Random(1)
    names = [f"{letter}ecretword" for letter in "abcdef"]

    async def interleave(store):
        for name in names:
            await store.create("/", session_id=f"s{name[0]}")
        for name in rng.choices(names, k=300):
            words = f"{name} " * rng.randrange(1, 60)
            await store.append(f"s{name[0]}", *turn(words, chunk(words)))

    with_store(sqlite_db, interleave)
    for name in names:
        before = stored_bytes(sqlite_db)
        assert purged(sqlite_db, f"s{name[0]}", rewrite=rewritten) == []
        after = stored_bytes(sqlite_db)
        assert name.encode() in before and name.encode() not in after
        assert len(after) < len(before)
        blocks = sql(sqlite_db, "SELECT block FROM search_data")
        assert not any(name.encode() in block for (block,) in blocks)
    assert sql(sqlite_db, "PRAGMA integrity_check") == [("ok",)]


def test_purge_leaves_no_row_but_its_record(db, spawn):
    client = spawn(db)
    session = client.new_session()
    asking = client.start_prompt(session, ("tool", SECRET), ("approve", SECRET))
    client.choose(client.asked(), "allow_once")
    asking.end()
    sql(db, "UPDATE entities SET body = 'damaged'")
    assert purged(db, session) == []
    in_use = {name for name in tables(db) if sql(db, f"SELECT 1 FROM {name} LIMIT 1")}
    bookkeeping = {"alembic_version", "hosts", "sqlite_sequence", "search_config", "search_data"}
    assert in_use - bookkeeping - {"search_idx", "sqlite_stat1"} == {"purges", "commits"}


def test_purge_asks_first_and_chooses_by_id_deletion_or_age(db, cli):
    for name in ("old", "old deleted", "old, just deleted"):
        log = Log(name, at=10**12)
        log.prompt(name)
        log.end()
        if name == "old deleted":
            log.add("_host/deleted")
        log.save(db)
    write(db, "new", turn("new"))
    with_store(db, lambda store: store.delete("old, just deleted"))

    cli("purge", "--db", db, "--yes", status=2)
    cli("purge", "new", "--all-deleted", "--db", db, "--yes", status=2)
    cli("purge", "new", "nonesuch", "--db", db, "--yes", status=1)
    for answer in ("", "n\n"):
        assert "Erase 1 session" in cli("purge", "new", "--db", db, input=answer, status=1).stderr
    assert len(remaining(db)) == 4
    cli("purge", "--all-deleted", "--older-than", "30d", "--db", db, input="y\n")
    assert remaining(db) == ["new", "old", "old, just deleted"]
    cli("purge", "--older-than", "30d", "--db", db, "--yes")
    assert remaining(db) == ["new", "old, just deleted"]
    cli("purge", "--all-deleted", "--db", db, "--yes")
    assert remaining(db) == ["new"]


def test_a_session_in_use_or_changed_since_it_was_chosen_is_kept(db, database, spawn, gate, cli):
    client, held = spawn(db), gate()
    session = client.new_session()
    running = client.start_prompt(session, held.step)
    client.wait_update("state_update", state="running")
    held.wait_until_reached()
    for command in (["purge", "--yes"], ["delete"]):
        assert "A host is working" in cli(*command, session, "--db", db, status=1).stderr
    with database.read() as conn:
        chosen = choose(conn)
    held.open()
    assert running.stop_reason() == "end_turn"
    assert "changed meanwhile" in str(purge(database, chosen, "ann"))
    assert remaining(db) == [session]


def test_a_purge_that_a_reader_holds_up_says_so_and_can_be_finished(sqlite_db, cli):
    write(sqlite_db, "s", turn(SECRET))

    def on_disk():
        # In another process, because closing the file here would drop the reader's locks.
        files = [sqlite_db, f"{sqlite_db}-wal"]
        return subprocess.run(["grep", "-q", SECRET, *files]).returncode == 0

    with contextlib.closing(connect(sqlite_db)) as reader:
        reader.executescript("BEGIN; SELECT * FROM events")
        with pytest.raises(StoreError, match="purge --finish"):
            purged(sqlite_db, "s", patience=0)
        assert on_disk()
        reader.rollback()
        cli("purge", "--finish", "--db", sqlite_db)
        assert not on_disk()


def test_a_backup_that_no_host_has_opened_can_be_purged(sqlite_db, cli, tmp_path):
    write(sqlite_db, "s", turn(SECRET))
    sql(sqlite_db, "VACUUM INTO ?", backup := str(tmp_path / "backup.db"))
    assert SECRET.encode() in stored_bytes(backup)
    cli("purge", "s", "--yes", "--db", backup)
    assert SECRET.encode() not in stored_bytes(backup)
