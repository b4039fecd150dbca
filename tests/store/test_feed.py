"""The feed, and the tail and packed rows that lie behind it."""

import asyncio
import json
import random
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing

import pytest

from acp_host import Store
from acp_host.conversation.events import rfc3339
from acp_host.store import commits, packing
from acp_host.store.errors import StoreError
from acp_host.store.feed import FeedReader
from acp_host.store.opening import open_database
from tests.support import logs, processes
from tests.support.databases import sql
from tests.support.processes import ACP_HOST
from tests.support.updates import chunk, tool, turn
from tests.support.wires import ProcessWire


def feed(db, after=None):
    async def read(store):
        return [item async for item in store.feed(after=after)]

    return logs.with_store(db, read)


def places(items):
    return [(item.session_id, item.seq) for item in items]


def tidy(db):
    with open_database(db) as database:
        horizon = database.horizon()
        with database.write() as conn:
            for lane in range(packing.LANES):
                packing.pack_lane(conn, lane, horizon)
            commits.merge(conn, horizon)


def interleave(db, seed=0):
    """Returns the order in which the events were committed."""
    rng, order = random.Random(seed), []

    async def work(store):
        for name in "abc":
            order.append((await store.create("/", session_id=name), 1))
        for name in rng.choices("abc", k=120):
            texts = rng.choices(
                [text for text in logs.AWKWARD if text != "\0"], k=rng.randint(1, 3)
            )
            updates = [tool("t", title="x")] if rng.random() < 0.1 else [*map(chunk, texts)]
            head = await store.append(name, *updates)
            order.extend((name, head - back) for back in reversed(range(len(updates))))

    logs.with_store(db, work)
    return order


def test_packing_and_merging_change_nothing_that_a_reader_sees(db):
    order = interleave(db)

    def seen():
        rows = "session_id, seq, turn, kind, message_id, CAST(at AS text), text, payload"
        views = [f"{rows} FROM acp_events", "session_id, seq, text FROM acp_messages"]
        return feed(db), logs.exported(db), [sorted(sql(db, f"SELECT {v}"), key=str) for v in views]

    before = seen()
    assert places(before[0]) == order and len(sql(db, "SELECT 1 FROM tail")) > 50
    tidy(db)
    assert sql(db, "SELECT count(*) FROM tail UNION ALL SELECT count(*) FROM commits") == [
        (0,),
        (1,),
    ]
    assert sql(db, "SELECT 1 FROM events WHERE times IS NOT NULL")
    assert seen() == before and logs.problems(db) == []


def test_the_views_have_the_text_of_a_message_that_is_partly_packed(db):
    async def work(store):
        await store.create("/", session_id="s")
        for number in range(6):
            await store.append("s", chunk(f"{number} ", "m"))
            if number == 2:
                await asyncio.to_thread(tidy, db)
        return sql(db, "SELECT text FROM acp_messages")

    assert logs.with_store(db, work) == [("0 1 2 3 4 5 ",)]


def test_the_database_refuses_to_change_or_lose_the_tail(db):
    interleave(db)
    for statement in ("UPDATE tail SET at = 0", "DELETE FROM tail"):
        with pytest.raises(Exception, match="append-only"):
            sql(db, statement)


@pytest.mark.parametrize("merged", [False, True])
def test_a_reader_can_go_on_from_every_cursor(db, merged):
    interleave(db)
    items = feed(db)
    if merged:
        tidy(db)
    with open_database(db) as database:
        for index in [*range(0, len(items), 7), len(items) - 1]:
            reader = FeedReader(database, items[index].cursor)
            assert [item for page in iter(reader.page, []) for item in page] == items[index + 1 :]


@pytest.mark.parametrize("cursor", ["", "7", "1-1-1; DROP", "999-1-1-0", "1-9-1-0", "1-1-99-0"])
def test_a_cursor_that_this_feed_never_gave_is_refused(sqlite_db, cursor):
    logs.write(sqlite_db, "s", turn("Hi"))
    with pytest.raises(ValueError, match="cursor"):
        feed(sqlite_db, cursor)


def test_a_commit_that_is_overtaken_is_not_passed(postgres_db):
    logs.write(postgres_db, "s")
    with open_database(postgres_db) as slow, open_database(postgres_db) as database:
        cursor = feed(postgres_db)[-1].cursor
        with slow.write() as conn:
            commits.record(slow, conn, [(1, 1, 1)])
            reader = FeedReader(database, cursor)
            logs.write(postgres_db, "later")
            assert reader.page() == []
        assert places(reader.page()) == [("s", 1), ("later", 1)]
        with pytest.raises(StoreError), slow.write() as conn:
            commits.record(slow, conn, [(1, 1, 1)])
            logs.write(postgres_db, "last")
            raise StoreError("rolled back")
        assert places(reader.page()) == [("last", 1)]


@pytest.mark.anyio
async def test_a_follower_that_keeps_restarting_misses_nothing_of_many_writers(db):
    async def write(store, name):
        await store.create("/", session_id=name)
        for number in range(100):  # enough commits for each process to pack and merge
            await store.append(name, chunk(f"{number} "))

    async with AsyncExitStack() as stack:
        reading, *nodes = [await stack.enter_async_context(Store(db)) for _ in range(5)]
        writers = asyncio.gather(*(write(s, f"{n}{m}") for n, s in enumerate(nodes) for m in "ab"))
        seen, cursor = defaultdict(list), None
        while sum(map(len, seen.values())) < 808:
            async with aclosing(reading.feed(after=cursor, follow=True)) as items:
                for _ in range(101):
                    item = await anext(items)
                    seen[item.session_id].append(item.seq)
                    cursor = item.cursor
        await writers
    assert list(seen.values()) == [list(range(1, 102))] * 8


def test_purges_redactions_forks_and_imports_appear(db, cli, spawn, tmp_path):
    client = spawn(db)
    session = client.new_session()
    client.prompt(session, "the hunter2 word")
    fork = client.request("session/fork", client.setup_params(session))["sessionId"]
    start = feed(db)
    assert places(start) == [(s, e.seq) for s in (session, fork) for e in logs.events(db, s)]

    other = str(tmp_path / "other.db")
    logs.imported(db, logs.exported(logs.write(other, "new") and other))
    cli("purge", fork, "--yes", "--db", db)
    cli("redact", session, "--yes", "--db", db, input="hunter2")
    assert [(i.session_id, i.event.kind) for i in feed(db, start[-1].cursor)] == [
        ("new", "_host/created"),
        (fork, "_host/purged"),
        (session, "_host/redacted"),
    ]
    again = b"".join(item.event.raw for item in feed(db))
    assert b"hunter2" not in again and b"the [redacted] word" in again


def test_the_command_prints_json_lines_and_keeps_its_place(db, cli, tmp_path):
    file = tmp_path / "cursor"

    def printed(*options):
        output = cli("events", "--db", db, *options).stdout
        assert "\x1b" not in output and "\x9b" not in output
        return [json.loads(line) for line in output.split("\n")[:-1]]

    logs.write(db, "s", turn("\x1b[2J\x9b\u2028", chunk("a")))
    first = printed("--cursor-file", file)
    assert [(line["cursor"], line["seq"], line["at"], line["update"]) for line in first] == [
        (item.cursor, item.seq, rfc3339(item.event.at), item.event.update) for item in feed(db)
    ]
    assert printed("--after", first[1]["cursor"]) == first[2:]
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    logs.write(db, "t")
    assert [line["session_id"] for line in printed("--cursor-file", file)] == ["t"]
    assert printed("--cursor-file", file, "--after", first[0]["cursor"]) == []

    follower = ProcessWire(
        [*ACP_HOST, "events", "--follow", "--cursor-file", str(file), "--db", db]
    )
    logs.write(db, "u")
    assert json.loads(follower.receive())["session_id"] == "u"
    follower.close()
    file.write_text("nonsense")
    assert "not a cursor" in cli("events", "--cursor-file", file, "--db", db, status=1).stderr


def test_a_cursor_from_beyond_a_restored_backup_stays_refused(sqlite_db, tmp_path):
    logs.write(sqlite_db, "s")
    sql(sqlite_db, "VACUUM INTO ?", str(tmp_path / "backup.db"))
    logs.write(sqlite_db, "s", turn("lost"), new=False)
    with open_database(sqlite_db) as database:
        follower = FeedReader(database)
        cursor = follower.page()[-1].cursor
        processes.run(["sqlite3", sqlite_db, f".restore {tmp_path / 'backup.db'}"])
        for text in ("in its place", "beyond it"):
            logs.write(sqlite_db, "s", turn(text), new=False)
            with pytest.raises(ValueError, match="restored"):
                FeedReader(database, cursor)
        with pytest.raises(ValueError, match="restored"):
            follower.page()


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_does_not_fit_leaves_whole_lines_and_the_cursor(
    sqlite_db, tmp_path, unbuffered
):
    out, cursor = tmp_path / "out", tmp_path / "cursor"

    def run(limit):
        script = f'ulimit -f {limit}; "$@" >> {out}'
        command = [*ACP_HOST, "events", "--cursor-file", str(cursor), "--db", sqlite_db]
        return processes.run(
            ["sh", "-c", script, "sh", *command], env={"PYTHONUNBUFFERED": unbuffered}
        )

    logs.write(sqlite_db, "s", turn("x " * 1_000_000))
    cut = run(1000)
    assert cut.returncode == 1 and cut.stderr == "Error: Cannot write: File too large\n"
    assert run("unlimited").returncode == 0
    assert [json.loads(line)["cursor"] for line in out.open()] == [
        i.cursor for i in feed(sqlite_db)
    ]
