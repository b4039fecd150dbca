"""What is particular to PostgreSQL."""

import secrets
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from selectors import EVENT_READ, DefaultSelector
from typing import Any, Final

from sqlalchemy import (
    Connection,
    Select,
    Table,
    cast,
    column,
    create_engine,
    func,
    select,
    text,
)
from sqlalchemy import table as table_clause
from sqlalchemy.dialects.postgresql import TSQUERY, insert

from acp_host.codec import dumps_text
from acp_host.store.database import Advance, Database, Reindex, execute
from acp_host.store.errors import StoreError
from acp_host.store.postgres_address import display_name, parameters
from acp_host.store.postgres_schema import Schemas, choose, quoted
from acp_host.store.statement import Statement

_CHANNEL: Final = "acp_host"
_SCHEMA_LOCK: Final = -0x6163705F686F7374
_MAX_NOTIFIED: Final = 500  # sessions; a payload must stay under 8,000 bytes
_TERMS_PER_ROW: Final = 4000  # a tsvector must stay under 1 MB

_DEFAULTS: Final[dict[str, Any]] = {"connect_timeout": 10, "tcp_user_timeout": 30_000}
_FORCED: Final[dict[str, Any]] = {"client_encoding": "utf8", "autocommit": True}
_OUTAGES: Final = ("08", "25", "53", "55", "57", "58")  # classes of SQLSTATE
_PUBLIC: Final = """
    SELECT 'VIEW ' || oid::regclass FROM pg_class WHERE relkind = 'v' AND relname ~ '^acp_'
    AND relnamespace = quote_ident(current_schema)::regnamespace
    UNION ALL SELECT 'FUNCTION ' || oid::regprocedure FROM pg_proc WHERE proname ~ '^acp_'
    AND pronamespace = quote_ident(current_schema)::regnamespace
"""

_SETTINGS: Final = """
    SET lock_timeout = '30s';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off';
    SELECT set_config(name, 'lz4', false) FROM pg_settings
    WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals);
    SET jit = off
"""
# A paused process must not keep a session's row locked against its successor.
_BEGIN_WRITE: Final = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '10s'"
# The server frees the lock of a machine that has vanished. Waiting for it must not delay beats.
_LOCK_SETTINGS: Final = """
    SET lock_timeout = '250ms';
    SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3
"""

_ADVANCE = Statement(
    text(
        "UPDATE sessions SET head = move.head, chain = decode(move.chain, 'hex')"
        " FROM json_to_recordset(CAST(:moves AS json))"
        " AS move (key bigint, epoch bigint, old_head bigint, head bigint, chain text)"
        " WHERE sessions.key = ANY (CAST(:keys AS bigint[])) AND sessions.key = move.key"
        " AND sessions.epoch = move.epoch AND sessions.head = move.old_head"
        " RETURNING sessions.key"
    )
)
# Positions are drawn in one order and committed in another, and a reader that passed one which was
# still on its way would never see it. So a writer first takes a lock, which nobody waits for, whose
# number is below its position. A reader stops at the lowest such lock.
_SEQUENCE: Final = "commits_position_seq"
_LOCKS: Final = f"((CAST(CAST('{_SEQUENCE}' AS regclass) AS bigint) & 16383 | 16384) << 48)"
_ADD_COMMIT = Statement(
    text(
        "WITH locked AS MATERIALIZED"
        f" (SELECT pg_advisory_xact_lock_shared({_LOCKS} + last_value - 1) FROM {_SEQUENCE})"
        " INSERT INTO commits (spans) SELECT :spans FROM locked RETURNING position"
    )
)
_LAST_DRAWN: Final = f"SELECT last_value - (NOT is_called)::int FROM {_SEQUENCE}"
_LOWEST_LOCK: Final = (
    f"SELECT min(number) FROM (SELECT (classid::bigint << 32 | objid::bigint) # {_LOCKS} AS number"
    " FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())) held"
    " WHERE number >> 48 = 0"
)
_UNINDEX = Statement(text("DELETE FROM search WHERE entity = :key"))
_INDEX = Statement(
    text(
        "INSERT INTO search (entity, terms)"
        " VALUES (:key, array_to_tsvector(string_to_array(:terms, ' ')))"
    )
)
_UNLISTED = Statement(
    text(
        "SELECT CAST(pair ->> 0 AS bigint) FROM json_array_elements(CAST(:terms AS json)) pair"
        " WHERE (SELECT bool_or(pair ->> 1 = ANY (tsvector_to_array(terms))) FROM search"
        " WHERE entity = CAST(pair ->> 0 AS bigint)) IS NOT TRUE"
    )
)
_NOTIFY = Statement(text(f"SELECT pg_notify('{_CHANNEL}', :payload)"))
_PROBE = Statement(text("SELECT pg_try_advisory_xact_lock_shared(:lock)"))
# A row's xmax is the transaction that is changing it. A young one is a rival's claim.
_EVICT = Statement(
    text(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE backend_xid = (SELECT xmax FROM sessions WHERE key = :key AND epoch = :epoch)"
        " AND usename = current_user AND xact_start < now() - interval '0.5 seconds'"
    )
)
_search = table_clause("search", column("entity"), column("terms"))


class Postgres(Database):
    _begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    # A live host loses its lock with its connection, and needs a moment to take it again.
    death_grace = 2.0

    def __init__(self, address: str) -> None:
        super().__init__()
        try:
            self._parameters = _DEFAULTS | parameters(address) | _FORCED
        except ImportError:
            raise StoreError("PostgreSQL needs the 'postgres' extra of acp-host") from None
        self.name = display_name(self._parameters)
        self._schemas: Schemas | None = None
        self.engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            isolation_level="AUTOCOMMIT",
            pool_pre_ping=True,
            pool_size=10,
            use_native_hstore=False,
        )
        self._sender = secrets.token_hex(8)
        self._listener: Any = None

    def _connect(self) -> Any:
        import psycopg

        conn = psycopg.connect(**self._parameters)
        try:
            self._schemas = self._schemas or choose(conn, self.name)
            conn.execute(f"SET search_path = {quoted(self._schemas.tables)}; {_SETTINGS}")
        except BaseException:
            conn.close()
            raise
        return conn

    def _is_outage(self, error: Exception) -> bool:
        state = getattr(error, "sqlstate", None)
        is_lost = isinstance(error, self.engine.dialect.loaded_dbapi.OperationalError)
        return state.startswith(_OUTAGES) if state else is_lost

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        super().close()

    def _own_connection(self) -> Any:
        pooled = self.engine.raw_connection()
        conn = pooled.driver_connection
        pooled.detach()
        return conn

    def _begin_write(self) -> Connection:
        conn = self._writer()
        try:
            execute(conn, _BEGIN_WRITE)
        except self.engine.dialect.loaded_dbapi.Error:
            # The connection died while idle, so nothing can have been written twice.
            conn.invalidate()
            conn = self._writer()
            execute(conn, _BEGIN_WRITE)
        return conn

    @contextmanager
    def write_aside(self) -> Iterator[Connection]:
        with self.explained(), self.engine.connect() as conn:
            try:
                execute(conn, _BEGIN_WRITE)
                yield conn
                self._commit(conn)
            finally:
                self._roll_back(conn)

    @property
    def is_untidy(self) -> bool:
        return False

    def tidy(self) -> None:
        """The server does its own."""

    def table_names(self, conn: Connection) -> set[str]:
        query = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        return {name for (name,) in execute(conn, query)}

    def prepare_to_migrate(self) -> None:
        """Nothing has to happen outside the transaction."""

    def lock_schema(self, conn: Connection) -> None:
        execute(conn, "SET LOCAL idle_in_transaction_session_timeout = 0")
        execute(conn, f"SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        execute(conn, "SET LOCAL lock_timeout = '30s'")
        assert self._schemas
        if execute(conn, "SELECT current_schema").fetchone() == (None,):
            execute(conn, f"CREATE SCHEMA {quoted(self._schemas.tables)}")
        if "sessions" in self.table_names(conn):
            execute(conn, "LOCK sessions")

    def finish_migration(self, conn: Connection) -> None:
        assert self._schemas
        if self._schemas.home != self._schemas.tables:
            for (public,) in execute(conn, _PUBLIC).fetchall():
                execute(conn, f"ALTER {public} SET SCHEMA {quoted(self._schemas.home)}")

    def insert(self, table: Table) -> Any:
        return insert(table)

    def advance(self, conn: Connection, moves: Sequence[Advance]) -> set[int]:
        rows = dumps_text([move._asdict() | {"chain": move.chain.hex()} for move in moves])
        keys = "{" + ",".join(str(move.key) for move in moves) + "}"
        return {key for (key,) in _ADVANCE.run(conn, moves=rows, keys=keys)}

    def add_commit(self, conn: Connection, spans: str) -> int:
        return int(_ADD_COMMIT.run(conn, spans=spans).fetchone()[0])

    def horizon(self) -> int:
        with self.read() as conn:  # in this order; a snapshot hides neither sequences nor locks
            (drawn,) = execute(conn, _LAST_DRAWN).fetchone()
            (lowest,) = execute(conn, _LOWEST_LOCK).fetchone()
        return int(drawn if lowest is None else min(drawn, lowest))

    def reindex(self, conn: Connection, changes: Sequence[Reindex]) -> None:
        _UNINDEX.run_many(conn, [{"key": change.key} for change in changes if change.replaces])
        rows = [
            {"key": key, "terms": " ".join(terms[start : start + _TERMS_PER_ROW])}
            for key, terms, _ in changes
            for start in range(0, len(terms), _TERMS_PER_ROW)
        ]
        _INDEX.run_many(conn, rows)

    def matching(self, terms: Sequence[str], prefixes: Collection[str] = ()) -> Select[Any]:
        queries = [f"'{term}':*" if term in prefixes else f"'{term}'" for term in terms]
        first, *others = (cast(query, TSQUERY) for query in queries)
        found = select(_search.c.entity.label("key")).where(_search.c.terms.bool_op("@@")(first))
        # The rest are checked match by match. A long text's terms are spread over several rows.
        for query in others:
            row = _search.alias()
            has_term = select(func.bool_or(row.c.terms.bool_op("@@")(query)))
            found = found.where(has_term.where(row.c.entity == _search.c.entity).scalar_subquery())
        return found

    def unlisted(self, conn: Connection, terms: Mapping[int, str]) -> set[int]:
        return {key for (key,) in _UNLISTED.run(conn, terms=dumps_text([*terms.items()]))}

    def notify(self, conn: Connection, sessions: Collection[int]) -> None:
        named = map(str, sessions) if len(sessions) <= _MAX_NOTIFIED else ()
        _NOTIFY.run(conn, payload=" ".join([self._sender, *named]))

    def changes(self, timeout: float, stop: threading.Event) -> set[int] | None:
        with self.explained():
            if self._listener is None or self._listener.closed:
                self._listener = self._own_connection()
                self._listener.execute(f"LISTEN {_CHANNEL}")
                return None
            with DefaultSelector() as selector:  # cheaper when idle than the driver's own waiting
                selector.register(self._listener, EVENT_READ)
                selector.select(timeout)
            changed: set[int] = set()
            for notice in list(self._listener.notifies(timeout=0)):
                sender, *keys = notice.payload.split()
                if sender != self._sender:
                    if not keys:
                        return None
                    changed.update(map(int, keys))
            return changed

    def hold_lock(self, host_id: str) -> bool:
        with self.explained():
            if host_id in self._locks:
                with suppress(self.engine.dialect.loaded_dbapi.Error):
                    self._locks[host_id].execute("")
                    return False
                self._locks.pop(host_id).close()
            conn = self._own_connection()
            try:
                conn.execute(_LOCK_SETTINGS)
                conn.execute("SELECT pg_advisory_lock(%s)", [_lock_number(host_id)])
            except BaseException:
                conn.close()
                raise
            self._locks[host_id] = conn
            return True

    def is_alive(self, conn: Connection, host_id: str) -> bool:
        return not _PROBE.run(conn, lock=_lock_number(host_id)).fetchone()[0]

    def evict_writer(self, conn: Connection, session: int, epoch: int) -> None:
        _EVICT.run(conn, key=session, epoch=epoch)

    def discard_lock(self, host_id: str) -> None:
        """An advisory lock leaves nothing."""


def _lock_number(host_id: str) -> int:
    return int(host_id[:15], 16)
