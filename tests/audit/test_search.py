"""Search, and finding a session by the start of its ID."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from acp_host import Store
from acp_host.store.errors import StoreError, UnknownSessionError
from acp_host.store.queries.filters import Filter, find_text
from acp_host.store.queries.lookup import AmbiguousSessionError, resolve
from acp_host.store.queries.search import Probes, search
from tests.support.databases import is_postgres, sql
from tests.support.logs import found, problems, with_store, write
from tests.support.updates import chunk, tool, turn

ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"


@pytest.fixture
async def store(db):
    async with Store(db) as store:
        yield store


def marked(hits):
    return [[hit.snippet[start:end] for start, end in hit.matches] for hit in hits]


def test_whatever_is_typed_is_a_query(db, database):
    texts = [
        "Call foo.bar(1) in src/app/main.py, NOT the other -> one",
        "bar then foo; it's a Straße, and ＷＩＤＥ",
        "これは日本語のテキストです。数据库迁移",
        "本日 語学 " + "x" * 60,
    ]
    write(db, "s", *(turn(text) for text in texts))
    expected = {
        "foo.bar()": [["foo.bar"]],
        "foo bar": [["bar", "foo"], ["foo", "bar"]],
        '"then foo"': [["then foo"]],
        '"foo then"': [],
        "“other one”": [["other -> one"]],
        "app/main.py": [["app/main.py"]],
        'NOT "call': [["Call", "NOT"]],
        "it's": [["it's"]],
        "STRASSE wide": [["Straße", "ＷＩＤＥ"]],
        "日本語": [["日本語"]],
        "数据库": [["数据库"]],
        "語": [["語"], ["語"]],
        "->": [["->"]],
        "x" * 60: [["x" * 60]],
        "x" * 50: [["x" * 50]],
        "x" * 61: [],
        "oth": [["oth"]],
        "stras src/app/mai": [],
        "stras wid": [["Straß", "ＷＩＤ"]],
        "src/app/mai": [["src/app/mai"]],
        "src/ap/main": [],
        '"oth"': [],
        "ther": [],
        "fo": [],
        **{odd: [] for odd in ("", " ", '"', "*", "a:* & !b", "\0", "\ud83d", "\\", "%", "NEAR(")},
    }
    with database.read() as conn:
        assert {text: marked(search(database, conn, text)) for text in expected} == expected


def test_a_snippet_is_one_line_around_the_match(db):
    write(db, "s", turn("ﬁller\n" * 500 + "the Needle here\n" + "padding " * 500))
    (hit,) = found(db, "needle")
    assert marked([hit]) == [["Needle"]]
    assert hit.snippet[0] == hit.snippet[-1] == "…"
    assert len(hit.snippet) < 200
    assert "\n" not in hit.snippet
    assert (hit.session_id, hit.turn, hit.type, hit.seq) == ("s", 1, "user_message", 2)


def test_tool_calls_are_found_by_what_they_now_say(db):
    asked = tool("t", title="Draft", rawInput={"command": "rm -rf build"})
    write(
        db, "s", turn("Go", asked), [tool("t", title="Clean", status="failed", rawOutput="EBUSY")]
    )
    assert [hit.id for hit in found(db, "rm -rf ebusy clean")] == ["t"]
    assert found(db, "draft") == []


@pytest.mark.anyio
async def test_a_message_is_found_once_while_it_streams(db):
    later = [chunk("hay", messageId="m"), chunk("stack", messageId="m")]
    async with Store(db) as store:
        session = await store.create("/")
        await store.append(session, *turn("Go", chunk("early ", messageId="m")))
        for update in later:
            await store.append(session, update)
        assert sql(db, "SELECT id FROM entities WHERE open") == [("m",)]
        assert marked(found(db, "early")) == [["early"]]
        assert marked(found(db, "haystack")) == [["haystack"]]


@pytest.mark.anyio
async def test_a_store_settles_the_messages_that_it_leaves_open(db):
    async with Store(db) as store:
        store.open_journals = 2
        sessions = [await store.create("/") for _ in range(5)]
        for text in ("hay", "stack"):
            await asyncio.gather(*(store.append(s, chunk(text, messageId="m")) for s in sessions))
        for session in sessions:
            await store.append(session, chunk("s", messageId="m"))
        assert len(sql(db, "SELECT id FROM entities WHERE open")) <= 2
    assert sql(db, "SELECT id FROM entities WHERE open") == []
    assert len(found(db, '"haystacks"')) == 5
    assert problems(db) == []


@pytest.mark.anyio
async def test_filters_hold_for_settled_and_streaming_messages(db, store):
    for name, owner, cwd in (("a", "ann", "/a"), ("b", "bob", "/b"), ("c", "ann", "/b")):
        await store.create(cwd, session_id=name, owner=owner)
        await store.append(name, *turn("word"), chunk("word"))
    await store.delete("c")

    def sessions(**filters):
        return "".join(hit.session_id for hit in found(db, "word", **filters))

    assert sessions() == "bbaa"
    assert sessions(deleted=True) == "ccbbaa"
    assert sessions(owner="ann") == sessions(session_id="a") == "aa"
    assert sessions(cwd="/b") == "bb"
    assert sessions(session_id="b", owner="ann") == sessions(session_id="c") == ""
    assert sessions(limit=3) == "bba"
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    assert (sessions(since=tomorrow), sessions(until=tomorrow)) == ("", "bbaa")


def test_a_phrase_is_found_behind_many_near_misses(db):
    write(db, "s", turn("red fox"), [each for _ in range(300) for each in turn("fox red")])
    assert [hit.turn for hit in found(db, '"red fox"')] == [1]


def test_a_rare_word_costs_no_more_among_many_sessions(db, database):
    write(db, "first", turn("a zyzzyva among common words"))

    def work():
        """Steps of SQLite's machine, or rows that PostgreSQL read."""
        steps = []
        with database.read() as conn:
            if is_postgres(db):
                before = conn.exec_driver_sql(ROWS_READ).scalar()
            else:
                conn.connection.set_progress_handler(lambda: steps.append(1), 1)
            for text in ("zyzzyva", "common zyzzyva"):
                assert len(search(database, conn, text)) == 1
            if is_postgres(db):
                return conn.exec_driver_sql(ROWS_READ).scalar() - before
            conn.connection.set_progress_handler(None, 1)
        return len(steps)

    async def fill(store):
        async def one():
            session = await store.create("/")
            await store.append(session, *turn("common words", chunk("more words")), chunk("tail"))

        await asyncio.gather(*(one() for _ in range(1000)))

    alone = work()
    with_store(db, fill)
    if is_postgres(db):
        sql(db, "VACUUM ANALYZE")
    assert work() < alone + 500


def test_a_common_word_is_searched_no_further_than_needed(db, database):
    write(db, "s", [each for n in range(1000) for each in turn(f"common w{n % 200}")])
    if is_postgres(db):
        sql(db, "VACUUM ANALYZE")
        with database.read() as conn:
            before = conn.exec_driver_sql(ROWS_READ).scalar()
            hits = search(database, conn, "common", limit=2, probes=Probes((50,), 50))
            assert [hit.turn for hit in hits] == [1000, 999]
            assert conn.exec_driver_sql(ROWS_READ).scalar() - before < 500
    sql(db, "UPDATE entities SET body = 'fails whoever reads it' WHERE turn <> 2")
    with database.read() as conn:
        hits = find_text(database, conn, "common", Filter(turns=range(2, 3)), limit=20)
        assert [hit.snippet for hit in hits] == ["common w1"]
        with pytest.raises(StoreError):
            search(database, conn, "common")


def test_a_unique_prefix_names_a_session(db, database):
    for name in ("sess_ab12", "sess_ab34", "sess_ab345", "Mine", "MINE", "100%"):
        write(db, name)
    with database.read() as conn:
        for typed in ("ab1", "AB1", " Sess_AB12\n", "sess_ab12"):
            assert resolve(conn, typed) == "sess_ab12"
        assert [resolve(conn, typed) for typed in ("ab34", "Mine")] == ["sess_ab34", "Mine"]
        with pytest.raises(AmbiguousSessionError, match="'sess_ab12', 'sess_ab34'"):
            resolve(conn, "ab")
        for typed in ("", "%", "a_1", "zz", "\0"):
            with pytest.raises(UnknownSessionError):
                resolve(conn, typed)
