"""Connections and transactions, and the list of what SQLite and PostgreSQL each do their way."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Final, NamedTuple, Self

from sqlalchemy import Connection as Connection  # other packages only pass one on
from sqlalchemy import Engine, Select, Table
from sqlalchemy.exc import DBAPIError

from acp_host.store.errors import StoreError, UnavailableError

Location = str | os.PathLike[str]

# Seconds between the steps of a long job, in which a writer that has been waiting gets its turn.
REST: Final = 0.004


class Advance(NamedTuple):
    """Move a session's head, provided that nobody else has moved it or taken the session."""

    key: int
    epoch: int
    old_head: int
    head: int
    chain: bytes


class Reindex(NamedTuple):
    """List an entity under these terms. Earlier ones may stay, as a search checks its matches."""

    key: int
    terms: list[str]
    replaces: bool = False  # whether it has earlier ones that are no longer needed


class Database(ABC):
    """Blocking, and safe to share between threads. All writes take turns on one connection."""

    name: str  # for messages; never holds a password
    engine: Engine
    _begin_read: str
    # How long a host must be seen without its lock before it counts as dead.
    death_grace: float

    def __init__(self) -> None:
        self._write_lock = threading.Lock()
        self._write_conn: Connection | None = None
        self.is_resting = False  # whether it is to stay disconnected while nobody asks anything
        self.has_unindexed = True  # as far as this process knows
        self._locks: dict[str, Any] = {}  # the connection that holds each, by host

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.disconnect()
        self.drop_locks()

    def disconnect(self) -> None:
        """Close the connections that are not in use. They are opened again as they are needed."""
        with self._write_lock:
            self._close_writer()
        self.engine.dispose()

    def _close_writer(self) -> None:
        if self._write_conn is not None:
            self._write_conn.close()
            self._write_conn = None

    def drop_locks(self) -> None:
        """Let go of what `hold_lock` took, as the end of this process would."""
        for host_id in list(self._locks):
            self.drop_lock(host_id)

    def drop_lock(self, host_id: str) -> None:
        if lock := self._locks.pop(host_id, None):
            lock.close()
            self.discard_lock(host_id)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A consistent snapshot, which blocks no writer."""
        with self.explained(), self.engine.connect() as conn:
            execute(conn, self._begin_read)
            try:
                yield conn
            finally:
                self._roll_back(conn)

    @contextmanager
    def write(self, *, tidily: bool = True) -> Iterator[Connection]:
        """A transaction that is on disk when the block ends.

        If not `tidily`, it leaves `tidy` to the writer's upkeep or to `changes`.
        """
        with self._write_lock, self.explained():
            conn = self._begin_write()
            try:
                yield conn
                self._commit(conn)
            except BaseException:
                self._roll_back(conn)
                raise

    def write_aside(self) -> AbstractContextManager[Connection]:
        """An untidy `write`, which on PostgreSQL keeps no other transaction waiting."""
        return self.write(tidily=False)

    @property
    @abstractmethod
    def is_untidy(self) -> bool: ...

    @abstractmethod
    def tidy(self) -> None:
        """Do the housekeeping that commits have made necessary."""

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the driver's errors into ours, without the SQL and the values that it carried."""
        try:
            yield
        except (DBAPIError, self.engine.dialect.loaded_dbapi.Error, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            original = getattr(error, "orig", error)
            cause = str(original).strip().partition("\n")[0]
            is_outage = isinstance(original, OSError) or self._is_outage(original)
            raise (UnavailableError if is_outage else StoreError)(f"{self.name}: {cause}") from None

    def _commit(self, conn: Connection) -> None:
        execute(conn, "COMMIT")

    def _writer(self) -> Connection:
        if self._write_conn is None or self._write_conn.invalidated:
            self._write_conn = self.engine.connect()
        return self._write_conn

    def _roll_back(self, conn: Connection) -> None:
        with suppress(Exception):
            conn.connection.rollback()
            return
        conn.invalidate()

    @abstractmethod
    def _is_outage(self, error: Exception) -> bool:
        """Whether one of the driver's errors would have struck any other statement too."""

    @abstractmethod
    def _begin_write(self) -> Connection: ...

    @abstractmethod
    def table_names(self, conn: Connection) -> set[str]: ...

    @abstractmethod
    def prepare_to_migrate(self) -> None: ...

    @abstractmethod
    def lock_schema(self, conn: Connection) -> None:
        """Keep other processes from migrating until this transaction ends."""

    @abstractmethod
    def finish_migration(self, conn: Connection) -> None:
        """Put the views where their users look for them."""

    @abstractmethod
    def insert(self, table: Table) -> Any:
        """An INSERT that has the `on_conflict_*` methods."""

    @abstractmethod
    def advance(self, conn: Connection, moves: Sequence[Advance]) -> set[int]:
        """Returns the keys of the sessions that moved."""

    @abstractmethod
    def add_commit(self, conn: Connection, spans: str) -> int:
        """Add a row to `commits`, and return its position."""

    @abstractmethod
    def horizon(self) -> int:
        """The position up to which no commit is still under way. Ask before taking a snapshot."""

    @abstractmethod
    def reindex(self, conn: Connection, changes: Sequence[Reindex]) -> None: ...

    @abstractmethod
    def matching(self, terms: Sequence[str], prefixes: Collection[str] = ()) -> Select[Any]:
        """Selects, as `key`, the entities that the full-text index lists under every term.

        A term that is among `prefixes` stands for any that begins with it.
        """

    @abstractmethod
    def unlisted(self, conn: Connection, terms: Mapping[int, str]) -> set[int]:
        """The keys of those entities that the full-text index does not list under their term."""

    @abstractmethod
    def notify(self, conn: Connection, sessions: Collection[int]) -> None:
        """Wake the other processes that watch these sessions, once this transaction commits."""

    @abstractmethod
    def changes(self, timeout: float, stop: threading.Event) -> set[int] | None:
        """Wait for other processes' writes. Returns their sessions, or None if it cannot tell."""

    @abstractmethod
    def hold_lock(self, host_id: str) -> bool:
        """Hold a lock that ends with this process. Returns whether it had to be taken anew."""

    @abstractmethod
    def is_alive(self, conn: Connection, host_id: str) -> bool:
        """Whether that host holds its lock."""

    @abstractmethod
    def evict_writer(self, conn: Connection, session: int, epoch: int) -> None:
        """End the transaction, if any, in which a session's silent holder has come to a halt."""

    @abstractmethod
    def discard_lock(self, host_id: str) -> None:
        """Clear away what a dead host's lock left behind."""


def execute(conn: Connection, sql: str) -> Any:
    cursor = conn.connection.cursor()
    cursor.execute(sql)
    return cursor
