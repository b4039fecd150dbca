"""What is particular to SQLite."""

import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Final
from weakref import WeakSet

from sqlalchemy import Connection, Select, Table, column, create_engine, select, table, text
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.pool import QueuePool

from acp_host.codec import dumps_text, loads
from acp_host.store.database import Advance, Database, MoreText, Reindex, execute
from acp_host.store.errors import NoDatabaseError, StoreError
from acp_host.store.statement import EACH_ROW, Statement

BUSY_TIMEOUT: Final = 30.0
_POLL_INTERVAL: Final = 0.01
_QUIET_POLL_INTERVAL: Final = 0.05
_QUIET_AFTER: Final = 10.0  # seconds with no commit by another process

_PRAGMAS: Final = """
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA journal_size_limit = 16777216;
"""
# Each step of a statement waits for the GIL, so many rows travel as one JSON value.
_MOVABLE = Statement(
    text(
        "SELECT json_group_array(s.key) FROM json_each(:moves) CROSS JOIN sessions s"
        " WHERE s.key = json_extract(value, '$[0]')"
        " AND s.epoch = json_extract(value, '$[1]') AND s.head = json_extract(value, '$[2]')"
    )
)
_ADVANCE = Statement(
    text(
        "UPDATE sessions"
        " SET head = json_extract(value, '$[1]'), chain = substr(:chains, move.key * 32 + 1, 32)"
        " FROM json_each(:heads) AS move WHERE sessions.key = json_extract(value, '$[0]')"
    )
)
_INSERT_TEXT = Statement(
    text(
        f"{EACH_ROW}, run (key, at, ref, whole) AS MATERIALIZED ("
        " SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'),"
        " json_extract(value, '$[2]'), value FROM each_row)"
        " INSERT INTO events (key, at, ref, text) SELECT run.key + chunk.key, at, ref, value"
        " FROM run, json_each(whole, '$[3]') AS chunk"
    )
)
_BY_KEY: Final = "CAST(key AS INTEGER), value FROM json_each(:terms)"
_UNINDEX = Statement(text(f"INSERT INTO search (search, rowid, terms) SELECT 'delete', {_BY_KEY}"))
_INDEX = Statement(text(f"INSERT INTO search (rowid, terms) SELECT {_BY_KEY}"))
_search = table("search", column("rowid"), column("search"))
_opened: "WeakSet[Sqlite]" = WeakSet()


def is_database_file(path: Path) -> bool:
    """Whether a resolved path is, by any name, part of a database that this process has open.

    Nothing but SQLite may open such a file: closing it would drop the process's locks on it.
    """
    for database in list(_opened):
        own = [Path(f"{database.path}{end}") for end in ("", "-wal", "-shm", "-journal", "-hosts")]
        for file in (*own, *own[-1].glob("*")):
            with suppress(OSError):
                if path.is_relative_to(file) or path.samefile(file):
                    return True
    return False


class Sqlite(Database):
    _begin_read = "BEGIN"
    death_grace = 0.0

    def __init__(self, path: str, create: bool) -> None:
        super().__init__()
        if path in ("", ":memory:"):
            raise StoreError("The database must be a file: a log in memory would not last")
        if sqlite3.sqlite_version_info < (3, 35):
            raise StoreError(f"SQLite 3.35 or later is needed; Python has {sqlite3.sqlite_version}")
        self.path = Path(path).expanduser().resolve()
        self.name = str(self.path)
        self._lock_folder = Path(f"{self.path}-hosts")
        self._data_version: int | None = None
        self._quiet_at = 0.0
        self._frozen_as: tuple[int, bool] | None = None
        _opened.add(self)
        self.engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            max_overflow=-1,
            isolation_level="AUTOCOMMIT",
            paramstyle="named",
        )
        with self.explained():
            if create:
                self._create_file()
            elif not self.path.exists():
                raise NoDatabaseError(self.name, f"There is no database at {self.path}")
            if self.path.stat().st_size == 1:  # SQLite would take it for empty, and overwrite it
                raise StoreError(f"{self.path}: file is not a database")
            self._allow_for_permissions()

    def _allow_for_permissions(self) -> None:
        """Even a reader needs two files beside the database, which SQLite makes in its mode."""
        if not os.access(self.path.parent, os.W_OK) and not Path(f"{self.path}-wal").exists():
            self._frozen_as = self._stamp()  # they cannot be made, so it is read without locks
        if os.access(self.path, os.W_OK):
            for side in (f"{self.path}-wal", f"{self.path}-shm"):
                if not os.access(side, os.W_OK):  # perhaps left from when it was read-only
                    with suppress(OSError):
                        os.chmod(side, self.path.stat().st_mode & 0o777)

    def _stamp(self) -> tuple[int, bool]:
        return self.path.stat().st_mtime_ns, Path(f"{self.path}-wal").exists()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with super().read() as conn:
            yield conn
            if self._frozen_as and self._frozen_as != self._stamp():
                raise StoreError(
                    f"{self.path} changed while it was open in a read-only folder; open it again"
                )

    def _create_file(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Exclusive, because closing an existing file would drop this process's locks on it.
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?{'mode=ro&immutable=1' if self._frozen_as else 'mode=rw'}"
        conn = sqlite3.connect(uri, timeout=BUSY_TIMEOUT, uri=True, check_same_thread=False)
        try:
            conn.executescript(_PRAGMAS)
        except sqlite3.Error:
            conn.close()
            raise
        return conn

    def close(self) -> None:
        held = list(self._locks)
        super().close()
        _opened.discard(self)
        for host_id in held:
            self.discard_lock(host_id)

    def _begin_write(self) -> Connection:
        conn = self._writer()
        execute(conn, "BEGIN IMMEDIATE")
        return conn

    def table_names(self, conn: Connection) -> set[str]:
        return {name for (name,) in execute(conn, "SELECT name FROM sqlite_master")}

    def prepare_to_migrate(self) -> None:
        if self._frozen_as:
            return
        deadline = time.monotonic() + BUSY_TIMEOUT
        with self.explained(), self.engine.connect() as conn:
            while True:
                try:
                    if execute(conn, "PRAGMA journal_mode").fetchall() == [("wal",)]:
                        return
                    execute(conn, "PRAGMA auto_vacuum = INCREMENTAL")
                    execute(conn, "PRAGMA journal_mode = WAL").fetchall()
                    return
                except sqlite3.OperationalError as error:
                    # The switch to WAL ignores the busy timeout.
                    if "locked" not in str(error) or time.monotonic() > deadline:
                        raise
                    time.sleep(_POLL_INTERVAL)

    def lock_schema(self, conn: Connection) -> None:
        """A write transaction already excludes every other."""

    def insert(self, table: Table) -> Any:
        return insert(table)

    def advance(self, conn: Connection, moves: Sequence[Advance]) -> set[int]:
        (found,) = _MOVABLE.run(conn, moves=dumps_text([move[:3] for move in moves])).fetchone()
        keys = set(loads(found))
        moves = [move for move in moves if move.key in keys]
        heads = dumps_text([(move.key, move.head) for move in moves])
        _ADVANCE.run(conn, heads=heads, chains=b"".join([move.chain for move in moves]))
        return keys

    def insert_text(self, conn: Connection, runs: Sequence[MoreText]) -> None:
        if runs:
            _INSERT_TEXT.run(conn, rows=dumps_text([*map(tuple, runs)]))

    def reindex(self, conn: Connection, changes: Sequence[Reindex]) -> None:
        # FTS5 writes a segment whenever row IDs go backwards, so keep them in order.
        ordered = sorted(changes)
        if old := {str(key): " ".join(terms) for key, terms, _ in ordered if terms}:
            _UNINDEX.run(conn, terms=dumps_text(old))
        if new := {str(key): " ".join(terms) for key, _, terms in ordered if terms}:
            _INDEX.run(conn, terms=dumps_text(new))

    def matching(self, terms: Sequence[str], prefixes: Collection[str] = ()) -> Select[Any]:
        query = " ".join(f'"{term}"*' if term in prefixes else f'"{term}"' for term in terms)
        return select(_search.c.rowid.label("key")).where(_search.c.search.match(query))

    def notify(self, conn: Connection, sessions: Collection[int]) -> None:
        """Every commit already changes `data_version`."""

    def changes(self, timeout: float, stop: threading.Event) -> set[int] | None:
        deadline = time.monotonic() + timeout
        interval = _POLL_INTERVAL if time.monotonic() < self._quiet_at else _QUIET_POLL_INTERVAL
        while not stop.wait(interval) and time.monotonic() < deadline:
            # Asked on the writing connection, it does not count this process's own commits.
            with self._write_lock, self.explained():
                (version,) = execute(self._writer(), "PRAGMA data_version").fetchone()
            if version != self._data_version:
                if self._data_version is not None:
                    self._quiet_at = time.monotonic() + _QUIET_AFTER
                self._data_version = version
                return None
        return set()

    # A host's lock is an exclusive transaction on an empty file of its own. SQLite makes that
    # portable, visible within one process, and not inherited by children.

    def hold_lock(self, host_id: str) -> bool:
        if host_id in self._locks:
            return False
        with self.explained():
            self._lock_folder.mkdir(mode=0o700, exist_ok=True)
            lock = sqlite3.connect(self._lock_folder / host_id, check_same_thread=False)
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        self._locks[host_id] = lock
        return True

    def is_alive(self, conn: Connection, host_id: str) -> bool:
        uri = f"{(self._lock_folder / host_id).as_uri()}?mode=ro"
        try:
            with closing(sqlite3.connect(uri, timeout=0, uri=True)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.OperationalError as error:
            return error.sqlite_errorcode == sqlite3.SQLITE_BUSY or os.path.exists(
                self._lock_folder / host_id
            )
        return False

    def evict_writer(self, conn: Connection, session: int, epoch: int) -> None:
        """There is one writer at a time, and it is the caller."""

    def discard_lock(self, host_id: str) -> None:
        with suppress(OSError):
            (self._lock_folder / host_id).unlink()
