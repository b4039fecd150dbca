"""PostgreSQL as people have it: an application's database, with any address, rights and version."""

import contextlib

import psycopg
import pytest

from acp_host import StoreError
from acp_host.store.opening import open_database
from acp_host.store.postgres_address import parameters
from tests.support import logs
from tests.support.databases import Cluster, postgres_release, sql
from tests.support.updates import chunk, turn

THEIRS = ("sessions", "events", "search", "alembic_version")


def as_the_application(db, statement):
    with psycopg.connect(db, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def add_application(db):
    for table in THEIRS:
        as_the_application(db, f"CREATE TABLE public.{table} AS SELECT '0001' AS version_num")


def use(db, cli):
    logs.write(
        db, "s", turn("a hunter2 b", chunk("one "), chunk("two")), [chunk("x")], [chunk("y")]
    )
    logs.write(db, "doomed", turn("Bye"))
    cli("purge", "doomed", "--yes", "--db", db)
    cli("redact", "s", "--yes", "--db", db, input="hunter2")
    assert logs.problems(db) == [] and logs.found(db, "two")
    said = as_the_application(db, "SELECT text FROM acp_messages ORDER BY seq")
    assert said == [("a [redacted] b",), ("one two",), ("xy",)]
    title = "SELECT acp_json(payload) ->> 'cwd' FROM acp_events WHERE seq = 1"
    assert as_the_application(db, title) == [("/srv/shop",)]


@pytest.mark.parametrize("first_in_path", [None, "own"])
def test_an_applications_tables_are_never_touched(postgres_db, cli, first_in_path):
    add_application(postgres_db)
    db = postgres_db
    if first_in_path:
        as_the_application(db, "CREATE SCHEMA own")
        db += "&options=-csearch_path%3Down,public"
    use(db, cli)
    for table in THEIRS:
        assert as_the_application(db, f"SELECT * FROM public.{table}") == [("0001",)]
    homes = "SELECT DISTINCT schemaname FROM pg_views WHERE viewname ~ '^acp_'"
    assert as_the_application(db, homes) == [(first_in_path or "public",)]


@contextlib.contextmanager
def plain_user(db):
    sql(db, "CREATE ROLE plain LOGIN; GRANT ALL ON SCHEMA public TO plain")
    try:
        yield db.replace("postgres@", "plain@")
    finally:
        sql(db, "DROP OWNED BY plain CASCADE; DROP ROLE plain")


def test_a_user_who_may_not_make_a_schema(postgres_db, cli):
    with plain_user(postgres_db) as db:
        use(db, cli)
    add_application(postgres_db)
    with plain_user(postgres_db) as db:
        with pytest.raises(StoreError, match="CREATE SCHEMA") as refusal:
            open_database(db)
        sql(postgres_db, str(refusal.value).partition("Have it made: ")[2])
        use(db, cli)


@pytest.mark.parametrize("version", [14, 18])
def test_the_oldest_and_the_newest_version(version, cli, spawn):
    with Cluster(programs=postgres_release(version)) as cluster, cluster.database() as db:
        assert sql(db, "SHOW server_version")[0][0].startswith(f"{version}.")
        add_application(db)
        use(db, cli)
        client = spawn(db)
        session = client.new_session()
        said = client.prompt(session, ("repeat", 300, ("say", "a"), ("flush",)), ("tool", "Build"))
        fork = client.request("session/fork", client.setup_params(session))["sessionId"]
        assert client.load(fork).texts() == [said] == ["a" * 300]
        ((events,),) = sql(db, "SELECT count(*) FROM acp_events WHERE session_id = ?", fork)
        assert cli("events", "--db", db).stdout.count(f'"session_id":"{fork}"') == events
        assert logs.problems(db) == []
        client.close()


def test_an_older_server_is_named():
    refused = pytest.raises(StoreError, match="14 or later is needed, not 13")
    with Cluster(programs=postgres_release(13)) as cluster, refused:
        open_database(cluster.url())


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_an_encoding_that_cannot_hold_all_text_is_named(postgres_cluster, encoding):
    name = encoding.lower()
    sql(
        postgres_cluster.url(),
        f"CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0",
    )
    with pytest.raises(StoreError, match=f"{encoding}.*UTF8"):
        open_database(postgres_cluster.url(name))


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("host=x password=y", {"host": "x", "password": "y"}),
        ("postgresql://a:1,b:2/db", {"host": "a,b", "port": "1,2", "dbname": "db"}),
        ("postgres://%2Frun%2Fpg/db", {"host": "/run/pg", "dbname": "db"}),
        ("postgresql+asyncpg://h?ssl=true", {"host": "h", "sslmode": "require"}),
        ("postgresql://me:p@s/s@h", {"user": "me", "password": "p@s/s", "host": "h"}),
    ],
)
def test_addresses_as_people_write_them(address, expected):
    assert parameters(address) == expected


@pytest.mark.parametrize(
    "address",
    [
        "postgres://me:hun@ter2@/db?host=/nonexistent",
        "host=/nonexistent password=ter2",
        "host='ter2",
    ],
)
def test_a_failure_shows_no_part_of_the_password_and_makes_no_file(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError) as refusal:
        open_database(address)
    assert "ter2" not in str(refusal.value) and not list(tmp_path.iterdir())
