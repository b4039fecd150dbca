import os
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from alembic.script import ScriptDirectory

from acp_host import StoreError
from acp_host.store.migrate import alembic_config
from acp_host.store.opening import open_database
from acp_host.store.tables import REVISION
from tests.support.databases import sql, tables


def test_the_revision_constant_is_the_latest_migration():
    assert ScriptDirectory.from_config(alembic_config()).get_heads() == [REVISION]


def test_migrations_build_the_declared_schema(db):
    config = alembic_config()
    with open_database(db) as database, database.engine.connect() as conn:
        config.attributes["connection"] = conn
        assert command.check(config) is None  # it raises on any difference


def test_opening_a_current_database_does_not_import_alembic(sqlite_db):
    open_database(sqlite_db).close()
    code = (
        "import sys; from acp_host.store.opening import open_database;"
        "open_database(sys.argv[1]).close(); print('alembic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, sqlite_db]).strip() == b"False"


def test_a_database_from_a_newer_release_is_refused(db):
    open_database(db).close()
    sql(db, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match=r"newer acp-host \(format 9999\)"):
        open_database(db)
    assert sql(db, "SELECT * FROM alembic_version") == [("9999",)]


def test_another_programs_sqlite_database_is_refused(sqlite_db):
    sql(sqlite_db, "CREATE TABLE alembic_version (version_num text)")
    sql(sqlite_db, "INSERT INTO alembic_version VALUES ('0001')")
    with pytest.raises(StoreError, match="not an acp-host database"):
        open_database(sqlite_db)
    assert list(tables(sqlite_db)) == ["alembic_version"]


@pytest.mark.parametrize("kind", ["sqlite", "text", "one byte"])
def test_a_file_that_is_not_ours_is_left_byte_for_byte(tmp_path, kind):
    path = tmp_path / "theirs" / "file"
    path.parent.mkdir()
    if kind == "sqlite":
        with closing(sqlite3.connect(path)) as conn:
            conn.execute("CREATE TABLE notes (body)")
    else:
        path.write_text("Dear diary\n" * 100 if kind == "text" else "x")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=r"not (a|an acp-host) database"):
        open_database(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == ["file"]


def test_a_new_database_is_private_and_durable(tmp_path):
    path = tmp_path / "a folder?#%" / "sessions.db"
    with open_database(path) as database, database.write() as conn:
        pragmas = ("journal_mode", "synchronous")
        assert [conn.exec_driver_sql(f"PRAGMA {p}").scalar() for p in pragmas] == ["wal", 2]
        modes = {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert modes == {0o600}
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


def test_a_sqlite_url_names_the_same_file_as_its_path(sqlite_db):
    with open_database(f"sqlite:///{sqlite_db}"):
        assert Path(sqlite_db).exists()


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        (":memory:", "must be a file"),
        ("mysql://somewhere/db", "Unsupported database mysql://"),
        ("postgres://me:hunter2@/db?host=/nonexistent", "No such file or directory"),
    ],
)
def test_an_unusable_location_is_explained_without_its_password(location, cause):
    with pytest.raises(StoreError, match=cause) as refusal:
        open_database(location)
    assert "hunter2" not in str(refusal.value)


def test_an_old_sqlite_is_named_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    with pytest.raises(StoreError, match=r"SQLite 3\.35 or later"):
        open_database(tmp_path / "sessions.db")
    assert not list(tmp_path.iterdir())
