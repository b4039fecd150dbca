"""Throw-away PostgreSQL clusters, and plain SQL on either database."""

import contextlib
import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from tests.support.needs import installed, require
from tests.support.waiting import PATIENCE, eventually


def is_postgres(db):
    return db.startswith("postgres")


def connect(db):
    """An autocommitting connection from the database's own driver, as an auditor would open."""
    if not is_postgres(db):
        return sqlite3.connect(db, timeout=PATIENCE, isolation_level=None)
    import psycopg

    connection = psycopg.connect(db, autocommit=True)
    (path,) = connection.execute("SHOW search_path").fetchone()
    connection.execute(f"SET search_path = {path}, acp_host_private")
    return connection


def sql(db, statement, *values):
    """Run one statement, with `?` for each value, and return its rows as tuples."""
    with contextlib.closing(connect(db)) as connection:
        if values and is_postgres(db):
            statement = statement.replace("%", "%%").replace("?", "%s")
        cursor = connection.execute(statement, values) if values else connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def tables(db):
    """The names of the database's ordinary tables."""
    sqlite = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
    postgres = "SELECT tablename FROM pg_tables WHERE schemaname = ANY (current_schemas(false))"
    return [name for (name,) in sql(db, postgres if is_postgres(db) else sqlite)]


def postgres_program(name):
    """The path of `initdb`, `psql` and so on. Debian keeps the server's programs off PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = require(debian[-1] if debian else shutil.which("initdb"), "PostgreSQL is missing")
    return str(Path(initdb).resolve().with_name(name))


def postgres_release(version):
    """The programs of one major version, outside the checkout, where its server's user can read."""
    prefix = Path(f"/tmp/acp-host-tests-{os.geteuid()}/postgresql-{version}")
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
    return installed(prefix, *create, "--prefix", prefix, f"postgresql={version}") / "bin"


class Cluster:
    """A private server that listens only on a unix socket. Use it as a context manager."""

    def __init__(self, durable=False, programs=None):
        self._fsync = "on" if durable else "off"
        self._programs = programs or Path(postgres_program("initdb")).parent
        self._numbers = itertools.count()
        self._server = None

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="acp-pg-", dir="/tmp"))
        self._as_owner = {"cwd": self.directory, "env": {"PATH": os.defpath}}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self.directory, "postgres")
            self._as_owner["user"] = "postgres"
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C.UTF-8"]
        subprocess.run(
            [self._programs / "initdb", "--no-sync", "--wal-segsize=1", *options, "data"],
            check=True,
            stdout=subprocess.DEVNULL,
            **self._as_owner,
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self.directory)

    def start(self, *more, **env):
        settings = ["--listen_addresses=", f"--fsync={self._fsync}", "--max_connections=200"]
        settings += more
        with (self.directory / "log").open("ab") as log:
            self._server = subprocess.Popen(
                [self._programs / "postgres", "-D", "data", "-k", self.directory, *settings],
                stdout=log,
                stderr=log,
                **self._as_owner | {"env": self._as_owner["env"] | env},
            )
        eventually(self._is_ready, "PostgreSQL to start")

    def stop(self, crash=False):
        """Drop every connection and exit. With `crash`, the next start has to recover."""
        self._server.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._server.wait(PATIENCE)

    def restart(self, crash=False):
        self.stop(crash)
        self.start()

    def url(self, database="postgres", user="postgres"):
        return f"postgresql://{user}@/{database}?host={self.directory}"

    @contextlib.contextmanager
    def database(self):
        """The URL of a new, empty database, which is dropped afterwards."""
        name = f"test_{next(self._numbers)}"
        sql(self.url(), f"CREATE DATABASE {name}")
        yield self.url(name)
        if self._server.poll() is None:
            sql(self.url(), f"DROP DATABASE {name} WITH (FORCE)")

    def _is_ready(self):
        import psycopg

        assert self._server.poll() is None, (self.directory / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError):
            return sql(self.url(), "SELECT 1")
