"""The write path's shortcuts, and how it ends."""

import asyncio
import threading

import pytest

from acp_host import Store, StoreError
from acp_host.store.opening import open_database
from acp_host.testing import connect
from tests.support.databases import sql
from tests.support.updates import chunk, tool, user

pytestmark = pytest.mark.anyio

_CONTROLS = "".join(map(chr, range(1, 32)))
_AWKWARD = [
    *("null", "NULL", "true", "007", "1e999", str(2**64), "[1, 2]", '{"a": 1}', '"a"', "{a,b}"),
    *("\\u0000", "\\ud83d", "\\", "'", "%(rows)s", ":rows", " ", _CONTROLS, "\x7f\x85\u2028"),
    *("\ufeff", "\uffff", "\U0010ffff", "e\u0301", "漢😀"),
]


async def test_rows_written_in_bulk_are_those_written_one_by_one(db):
    updates = []
    for odd in _AWKWARD:
        updates += [user(odd, odd), tool(odd, odd + "\0", status=odd, rawInput=2**64 - 1)]
        updates += [chunk(value, odd) for value in (odd, "", odd)]
        updates += [chunk(odd + "\0", odd, "agent_thought_chunk")]

    stored = []
    for commits in ([updates], [[update] for update in updates]):
        async with Store(db) as store:
            session_id = await store.create("/w")
            for some in commits:
                await store.append(session_id, *some, actor="null")
            assert [event.update for event in await store.read(session_id, after=1)] == updates
        of_session = "key >> 32 = (SELECT max(key) FROM sessions) ORDER BY key"
        columns = "text, turn, kind, message_id, actor, payload FROM acp_events"
        events = sql(db, f"SELECT {columns} WHERE session_id = ? ORDER BY seq", session_id)
        entities = sql(db, f"SELECT id, type, status, text, body FROM entities WHERE {of_session}")
        stored.append(events + entities)
    assert stored[0] == stored[1]


def test_postgres_names_the_sessions_that_others_wrote_and_listens_again_when_cut_off(postgres_db):
    stop = threading.Event()
    with open_database(postgres_db) as ours, open_database(postgres_db) as theirs:
        for _ in range(2):
            assert ours.changes(30, stop) is None
            for database, key in ((ours, 1), (theirs, 2)):
                with database.write() as conn:
                    database.notify(conn, [key])
            while not (changed := ours.changes(30, stop)):
                assert changed is not None
            assert changed == {2}
            listener = "datname = current_database() AND query LIKE 'LISTEN%'"
            sql(
                postgres_db,
                f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {listener}",
            )
            with pytest.raises(StoreError):
                while True:
                    ours.changes(30, stop)


def end_the_loop_during(work):
    """`asyncio.run` ends by cancelling every task at once, ours included, and waits for them."""

    async def main():
        ready = asyncio.Event()
        task = asyncio.create_task(work(ready))
        await ready.wait()
        return task

    assert asyncio.run(main()).cancelled()


def test_appends_fail_rather_than_hang_when_the_event_loop_ends(sqlite_db):
    failures = []

    async def work(ready):
        async with Store(sqlite_db) as store:
            session_id = await store.create("/w")
            try:
                ready.set()
                await asyncio.Event().wait()
            finally:
                for word in ("last", "words"):
                    with pytest.raises(StoreError, match="closed") as failure:
                        await store.append(session_id, chunk(word, "m1"))
                    failures.append(failure)

    end_the_loop_during(work)
    assert len(failures) == 2


def test_a_host_in_a_background_task_lets_the_event_loop_end_during_a_turn(sqlite_db):
    async def work(ready):
        async def reply(turn):
            await turn.say("kept")
            await turn.flush()
            ready.set()
            await asyncio.Event().wait()

        async with connect(reply, db=sqlite_db) as client:
            await client.prompt("Hi")

    end_the_loop_during(work)
    assert sql(sqlite_db, "SELECT text FROM events WHERE text IS NOT NULL") == [("kept",)]


@pytest.mark.parametrize("body", ['{"sessionUpdatf": "_a"}', "[]"])
async def test_a_row_that_is_json_but_no_update_is_reported_as_damaged(sqlite_db, body):
    async with Store(sqlite_db) as store:
        session_id = await store.create("/w")
        forged = "INSERT INTO events (key, at, body, chunks) SELECT key + 1, at, ?, 0 FROM events"
        sql(sqlite_db, forged, body)
        with pytest.raises(StoreError, match="damaged"):
            await store.read(session_id)
