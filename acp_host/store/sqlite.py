"""What is particular to SQLite."""

import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Final, cast
from urllib.parse import quote
from weakref import WeakSet

from sqlalchemy import Connection, Select, Table, column, create_engine, select, table, text
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.pool import QueuePool

from acp_host.codec import dumps_text, loads
from acp_host.conversation.events import MAX_SEQ
from acp_host.store.database import Advance, Database, Reindex, execute
from acp_host.store.errors import NoDatabaseError, StoreError, UnavailableError
from acp_host.store.sqlite_files import WAL_BYTES, Files
from acp_host.store.statement import Statement

BUSY_TIMEOUT: Final = 30.0
_POLL_INTERVAL: Final = 0.01
_QUIET_POLL_INTERVAL: Final = 0.05
_QUIET_AFTER: Final = 10.0  # seconds with no commit by another process
_CHECKPOINT_AFTER: Final = 1.0  # seconds with no commit by this one; less if the WAL is large
_OUTAGES: Final = ("BUSY", "LOCKED", "FULL", "IOERR", "READONLY", "CANTOPEN", "PERM")

_PRAGMAS: Final = f"""
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA wal_autocheckpoint = 0;
    PRAGMA journal_size_limit = {WAL_BYTES};
"""
# Each step of a statement waits for the GIL, so many rows travel as one JSON value.
# Two numbers share an integer, as taking them out of an array would cost more than the update.
_MOVABLE = Statement(
    text(
        "SELECT json_group_array(s.key) FROM json_each(:leases) AS lease CROSS JOIN sessions s"
        " WHERE s.key = CAST(lease.key AS INTEGER) AND s.epoch << 32 | s.head = value"
    )
)
_ADVANCE = Statement(
    text(
        f"UPDATE sessions SET head = value & {MAX_SEQ}, chain = substr(:chains, h.key * 32 + 1, 32)"
        " FROM json_each(:heads) AS h WHERE sessions.key = value >> 32"
    )
)
_ADD_COMMIT = Statement(text("INSERT INTO commits (spans) VALUES (:spans)"))
_INDEX = Statement(
    text(
        "INSERT INTO search (rowid, terms)"
        " SELECT CAST(key AS INTEGER), value FROM json_each(:terms)"
    )
)
_UNLISTED = Statement(
    text(
        "SELECT json_extract(value, '$[0]') FROM json_each(:terms)"
        " WHERE NOT EXISTS (SELECT 1 FROM search"
        " WHERE search MATCH json_extract(value, '$[1]')"
        " AND rowid = json_extract(value, '$[0]'))"
    )
)
_search = table("search", column("rowid"), column("search"))
_opened: WeakSet[Sqlite] = WeakSet()


def _uri(path: Path, options: str) -> str:
    """Not by `Path.as_uri`, which imports an HTTP client."""
    return f"file:{quote(os.fsencode(path.as_posix()), safe='/:')}?{options}"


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

    def __init__(self, path: str, create: bool, use_reserve: bool = False) -> None:
        super().__init__()
        if path in ("", ":memory:"):
            raise StoreError("The database must be a file: a log in memory would not last")
        if sqlite3.sqlite_version_info < (3, 35):
            raise StoreError(f"SQLite 3.35 or later is needed; Python has {sqlite3.sqlite_version}")
        self.path = Path(path).expanduser().resolve()
        self.name = str(self.path)
        self.files = Files(self.path)
        self.is_short_of_room = False
        self._lock_folder = self.files.folder
        self._checkpointer: sqlite3.Connection | None = None
        self._checkpoint_at: float | None = None  # if it has committed since its last one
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
                self.files.create()
            elif not self.path.exists():
                raise NoDatabaseError(self.name, f"There is no database at {self.path}")
            if self.path.stat().st_size == 1:  # SQLite would take it for empty, and overwrite it
                raise StoreError(f"{self.path}: file is not a database")
            self._allow_for_permissions()
            self.files.remember(self.path)
            self.is_short_of_room = use_reserve and self.files.use_reserve()

    def _allow_for_permissions(self) -> None:
        """Even a reader needs two files beside the database, which SQLite makes in its mode."""
        if not os.access(self.path.parent, os.W_OK) and not Path(f"{self.path}-wal").exists():
            self._frozen_as = self._stamp()  # they cannot be made, so it is read without locks
        if os.access(self.path, os.W_OK):
            for side in (f"{self.path}-wal", f"{self.path}-shm"):
                if not os.access(side, os.W_OK):  # perhaps left from when it was read-only
                    with suppress(OSError):
                        os.chmod(side, self.path.stat().st_mode & 0o777)

    @property
    def _pool(self) -> QueuePool:
        return cast(QueuePool, self.engine.pool)

    def _stamp(self) -> tuple[int, bool]:
        return self.path.stat().st_mtime_ns, Path(f"{self.path}-wal").exists()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        self._check_in_place()
        with super().read() as conn:
            yield conn
            if self._frozen_as and self._frozen_as != self._stamp():
                raise StoreError(
                    f"{self.path} changed while it was open in a read-only folder; open it again"
                )

    @contextmanager
    def write(self, *, tidily: bool = True) -> Iterator[Connection]:
        try:
            with super().write() as conn:
                yield conn
        finally:
            if self.files.are_lost or (tidily and self.is_untidy):
                self._checkpoint()

    @property
    def is_untidy(self) -> bool:
        return self.files.wal_bytes > WAL_BYTES

    def tidy(self) -> None:
        self._checkpoint()
        self.files.wal_bytes = 0  # the file shrinks only at the next commit

    def _commit(self, conn: Connection) -> None:
        self._check_in_place()
        super()._commit(conn)
        if self.is_untidy:  # unless this commit began the WAL again
            with suppress(OSError):
                self.files.look()
        self._checkpoint_at = time.monotonic() + _CHECKPOINT_AFTER / (10 if self.is_untidy else 1)

    def _check_in_place(self) -> None:
        with self.explained():
            self.files.look()
        if self.files.are_lost:
            raise UnavailableError(
                f"{self.path} was moved, deleted or replaced while it was in use. "
                "Restart the editor or the host"
            )

    def _checkpoint(self) -> None:
        """Copy the WAL into the database, unless that has to wait. Save it, if the file is lost."""
        with self._write_lock, suppress(StoreError), self.explained():
            if self._write_conn is None:
                return
            execute(self._write_conn, "BEGIN IMMEDIATE")
            try:
                is_whole = self.copy_wal()
            finally:
                self._roll_back(self._write_conn)
            if is_whole:
                self._checkpoint_at = None
                (self.files.remove_wal if self.files.are_lost else self.files.keep_reserve)()

    def copy_wal(self) -> bool:
        """Checkpoint, and return whether no reader held part of the WAL back.

        Only in a write transaction: before SQLite 3.51.3, a checkpoint that races another
        connection's commit can corrupt the database. SQLite's own checkpoints are off.
        """
        assert self._checkpointer
        busy, frames, copied = self._checkpointer.execute("PRAGMA wal_checkpoint").fetchone()
        return bool(not busy and frames == copied)

    def _connect(self) -> sqlite3.Connection:
        self._check_in_place()
        uri = _uri(self.path, "mode=ro&immutable=1" if self._frozen_as else "mode=rw")
        conn = sqlite3.connect(uri, timeout=BUSY_TIMEOUT, uri=True, check_same_thread=False)
        try:
            conn.executescript(_PRAGMAS)
        except sqlite3.Error:
            conn.close()
            raise
        return conn

    def close(self) -> None:
        super().close()
        _opened.discard(self)

    def disconnect(self) -> None:
        with suppress(OSError):
            self.files.look()
        if self.files.are_lost or self._checkpoint_at:
            self._checkpoint()
        super().disconnect()

    def _writer(self) -> Connection:
        if self._write_conn is None or self._write_conn.invalidated:
            self._close_writer()
            self._checkpointer = self._connect()  # now, as it cannot be opened once a file is lost
            # SQLite's own waits grow to 100 ms, in which a long job would take the lock again.
            execute(super()._writer(), "PRAGMA busy_timeout = 3")
            self.files.remember(self.files.wal, self.files.shm)
        return super()._writer()

    def _close_writer(self) -> None:
        if self._checkpointer:
            self._checkpointer.close()
            self._checkpointer = None
            self.files.forget_wal()
        super()._close_writer()

    def _begin_write(self) -> Connection:
        conn, deadline = self._writer(), time.monotonic() + BUSY_TIMEOUT
        while True:
            try:
                execute(conn, "BEGIN IMMEDIATE")
                return conn
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise

    def _is_outage(self, error: Exception) -> bool:
        return any(f"SQLITE_{name}" in getattr(error, "sqlite_errorname", "") for name in _OUTAGES)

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

    def finish_migration(self, conn: Connection) -> None:
        """A file has but one place for them."""

    def insert(self, table: Table) -> Any:
        return insert(table)

    def advance(self, conn: Connection, moves: Sequence[Advance]) -> set[int]:
        leases = dumps_text({str(move.key): move.epoch << 32 | move.old_head for move in moves})
        keys = set(loads(_MOVABLE.run(conn, leases=leases).fetchone()[0]))
        moves = [move for move in moves if move.key in keys]
        heads = dumps_text([move.key << 32 | move.head for move in moves])
        _ADVANCE.run(conn, heads=heads, chains=b"".join([move.chain for move in moves]))
        return keys

    def add_commit(self, conn: Connection, spans: str) -> int:
        return int(_ADD_COMMIT.run(conn, spans=spans).lastrowid)

    def horizon(self) -> int:
        with self.read() as conn:
            return int(execute(conn, "SELECT max(position) FROM commits").fetchall()[0][0] or 0)

    def reindex(self, conn: Connection, changes: Sequence[Reindex]) -> None:
        # FTS5 writes a segment whenever row IDs go backwards, so keep them in order.
        if new := {str(key): " ".join(terms) for key, terms, _ in sorted(changes) if terms}:
            _INDEX.run(conn, terms=dumps_text(new))

    def matching(self, terms: Sequence[str], prefixes: Collection[str] = ()) -> Select[Any]:
        query = " ".join(f'"{term}"*' if term in prefixes else f'"{term}"' for term in terms)
        return select(_search.c.rowid.label("key")).where(_search.c.search.match(query))

    def unlisted(self, conn: Connection, terms: Mapping[int, str]) -> set[int]:
        pairs = dumps_text([(key, f'"{term}"') for key, term in terms.items()])
        return {key for (key,) in _UNLISTED.run(conn, terms=pairs)}

    def notify(self, conn: Connection, sessions: Collection[int]) -> None:
        """Every commit already changes `data_version`."""

    def changes(self, timeout: float, stop: threading.Event) -> set[int] | None:
        deadline = time.monotonic() + timeout
        interval = _POLL_INTERVAL if time.monotonic() < self._quiet_at else _QUIET_POLL_INTERVAL
        while not stop.wait(interval) and time.monotonic() < deadline:
            self.files.look()
            is_quiet = self._checkpoint_at and time.monotonic() > self._checkpoint_at
            if is_quiet or self.files.are_lost:  # so that the file alone has it all
                self._checkpoint()
            if self.is_resting and (self._write_conn or self._pool.checkedin()):
                self._data_version = None
                self.disconnect()
            # Asked on the writing connection, it does not count this process's own commits.
            with self._write_lock, self.explained():
                if self.is_resting or self.files.are_lost:
                    continue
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
        uri = _uri(self._lock_folder / host_id, "mode=ro")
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
